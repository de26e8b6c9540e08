"""Forward passes and next-token distributions. The sampler and the learner share them, so they cannot disagree."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mage_pipeline.models import cpu
from mage_pipeline.models.attention import BlockAttention, CachedAttention, TreeAttention, TreeCache, additive, upload
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokens
from mage_pipeline.models.tree import PrefixTree

_LOGITS_HELD = {"cpu": (128, 4096), "mps": (128, 4096), "cuda": (512, 4096)}
"""How many positions' logits are held at once: over the whole vocabulary, and over the tokens of choices."""


def usual_pack(policy: Policy) -> int:
    """The default number of tokens in a pass. A GPU or a small model gets more, or passes would be mostly overhead."""
    if policy.packs and policy.device.type == "cuda":
        return 8192
    return 4096 if policy.packs and policy.config.num_hidden_layers * policy.config.hidden_size <= 2048 else 768


@lru_cache(maxsize=4096)
def next_branch(choices: tuple[Tokens, ...], reply: Tokens) -> tuple[Tokens, Tokens]:
    """The reply with the tokens that `choices` force on it, and those that may come next: none once it is whole."""
    while True:
        done = len(reply)
        allowed = sorted({choice[done] for choice in choices if len(choice) > done and choice[:done] == reply})
        if len(allowed) != 1:
            return reply, tuple(allowed)
        reply += (*allowed,)


def tree_states(policy: Policy, tree: PrefixTree, wanted: Sequence[int]) -> Tensor:
    """The last hidden states, [wanted node, width], from one pass over a tree of sequences added in sorted order."""
    distinct, places = np.unique(wanted, return_inverse=True)
    attention = BlockAttention(tree, np.arange(len(tree)), distinct, policy.config.num_hidden_layers, policy.device)
    return _states(policy, attention).index_select(0, upload(places, policy.device))


def cached_states(policy: Policy, cache: TreeCache, wanted: Sequence[int], pack_tokens: int) -> Tensor:
    """The last hidden states, [wanted node, width], from passes over the nodes that the cache lacks."""
    distinct, places = np.unique(wanted, return_inverse=True)
    # Hidden states are not kept, so a wanted node is computed even if it has been before.
    nodes, states = np.union1d(distinct, np.arange(cache.computed, len(cache.tree))), []
    for pack in np.split(nodes, range(pack_tokens, len(nodes), pack_tokens)):
        own = distinct[(pack[0] <= distinct) & (distinct <= pack[-1])]
        attention = CachedAttention(cache, pack, own, policy.config.num_hidden_layers, policy.device)
        states.append(_states(policy, attention))
    cache.computed = len(cache.tree)
    return torch.cat(states).index_select(0, upload(places, policy.device))


def _states(policy: Policy, attention: TreeAttention) -> Tensor:
    tree, nodes, device = attention.tree, attention.nodes, policy.device
    with policy.autocast():
        states: Tensor = policy.model.base_model(
            input_ids=upload(np.asarray(tree.tokens)[None, nodes], device),
            position_ids=upload(np.asarray(tree.depths)[None, nodes], device),
            # Given a mask of four dimensions, transformers builds none of its own.
            attention_mask=torch.empty(1, 1, 0, 0, device=device),
            tree=attention,
            use_cache=False,
        ).last_hidden_state
    return states.squeeze(0).index_select(0, attention.places).to(policy.dtype)


def row_states(policy: Policy, rows: Sequence[Tokens], keep: int) -> Tensor:
    """[row, last `keep` positions, width], from the model's own pass over rows padded at the end.

    They are the last hidden states, or the logits where the model's head is not bare.
    """
    width, device = max(map(len, rows)), policy.device
    inputs = {
        "input_ids": upload([[*row, *[policy.tokenizer.end] * (width - len(row))] for row in rows], device),
        "attention_mask": upload([[1] * len(row) + [0] * (width - len(row)) for row in rows], device),
        "use_cache": False,
    }
    with policy.autocast():
        if policy.has_bare_head:
            states: Tensor = policy.model.base_model(**inputs).last_hidden_state.to(policy.dtype)
        else:
            states = policy.model(**inputs, logits_to_keep=keep).logits
    return states[:, -keep:]


def read_logits(states: Tensor, head: Tensor | None, allowed: Sequence[Tokens]) -> Tensor:
    """Logits in float32, [position, option]: the whole vocabulary, or a position's allowed tokens and then -inf.

    `head` is the output layer's weight, or None where `states` are logits already.
    """
    if not allowed[0]:  # A trained head is cast for each call, so that its gradients add up in float32.
        return (states if head is None else cpu.linear(states, head.to(states.dtype))).float()
    width = max(map(len, allowed))
    options = np.array([tokens + (-1,) * (width - len(tokens)) for tokens in allowed])
    ids, columns = np.unique(options.clip(min=0), return_inverse=True)
    taken = upload(ids, states.device)
    if head is None:
        logits = states.index_select(1, taken)
    else:
        logits = states.float() @ head.index_select(0, taken).to(states.dtype).float().T
    return logits.gather(1, upload(columns, states.device)).float() + additive(upload(options >= 0, states.device))


def chunks_by_kind(allowed: Sequence[Tokens], device: torch.device) -> list[list[int]]:
    """Indices of positions, in chunks that `read_logits` accepts."""
    kinds = ([index for index, tokens in enumerate(allowed) if bool(tokens) == kind] for kind in (False, True))
    return [
        indices[start : start + size]
        for indices, size in zip(kinds, _LOGITS_HELD[device.type], strict=True)
        for start in range(0, len(indices), size)
    ]
