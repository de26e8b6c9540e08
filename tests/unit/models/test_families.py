"""One contract, over tiny models of the common families: the right tokens, scores and weights."""

from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from pytest import approx
from support import BACKEND, CHOICES, TOKENIZER, plain_logprobs, shake

from mage_pipeline.config.sections import LoraConfig, ModelConfig
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.errors import InputError
from mage_pipeline.models.export import export_checkpoint
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.scoring import pack_samples
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TOKENS = {"vocab_size": len(BACKEND), "bos_token_id": None, "pad_token_id": None, "eos_token_id": TOKENIZER.end}
SIZES = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
LLAMA = SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
LONGROPE["original_max_position_embeddings"] = 40
USUAL = {"q_proj", "v_proj", "o_proj", "down_proj"}
FAMILIES = {
    "llama": (LLAMA | {"tie_word_embeddings": True}, USUAL),
    "qwen2": (LLAMA, USUAL),
    "qwen3_moe": (
        LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        USUAL - {"down_proj"},
    ),
    "gpt_oss": (LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}, USUAL - {"down_proj"}),
    "phi3": (
        LLAMA | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40},
        {"qkv_proj", "o_proj", "down_proj"},
    ),
    "gemma3_text": (LLAMA | {"sliding_window": 8}, USUAL),
    "gemma3": (
        {"text_config": LLAMA, "vision_config": VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
        USUAL,
    ),
    "smollm3": (LLAMA, USUAL),
    "gpt2": (SIZES, {"c_attn", "c_proj"}),
}
CHECKPOINT = Checkpoint(Path("checkpoint"))
load_plainly = transformers.AutoModelForCausalLM.from_pretrained


def saved_policy(family, modules=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    BACKEND.save_pretrained("base")
    settings = ModelConfig(name=str(Path("base").absolute()), device="cpu")
    policy = load_policy(pin_model(settings), settings)
    policy.new_adapter(LoraConfig(rank=4, modules=modules), seed=0)
    shake(policy, seed=1)
    policy.save(CHECKPOINT)
    CHECKPOINT.write_state(CheckpointState(policy.source, 0, []))
    return policy


def assert_merges_to_the_same_model():
    export_checkpoint(CHECKPOINT, Path("merged"), merge=True)
    models = (
        load_plainly("base"),
        peft.PeftModel.from_pretrained(load_plainly("base"), "checkpoint"),
        load_plainly("merged"),
    )
    base, adapted, merged = (plain_logprobs(model, range(9), range(3)) for model in models)
    assert (merged - adapted).abs().max() < 1e-3 < 0.05 < (base - adapted).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_samples_scores_and_merges_as_peft_does(family):
    policy = saved_policy(family)
    assert policy.packs == (family not in ("gpt_oss", "gpt2"))
    adapted = [name.partition(".lora_")[0] for name in policy.trainable()]
    assert {name.rpartition(".")[2] for name in adapted} == FAMILIES[family][1]
    assert not [name for name in adapted if "vision" in name or "experts" in name]

    # The last one is beyond the reach of longrope's short table, and must not disturb the others.
    requests = [
        Request(tuple(range(9)), 0, 6),
        Request(tuple(range(20)), 1, 6, choices=CHOICES),
        Request(tuple(range(50)), 2, 6),
    ]
    replies = TransformersEngine(policy, 16, 4096).generate(requests, Sampling())
    samples = [
        SimpleNamespace(
            prompt_ids=request.prompt,
            reply_ids=reply.tokens,
            choices=request.choices,
            temperature=1.0,
            branch_point=None,
            alternatives=None,
        )
        for request, reply in zip(requests, replies, strict=True)
    ]
    [pack] = pack_samples(policy, samples, 100_000)
    scored, in_order = pack.score().logprobs, [replies[index] for index in pack.indices]
    assert scored.tolist() == approx([logprob for reply in in_order for logprob in reply.logprobs], abs=2e-4)
    reference = peft.PeftModel.from_pretrained(load_plainly("base"), "checkpoint")
    for request, reply in zip(requests[:2], replies, strict=False):
        expected = plain_logprobs(reference, request.prompt, reply.tokens, request.choices)
        assert reply.logprobs == approx(expected[range(len(reply.tokens)), reply.tokens].tolist(), abs=2e-4)
    assert all(gradient.any() for gradient in torch.autograd.grad(scored.sum(), [*policy.trainable().values()]))
    assert (policy.tokenizer.context == 40) == (family == "phi3")
    assert_merges_to_the_same_model()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_adapter_on_tied_embeddings_merges_to_the_same_model(family):
    saved_policy(family, ["embed_tokens", "q_proj"])
    assert_merges_to_the_same_model()


def test_the_output_layer_takes_no_adapter():
    with pytest.raises(InputError, match="cannot sit on the output layer"):
        saved_policy("qwen2", ["lm_head"])
