"""One contract, over tiny models of the common families: the right tokens, scores and weights."""

import string
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from pytest import approx
from support import CHOICES, TOKENIZER, BACKEND, plain_logprobs, shake

from mage_pipeline.config.sections import LoraConfig
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.errors import InputError
from mage_pipeline.models.export import export_checkpoint
from mage_pipeline.training.scoring import Pack
from mage_pipeline.models import tiny
from mage_pipeline.storage.checkpoint import CheckpointState
from mage_pipeline.models.loading import choose_device, load_policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.rollout.styles import Direct, Reasoning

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
    policy.save(Path("checkpoint"))
    CheckpointState(policy.source, 0, []).write(Path("checkpoint"))
    return policy


def assert_merges_to_the_same_model():
    export_checkpoint(Path("checkpoint"), Path("merged"), merge=True)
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
    adapted = [name.partition(".lora_")[0] for name in policy.trainable()]
    assert {name.rpartition(".")[2] for name in adapted} == FAMILIES[family][1]
    assert not [name for name in adapted if "vision" in name or "experts" in name]

    # The last one is beyond the reach of longrope's short table, and must not disturb the others.
    requests = [
        Request(tuple(range(9)), 0, 6),
        Request(tuple(range(20)), 1, 6, choices=CHOICES),
        Request(tuple(range(50)), 2, 6),
    ]
    replies = TransformersEngine(policy, 1024, 4096).generate(requests, Sampling())
    samples = [
        SimpleNamespace(prompt_ids=request.prompt, reply_ids=reply.tokens, choices=request.choices, temperature=1.0)
        for request, reply in zip(requests, replies, strict=True)
    ]
    scored = Pack(policy, samples, range(3)).score().logprob
    assert scored.tolist() == approx([each for reply in replies for each in reply.logprobs], abs=2e-4)
    reference = peft.PeftModel.from_pretrained(load_plainly("base"), "checkpoint")
    for request, reply in zip(requests[:2], replies, strict=False):
        expected = plain_logprobs(reference, request.prompt, reply.tokens, request.choices)
        assert reply.logprobs == approx(expected[range(len(reply.tokens)), reply.tokens].tolist(), abs=2e-4)
    assert all(each.any() for each in torch.autograd.grad(scored.sum(), [*policy.trainable().values()]))
    assert (policy.tokenizer.context == 40) == (family == "phi3")
    assert_merges_to_the_same_model()


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_adapter_on_tied_embeddings_merges_to_the_same_model(family):
    saved_policy(family, ["embed_tokens", "q_proj"])
    assert_merges_to_the_same_model()


def test_the_output_layer_takes_no_adapter():
    with pytest.raises(InputError, match="cannot sit on the output layer"):
        saved_policy("qwen2", ["lm_head"])


def sentencepiece(**options):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *string.printable.replace(" ", ""), "\u2581r", "ck"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("\u2581", "r"), ("c", "k")], **options)


@pytest.mark.parametrize(
    "tokenizer", [BACKEND, sentencepiece(), sentencepiece(legacy=True)], ids=["bytes", "new", "legacy"]
)
def test_a_reply_continues_its_prompt_space_for_space(tokenizer):
    tokenizer, opener = Tokenizer(tokenizer), "Note: they like to play"
    for text in (" rock .", "\nOutcome:", "Outcome:", "s a lot."):
        prompt = tokenizer.plain_prompt(opener)[1]
        assert tokenizer.decode([*prompt, *tokenizer.encode(text)], skip_special_tokens=True) == opener + text
        assert tokenizer.decode(tokenizer.encode(text)) == text
    for style in (Direct(tokenizer, opener), Reasoning(tokenizer, opener, thinking=False)):
        assert style.read("reflect", opener, tokenizer.decode(style.note_reply("rock."))) == f"{opener} rock."


def chat_prompt(template):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = template
    return Tokenizer(tokenizer).chat_prompt("Your move.", False)[0]


def test_a_chat_template_is_told_the_same_date_on_any_day():
    assert chat_prompt("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}") == "01 Jan 2025 Your move."
    assert chat_prompt("\n{{ strftime_now('%B %-d, %Y') + messages[0].content }}") == "\nJanuary 1, 2025Your move."


def test_a_template_that_takes_only_parts_still_shows_the_message():
    parts = "{% for part in messages[0].content %}{% if part.type == 'text' %}[{{ part.text }}]{% endif %}{% endfor %}"
    assert chat_prompt(parts) == "[Your move.]"
    with pytest.raises(InputError, match="does not show a user's message"):
        chat_prompt("Hello.")


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Error-Message", "Accept the licence first.")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_gated_models_message_reaches_the_user(monkeypatch, in_tmp_path):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(in_tmp_path))
        with pytest.raises(InputError, match=r"is gated\. .*hf auth login.*Accept the licence first"):
            pin_model(ModelConfig(name="some/model"))
        hub.shutdown()


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 0), ("auto", 1)])
def test_a_gpu_that_does_not_start_stops_the_run_with_the_reason(monkeypatch, device, gpus):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old.")

    for name, value in {"is_available": lambda: False, "device_count": lambda: gpus, "init": init}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    with pytest.raises(InputError, match=r"model\.device: CUDA does not start: The NVIDIA driver .* too old"):
        choose_device(ModelConfig(device=device))
    assert choose_device(ModelConfig(device="cpu")) == "cpu"
