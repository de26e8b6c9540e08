"""Forward passes and next-token distributions. The sampler and the learner share them, so they cannot disagree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mage_pipeline.models import cpu
from mage_pipeline.models.attention import TreeAttention, TreeCache, additive
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokens
from mage_pipeline.models.tree import PrefixTree

CHUNK = 128
"""How many positions' logits are held at once."""


def allowed_next(choices: Sequence[Sequence[int]], reply: Sequence[int]) -> Tokens:
    """The tokens that keep `reply` on the way to one of `choices`. None at all means that the reply is free."""
    done = len(reply)
    return tuple(sorted({choice[done] for choice in choices if len(choice) > done and choice[:done] == reply}))


def tree_states(
    policy: Policy, tree: PrefixTree, nodes: range, wanted: Sequence[int], cache: TreeCache | None = None
) -> Tensor:
    """The last hidden states, [wanted node, width], from a pass over `nodes`. `cache` holds the earlier nodes."""
    span = slice(nodes.start, nodes.stop)
    tokens, positions = torch.tensor([tree.tokens[span], tree.depths[span]], device=policy.device)
    group = policy.model.config.num_attention_heads // policy.model.config.num_key_value_heads
    attention = TreeAttention(tree, nodes, cache, group, policy.device, policy.dtype)
    places = torch.tensor(wanted, dtype=torch.long, device=policy.device) - nodes.start
    with policy.autocast():
        states: Tensor = policy.model.base_model(
            input_ids=tokens[None],
            position_ids=positions[None],
            # Given a mask of four dimensions, transformers builds none of its own.
            attention_mask=torch.empty(1, 1, 0, 0, device=policy.device),
            tree=attention,
            use_cache=False,
        ).last_hidden_state
    return states.squeeze(0).index_select(0, places).to(policy.dtype)


def row_logits(policy: Policy, rows: Sequence[Tokens], keep: int) -> Tensor:
    """Logits, [row, last `keep` positions, vocabulary], from the model's own pass over rows padded at the end."""
    width = max(map(len, rows))
    tokens = torch.tensor([[*row, *[policy.tokenizer.end] * (width - len(row))] for row in rows], device=policy.device)
    present = torch.tensor([[place < len(row) for place in range(width)] for row in rows], device=policy.device)
    with policy.autocast():
        logits: Tensor = policy.model(
            input_ids=tokens, attention_mask=present.long(), use_cache=False, logits_to_keep=keep
        ).logits
    return logits[:, -keep:]  # Some architectures return them all.


def read_logits(states: Tensor, head: Tensor | None, allowed: Sequence[Tokens]) -> Tensor:
    """Logits in float32, [position, option]: the whole vocabulary, or a position's allowed tokens and then -inf.

    `head` is the output layer's weight, or None where `states` are logits already.
    """
    if not allowed[0]:
        return (states if head is None else cpu.linear(states, head)).float()
    width = max(map(len, allowed))
    options = torch.tensor([[*tokens, *[-1] * (width - len(tokens))] for tokens in allowed], device=states.device)
    ids = options.clamp(min=0)
    if head is None:
        return states.gather(1, ids).float() + additive(options >= 0)
    columns = torch.nn.functional.embedding(ids, head)  # Its gradient, unlike that of indexing, is the same each run.
    return torch.einsum("pw,pow->po", states.float(), columns.float()) + additive(options >= 0)


def chunks_by_kind(allowed: Sequence[Tokens]) -> list[list[int]]:
    """Indices of positions, in chunks that `read_logits` accepts."""
    kinds = ([index for index, tokens in enumerate(allowed) if bool(tokens) == kind] for kind in (False, True))
    return [indices[start : start + CHUNK] for indices in kinds for start in range(0, len(indices), CHUNK)]
