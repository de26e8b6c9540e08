"""Two-layer models with fixed random weights. They need no download and learn a small game in seconds.

A `scratch` model is built in the same way, from its config. Stored checkpoints depend on these exact words, sizes and
weights, so a change here needs a new model name.
"""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from mage_pipeline.models.source import ScratchConfig

_WORDS = """
I They they We Note Rock rock paper scissors play played like to won lost drew Poker with three cards have had the and
Jack Queen King check checked bet fold folded call called Tic tac toe A move is row column am was X O Moves then 1 2 3 .
"""
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
)
CONTEXT, SCRATCH_CONTEXT = 4096, 1 << 16
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
}


def build_tokenizer() -> PreTrainedTokenizerFast:
    """The games' words are one token each. Any other text is spelled in bytes."""
    words = [spelling for word in _WORDS.split() for spelling in (word, f"Ġ{word}")]
    tokens = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *words])
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return _with_chat_format(backend)


def build_scratch_tokenizer(scratch: ScratchConfig) -> PreTrainedTokenizerFast:
    return _with_chat_format(scratch.build_bpe())


def _with_chat_format(backend: Tokenizer) -> PreTrainedTokenizerFast:
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_CHAT)


def build_scratch_model(scratch: ScratchConfig, tokenizer: PreTrainedTokenizerFast) -> PreTrainedModel:
    width = scratch.width
    return build_model(
        "llama",
        tokenizer,
        seed=scratch.seed % 2**32,
        spread=0.8 / width**0.5,
        num_hidden_layers=scratch.layers,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=width // 16,
        num_key_value_heads=width // 32,
        max_position_embeddings=SCRATCH_CONTEXT,
    )


def build_model(
    architecture: str, tokenizer: PreTrainedTokenizerFast, seed: int = 0, spread: float = 0.1, **overrides: object
) -> PreTrainedModel:
    sizes = {"vocab_size": len(tokenizer), **_SIZES, **overrides}
    config = AutoConfig.for_model(
        architecture, tie_word_embeddings=False, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes
    )
    with torch.random.fork_rng(devices=[]):  # The host program's draws must not depend on ours.
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    draws = np.random.RandomState(seed)  # The one generator whose stream NumPy promises never to change.
    with torch.no_grad():
        for _, weight in sorted(model.named_parameters()):
            if weight.ndim > 1:
                # Wider than the usual 0.02: under LoRA the head stays frozen, and must allow confident choices.
                weight.copy_(torch.from_numpy(draws.normal(0, spread, weight.shape)))
    return model
