"""Forward passes and next-token distributions. The sampler and the learner share them, so they cannot disagree."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache

from mage_pipeline.models.policy import Policy
from mage_pipeline.models.text import Tokens
from mage_pipeline.models.tree import PrefixTree

CHUNK = 128
"""Positions whose logits are held at once."""


def allowed_next(choices: Sequence[Sequence[int]], reply: Sequence[int]) -> Tokens:
    """The tokens that keep `reply` on the way to one of `choices`. None at all means that the reply is free."""
    done = len(reply)
    return tuple(sorted({choice[done] for choice in choices if len(choice) > done and choice[:done] == reply}))


def tree_states(policy: Policy, tree: PrefixTree, cache: Cache | None = None) -> Tensor:
    """[node, width]: the last hidden state of each node that `cache` does not hold yet."""
    start = 0 if cache is None else cache.get_seq_length()
    output = policy.model.base_model(
        input_ids=torch.tensor([tree.tokens[start:]], device=policy.device),
        position_ids=torch.tensor([tree.depths[start:]], device=policy.device),
        attention_mask=_additive(torch.from_numpy(tree.mask(start)).to(policy.device))[None, None],
        cache=cache,
        use_cache=cache is not None,
    )
    states: Tensor = output.last_hidden_state[0]
    return states


def row_logits(policy: Policy, rows: Sequence[Tokens]) -> Tensor:
    """[row, position, vocabulary], by the model's own forward pass. Padding comes last, where nothing attends to it."""
    width = max(map(len, rows))
    tokens = torch.tensor([[*row, *[policy.codec.end] * (width - len(row))] for row in rows], device=policy.device)
    present = torch.tensor([[place < len(row) for place in range(width)] for row in rows], device=policy.device)
    logits: Tensor = policy.model(input_ids=tokens, attention_mask=present.long(), use_cache=False).logits
    return logits


def read_logits(states: Tensor, head: Tensor | None, allowed: Sequence[Tokens]) -> Tensor:
    """[position, option]. Either all positions are free, or the options are each one's allowed tokens, then -inf.

    `head` is the output layer's weight, or None where `states` are logits already.
    """
    if not allowed[0]:
        return states if head is None else states @ head.T
    width = max(map(len, allowed))
    options = torch.tensor([[*tokens, *[-1] * (width - len(tokens))] for tokens in allowed], device=states.device)
    ids = options.clamp(min=0)
    logits = states.gather(1, ids) if head is None else torch.einsum("pw,pow->po", states, head[ids])
    return logits + _additive(options >= 0)


def chunks_by_kind(allowed: Sequence[Tokens]) -> list[list[int]]:
    """Indices of positions, in chunks that `read_logits` accepts."""
    kinds = ([index for index, tokens in enumerate(allowed) if bool(tokens) == kind] for kind in (False, True))
    return [indices[start : start + CHUNK] for indices in kinds for start in range(0, len(indices), CHUNK)]


def _additive(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf)
