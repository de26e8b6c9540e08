"""Where the families of models differ: the names of their layers, their rotary positions and their tied weights."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from mage_pipeline.errors import InputError, suggest

_USUAL_LAYERS = (
    *("q_proj", "v_proj", "o_proj", "down_proj"),
    *("qkv_proj", "query_key_value", "c_attn", "q_b_proj", "kv_b_proj", "in_proj_qkv"),
    *("out_proj", "dense", "c_proj", "dense_4h_to_h", "fc2"),
)
"""Llama's queries, values and two outputs, and then the other families' names for the same."""


def adapter_targets(model: Any, wanted: Sequence[str] | None) -> list[str] | str:
    """peft's `target_modules` for those layers, or by default the usual ones, in the text model alone."""
    decoder = model.get_decoder() if hasattr(model.config, "text_config") else model
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    weighted = [(name, layer) for name, layer in decoder.named_modules() if hasattr(layer, "weight")]
    names = {name.rpartition(".")[2] for name, _ in weighted}
    if name := min({*(wanted or ())} - names - {"lm_head"}, default=None):
        raise InputError(f"lora.modules: the model has no layer '{name}'. {suggest(name, sorted(names))}")
    linear = {name.rpartition(".")[2] for name, layer in weighted if isinstance(layer, torch.nn.Linear | Conv1D)}
    if not (chosen := list(wanted or (name for name in _USUAL_LAYERS if name in linear))):
        raise InputError(f"lora.modules: this model needs a list. Choose from: {', '.join(sorted(linear))}.")
    # A vision tower has layers of the same names.
    return rf"{re.escape(prefix)}\.(.*\.)?({'|'.join(chosen)})" if prefix and "lm_head" not in chosen else chosen


def context_of(config: Any) -> int | None:
    """The model's context length. With longrope it ends with the short table: a longer text changes earlier scores."""
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return short or getattr(config, "max_position_embeddings", None)


@torch.no_grad()
def has_bare_head(model: Any) -> bool:
    """Whether the logits are just the last hidden states times a matrix. Some families cap, scale or shift them."""
    tokens = torch.tensor([[0, 1]], device=model.device)
    states = getattr(model.eval().base_model(input_ids=tokens), "last_hidden_state", None)
    head = model.get_output_embeddings()
    if states is None or head.bias is not None or states.shape[2] != head.weight.shape[1]:
        return False
    return torch.equal(head(states), model(input_ids=tokens).logits)


@torch.no_grad()
def ignores_padding(model: Any) -> bool:
    """Whether masked tokens before a prompt leave no trace. In some recurrent families, they enter the state."""
    mask = torch.tensor([[0, 0, 1]], device=model.device)
    first, second = (
        model.eval()(input_ids=torch.tensor([[pad, pad, 1]], device=model.device), attention_mask=mask).logits[0, -1]
        for pad in (2, 3)
    )
    return torch.allclose(first, second, atol=1e-5)


def fix_rotary_tables(model: Any) -> None:
    """Keep one rotary table. transformers would choose by the batch's longest row, so rows would affect each other."""
    for module in model.modules():
        if hasattr(module, "inv_freq") and getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module.rope_type = "default"


def untie_adapted_embeddings(model: Any) -> None:
    """Untie the output layer from adapted embeddings, since merging the adapter must leave that layer as it was."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(embeddings, "base_layer") and head.weight is embeddings.base_layer.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
