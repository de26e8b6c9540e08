"""Our calls against the installed vLLM's own definitions. The official package can do this without a GPU."""

from inspect import getsource, signature

import pytest
from support import CHOICES, make_setup, save_tiny_model

from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.decoding import PartialCompletion
from mage_pipeline.engines.server_engine import completion_body
from mage_pipeline.engines.vllm_calls import MAX_ALLOWED_TOKENS, next_call
from mage_pipeline.engines.vllm_engine import engine_arguments
from mage_pipeline.models.source import pin_model

pytestmark = pytest.mark.vllm(generates=False)


@pytest.mark.parametrize("choices", [(), CHOICES])
def test_a_call_is_valid_in_process_and_for_a_server(choices):
    from vllm import SamplingParams
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    draft = PartialCompletion(Request((5, 6), 1, 9, frozenset(range(1000)), choices))
    call = next_call(draft, Sampling(0.7, 0.8, 20))
    direct = SamplingParams(**call.options, detokenize=False)
    request = CompletionRequest(**completion_body("m", call))
    assert not request.model_extra  # A server ignores the fields that it does not know.
    served = request.to_sampling_params(call.options["max_tokens"], {"repetition_penalty": 1.2, "min_p": 0.1})
    for name, value in call.options.items():
        assert getattr(direct, name) == getattr(served, name) == value


def test_the_engine_takes_our_arguments_and_has_the_methods_that_we_call(tmp_path):
    from vllm import LLM, EngineArgs
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.core_client import EngineCoreClient, SyncMPClient
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_ALLOWED_TOKEN_IDS

    settings = make_setup(model={"name": str(save_tiny_model(tmp_path))}).settings
    arguments = engine_arguments(settings, pin_model(settings.model), max_tokens=1024, rank=64)
    assert {*arguments} <= {*signature(EngineArgs).parameters}
    assert LoRARequest("name", 1, "folder").lora_path == "folder"
    assert MAX_ALLOWED_TOKENS == MAX_NUM_ALLOWED_TOKEN_IDS
    for name in ("output_queue_thread", "outputs_queue", "utility_results"):
        assert f"self.{name}" in getsource(SyncMPClient)
    signature(LLMEngine.add_request).bind(None, "id", {}, None, lora_request=None)
    signature(LLMEngine.abort_request).bind(None, [])
    signature(LLM.collective_rpc).bind(None, "reload_weights", kwargs={})
    signature(LLM.sleep).bind(None, level=1)
    for method in (LLMEngine.step, LLM.wake_up, LLM.reset_prefix_cache, EngineCoreClient.shutdown):
        signature(method).bind(None)
