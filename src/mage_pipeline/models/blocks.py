"""The learner's attention: a whole tree in blocks, so that the cost follows its paths and not its size squared."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mage_pipeline.models.attention import Attend, TreeAttention, additive, upload
from mage_pipeline.models.tree import Nodes, PrefixTree

_MIN_BLOCK = {"cpu": 64, "mps": 512, "cuda": 512}
"""The fewest nodes in a block. Larger blocks mask more pairs, and take fewer calls."""


class Block(NamedTuple):
    """Consecutive queries that attend in one call."""

    size: int
    keys: Nodes
    """The nodes that any of them sees."""
    visible: NDArray[np.bool_] | None
    """The mask, [query, key]. None for an unbranched run, which the causal kernels serve without one."""


def split_into_blocks(
    tree: PrefixTree, queries: Nodes, window: int | None = None, device: str = "cpu"
) -> Iterator[Block]:
    """The tree's sequences must have been added in sorted order."""
    depths, last, runs = np.array(tree.depths), tree.last_descendants(), tree.runs(queries)
    start, sparseness = 0, sqrt(len(tree) / len(queries))
    while start < len(queries):
        # A block that grows with its shared past keeps both copying and padding within a constant factor.
        first, end = queries[start], runs[runs.searchsorted(start, "right")]
        size = max(_MIN_BLOCK[device], depths[first] // 2)
        is_causal = end - start >= max(size, depths[first]) and not (window and depths[queries[end - 1]] >= window)
        own = queries[start : end if is_causal else queries.searchsorted(first + size * sparseness)]
        # A node is seen if the first query from it onward is below it.
        keys = (last[: own[-1] + 1] >= first).nonzero()[0]
        keys = keys[own[own.searchsorted(keys)] <= last[keys]]
        visible = None if is_causal else (keys <= own[:, None]) & (own[:, None] <= last[keys])
        if window and visible is not None:
            visible &= depths[own, None] - depths[keys] < window
        yield Block(len(own), keys, visible)
        start += len(own)


class BlockAttention(TreeAttention):
    def plan(self, queries: Nodes, window: int | None, query: Tensor, key: Tensor) -> Attend:
        device, group = query.device, query.shape[1] // key.shape[1]
        blocks = list(split_into_blocks(self.tree, queries, window, device.type))
        sizes, widths = [block.size for block in blocks], [len(block.keys) for block in blocks]
        seen = upload(np.concatenate([block.keys for block in blocks]), device)
        masks = [
            None if block.visible is None else additive(upload(block.visible, device)).to(query.dtype)
            for block in blocks
        ]

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            # As [key head, group, node, width], so that a group's heads need no copies of their keys.
            by_block = query.unflatten(1, (-1, group)).permute(1, 2, 0, 3).split(sizes, 2)
            keys, values = (
                tensor.index_select(0, seen).transpose(0, 1)[:, None].expand(-1, group, -1, -1).split(widths, 2)
                for tensor in (key, value)
            )
            outputs = [_attend(*inputs, scale) for inputs in zip(by_block, keys, values, masks, strict=True)]
            return torch.cat(outputs, 2).permute(2, 0, 1, 3).flatten(1, 2)

        return attend


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if mask is not None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    past = key.shape[2] - query.shape[2]  # The causal kernels want a query for every key.
    padded = pad(query, (0, 0, past, 0))
    return scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale)[:, :, past:]
