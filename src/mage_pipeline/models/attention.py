"""Attention over a prefix tree, in blocks, so that its cost follows the tree's paths and not the square of its size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mage_pipeline.models.tree import PrefixTree

IMPLEMENTATION = "mage_tree"
_MIN_BLOCK = {"cpu": 32, "cuda": 512}
"""Larger blocks mask more pairs, and take fewer calls."""


class Block(NamedTuple):
    """Consecutive nodes that attend in one call."""

    size: int
    keys: NDArray[np.intp]
    """The nodes that any of them sees."""
    visible: NDArray[np.bool_] | None
    """[node, key]. None for an unbranched run, which the causal kernels serve with no mask."""


def split_into_blocks(tree: PrefixTree, start: int, end: int, device: str = "cpu") -> Iterator[Block]:
    while start < end:
        # A block at least as long as its shared past keeps both copying and padding within a constant factor.
        stop = start + max(_MIN_BLOCK[device], tree.depths[start])
        fork = next((node for node in range(start + 1, end) if tree.parents[node] != node - 1), end)
        if fork >= stop:
            block = Block(fork - start, np.array(tree.path(fork - 1)), None)
        else:
            visible = tree.mask(start, min(stop, end))
            seen = np.logical_or.reduce(visible)
            # Copying out most of the keys would cost more than masking the rest.
            keys = np.arange(len(seen)) if seen.mean() > 0.5 and len(visible) == end - start else seen.nonzero()[0]
            block = Block(len(visible), keys, visible[:, keys])
        yield block
        start += block.size


class TreeCache:
    """Each layer's keys and values, by node."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[int, Tensor] = {}

    def extend(self, layer: int, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = value.new_empty(2, key.shape[0], self.capacity, key.shape[2])
        keys, values = self._layers[layer][:, :, : start + key.shape[1]]
        keys[:, start:], values[:, start:] = key, value
        return keys, values


class TreeAttention:
    """The plan of one pass over the nodes from `start` to `end`. All layers follow it."""

    def __init__(
        self, tree: PrefixTree, start: int, end: int, cache: TreeCache | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._start, self._cache = start, cache
        blocks = list(split_into_blocks(tree, start, end, device.type))
        self._sizes, self._widths = [block.size for block in blocks], [len(block.keys) for block in blocks]
        self._masks = [
            None if block.visible is None else additive(torch.from_numpy(block.visible).to(device)).to(dtype)
            for block in blocks
        ]
        keys = np.concatenate([block.keys for block in blocks])
        self._keys = None if np.array_equal(keys, np.arange(end)) else torch.from_numpy(keys).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [head, node, width] to [node, head, width]."""
        if self._cache:
            key, value = self._cache.extend(layer, self._start, key, value)
        if self._keys is not None:
            key, value = key.index_select(1, self._keys), value.index_select(1, self._keys)
        # Heads that share a key head become one batch entry, so that its keys need no copies.
        queries = query.unflatten(0, (len(key), -1)).split(self._sizes, 2)
        keys, values = (each[:, None].split(self._widths, 2) for each in (key, value))
        outputs = [_attend(*block, scale) for block in zip(queries, keys, values, self._masks, strict=True)]
        return torch.cat([output.permute(2, 0, 1, 3) for output in outputs]).flatten(1, 2)


def additive(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    key, value = (each.expand(-1, query.shape[1], -1, -1) for each in (key, value))
    if mask is not None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    past = key.shape[2] - query.shape[2]  # The causal kernels want a query for every key.
    padded = pad(query, (0, 0, past, 0))
    return scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale)[:, :, past:]


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, tree: TreeAttention | None = None, **rest: Any
) -> tuple[Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    return tree.attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), rest["scaling"])[
        None
    ], None


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
