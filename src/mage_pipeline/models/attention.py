"""Attention over a prefix tree, in blocks, so that its cost follows the tree's paths and not the square of its size."""

from collections.abc import Callable, Iterator
from functools import partial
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
"""The fewest nodes in a block. Larger blocks mask more pairs, and take fewer calls."""
_FEW_KEYS = 320
"""Up to so many keys, plain matrix products are faster than torch's attention kernel for CPUs."""
_SHALLOW_BLOCK = 64
"""The size of a block near the root, where small blocks skip more pairs than the causal kernel does."""


class Block(NamedTuple):
    """Consecutive nodes that attend in one call."""

    size: int
    keys: NDArray[np.intp]
    """The nodes that any node of the block sees."""
    visible: NDArray[np.bool_] | None
    """The mask, [node, key]. None for an unbranched run, which the causal kernels serve without one."""
    plain: bool = False
    """Whether the block attends by plain matrix products."""


def split_into_blocks(
    tree: PrefixTree, start: int, end: int, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Iterator[Block]:
    few_keys = _FEW_KEYS if (device, dtype) == ("cpu", torch.float32) else 0
    while start < end:
        # A block at least as long as its shared past keeps both copying and padding within a constant factor.
        size = max(_MIN_BLOCK[device], tree.depths[start])
        fork = next((node for node in range(start + 1, end) if tree.parents[node] != node - 1), end)
        shallow = tree.depths[fork - 1] + _SHALLOW_BLOCK <= few_keys
        if fork - start >= size and not shallow:
            block = Block(fork - start, np.array(tree.path(fork - 1)), None)
        else:
            visible = tree.mask(start, min(start + (min(size, _SHALLOW_BLOCK) if shallow else size), end))
            seen = np.logical_or.reduce(visible)
            # Copying out most of the keys would cost more than masking the rest.
            keys = np.arange(len(seen)) if seen.mean() > 0.5 and len(visible) == end - start else seen.nonzero()[0]
            block = Block(len(visible), keys, visible[:, keys], len(keys) <= few_keys)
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
    """The plan of one pass over `nodes`. All layers follow it. Each `group` of heads shares a key head."""

    def __init__(
        self,
        tree: PrefixTree,
        nodes: range,
        cache: TreeCache | None,
        group: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._start, self._cache, self._group = nodes.start, cache, group
        blocks = list(split_into_blocks(tree, nodes.start, nodes.stop, device.type, dtype))
        self._sizes, self._widths = [block.size for block in blocks], [len(block.keys) for block in blocks]
        self._kernels = [_choose_kernel(block, group, device, dtype) for block in blocks]
        keys = np.concatenate([block.keys for block in blocks])
        self._keys = None if np.array_equal(keys, np.arange(nodes.stop)) else torch.from_numpy(keys).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One layer's attention. Its inputs are [head, node, width], and its output is [node, head, width]."""
        if self._cache:
            key, value = self._cache.extend(layer, self._start, key, value)
        if self._keys is not None:
            key, value = key.index_select(1, self._keys), value.index_select(1, self._keys)
        queries = query.unflatten(0, (-1, self._group)).transpose(1, 2).split(self._sizes, 1)
        blocks = zip(self._kernels, queries, key.split(self._widths, 1), value.split(self._widths, 1), strict=True)
        return torch.cat([kernel(*inputs, scale).transpose(0, 1) for kernel, *inputs in blocks]).flatten(1, 2)


def additive(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


def _choose_kernel(block: Block, group: int, device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """A function of the query [key head, node, group, width], keys and values [key head, key, width], and scale."""
    if block.visible is None:
        return partial(_attend_by_torch, None)
    mask = additive(torch.from_numpy(block.visible).to(device)).to(dtype)
    if block.plain:
        return partial(_attend_by_products, mask.repeat_interleave(group, 0))
    return partial(_attend_by_torch, mask)


def _attend_by_products(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """A group's heads attend as rows of one query, so that its keys need no copies."""
    return torch.baddbmm(mask, query.flatten(1, 2), key.mT, alpha=scale).softmax(2).bmm(value).view(query.shape)


def _attend_by_torch(mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    query = query.transpose(1, 2)
    key, value = (tensor[:, None].expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
    if mask is None:
        past = key.shape[2] - query.shape[2]  # The causal kernels want a query for every key.
        padded = pad(query, (0, 0, past, 0))
        output = scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale)[:, :, past:]
    else:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.transpose(1, 2)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, tree: TreeAttention | None = None, **rest: Any
) -> tuple[Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    output = tree.attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), rest["scaling"])
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
