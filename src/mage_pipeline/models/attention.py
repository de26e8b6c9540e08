"""Attention over a prefix tree, as a function that transformers' layers call in place of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mage_pipeline.models.tree import Nodes, PrefixTree

IMPLEMENTATION = "mage_tree"
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""From queries, keys and values, each [node, head, width], and their scale, to an output shaped as the queries."""

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN's, which plans anew for each shape. Nearly every call has a new one."""


class TreeAttention(ABC):
    """One pass over `nodes`, in rising order, for the hidden states of those that are `wanted`."""

    def __init__(self, tree: PrefixTree, nodes: Nodes, wanted: Nodes, layers: int, device: torch.device) -> None:
        self.tree, self.nodes, self.wanted, self._last_layer = tree, nodes, wanted, layers - 1
        self.places = upload(nodes.searchsorted(wanted), device)
        """Where the wanted nodes are in the pass. Nothing reads the last layer's output at the others."""
        self._plans: dict[tuple[bool, int | None], Attend] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        key, value = self.remember(layer, key, value)
        is_last = layer == self._last_layer and len(self.wanted) < len(self.nodes)
        if is_last and not len(self.wanted):
            return torch.zeros_like(query)
        if (is_last, window) not in self._plans:
            self._plans[is_last, window] = self.plan(self.wanted if is_last else self.nodes, window, query, key)
        attend = self._plans[is_last, window]
        with sdpa_kernel(_KERNELS):
            if not is_last:
                return attend(query, key, value, scale)
            output = attend(query.index_select(0, self.places), key, value, scale)
        return output.new_zeros(query.shape).index_copy_(0, self.places, output)

    def remember(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of the whole tree, given those of this pass."""
        return key, value

    @abstractmethod
    def plan(self, queries: Nodes, window: int | None, query: Tensor, key: Tensor) -> Attend:
        """How these nodes attend, each to at most `window` tokens. `query` and `key` show the layers' shapes."""


def attend_over_trees(model: Any) -> None:
    """Let the model take a `tree`. Its last MLP then works only at the wanted nodes, as its last attention does."""
    model.set_attn_implementation(IMPLEMENTATION)
    last = model.get_decoder().layers[-1]
    last.register_forward_pre_hook(_pass_tree_to_mlp, with_kwargs=True)
    last.mlp.register_forward_pre_hook(_take_wanted)
    last.mlp.register_forward_hook(_put_back)


def _pass_tree_to_mlp(layer: Any, _: Any, options: dict[str, Any]) -> None:
    tree = options.get("tree")
    layer.mlp.wanted = tree and (tree.places, len(tree.nodes))


def _take_wanted(mlp: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return inputs[0].index_select(1, mlp.wanted[0]) if mlp.wanted else None


def _put_back(mlp: Any, _: Any, output: Tensor) -> Tensor | None:
    if not mlp.wanted:
        return None
    places, size = mlp.wanted
    return output.new_zeros(1, size, output.shape[2]).index_copy_(1, places, output)


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor on the device. `torch.tensor` would first wait for all of a GPU's queued work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def additive(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, tree: TreeAttention | None = None, **rest: Any
) -> tuple[Tensor, None]:
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, mask, **rest)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return tree.attend(module.layer_idx, query, key, value, rest["scaling"], rest.get("sliding_window"))[None], None


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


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
    """The learner's: a whole tree in blocks, so that the cost follows its paths and not its size squared."""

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
    if not query.requires_grad:  # torch 2.13 then misreads shared keys on CUDA: PyTorch's issue 191937.
        key, value = key.contiguous(), value.contiguous()
    if mask is not None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    past = key.shape[2] - query.shape[2]  # The causal kernels want a query for every key.
    padded = pad(query, (0, 0, past, 0))
    return scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale)[:, :, past:]


_GATHERED = {"cpu": 1 << 18, "mps": 1 << 24, "cuda": 1 << 26}
"""How many numbers of keys one call gathers. A CPU should find them in its own cache."""


class TreeCache:
    """A prefix tree, with each layer's keys and values for its first `computed` nodes."""

    def __init__(self) -> None:
        self.tree, self.computed = PrefixTree(), 0
        self._layers: dict[int, Tensor] = {}

    def write(self, layer: int, nodes: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        held = self._layers.get(layer, value.new_empty(2, 0, *value.shape[1:]))
        if held.shape[1] < len(self.tree):
            self._layers[layer] = value.new_empty(2, len(self.tree) * 3 // 2, *value.shape[1:])
            self._layers[layer][:, : held.shape[1]] = held
        keys, values = self._layers[layer]
        return keys.index_copy_(0, nodes, key.to(value.dtype)), values.index_copy_(0, nodes, value)


class _Batch(NamedTuple):
    """Unbranched runs of like size, padded to attend in one call. Each is read from its end towards the root."""

    places: Tensor
    """[run, query]: where the queries are among those of the pass. A short run repeats its first."""
    lineages: Tensor
    """[run, key]: the nodes that a run sees."""
    mask: Tensor


class CachedAttention(TreeAttention):
    """The sampler's: the tree keeps its keys and values, so that each pass computes only the new nodes."""

    def __init__(self, cache: TreeCache, nodes: Nodes, wanted: Nodes, layers: int, device: torch.device) -> None:
        super().__init__(cache.tree, nodes, wanted, layers, device)
        self._cache, self._written = cache, upload(nodes, device)

    def remember(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._cache.write(layer, self._written, key, value)

    def plan(self, queries: Nodes, window: int | None, query: Tensor, key: Tensor) -> Attend:
        batches, heads = list(self._batch(queries, window, query, key)), key.shape[1]
        # For each query, the last row of the batches' outputs that holds it.
        held = torch.cat([batch.places.flatten() for batch in batches])
        rows = held.new_empty(len(queries)).scatter_reduce_(
            0, held, torch.arange(len(held), device=held.device), "amax", include_self=False
        )

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            outputs = []
            for places, lineages, mask in batches:
                # The heads that share a key head attend as rows of one query.
                own = _gather(query, places).unflatten(2, (heads, -1)).transpose(1, 2)
                keys, values = (_gather(tensor, lineages).transpose(1, 2) for tensor in (key, value))
                output = scaled_dot_product_attention(own.flatten(2, 3), keys, values, mask, scale=scale)
                outputs.append(output.unflatten(2, own.shape[2:4]).transpose(1, 2).reshape(-1, *query.shape[1:]))
            return torch.cat(outputs).index_select(0, rows)

        return attend

    def _batch(self, queries: Nodes, window: int | None, query: Tensor, key: Tensor) -> Iterator[_Batch]:
        device, edges = query.device, self.tree.runs(queries)
        lengths, ends = np.diff(edges), edges[1:] - 1
        seen = np.asarray(self.tree.depths)[queries[ends]] + 1
        seen = np.minimum(seen, lengths + window - 1) if window else seen
        kinds = 64 * np.frexp(lengths)[1] + np.frexp(seen // 64)[1]
        for runs in ((kinds == kind).nonzero()[0] for kind in np.unique(kinds)):
            # How far back from the run's end each query and key is.
            back = np.minimum(np.arange(lengths[runs].max()), lengths[runs, None] - 1)
            keys_back = torch.arange(width := seen[runs].max(), device=device)
            rows_back = upload(back.repeat(query.shape[1] // key.shape[1], 1), device)[:, None, :, None]
            limit = upload(seen[runs], device)[:, None, None, None].minimum(rows_back + (window or width))
            whole = (
                upload(ends[runs, None] - back, device),
                upload(self.tree.lineages(queries[ends[runs]], width), device).contiguous(),
                additive((rows_back <= keys_back) & (keys_back < limit)).to(query.dtype),
            )
            at_once = max(1, _GATHERED[device.type] // int(width * key[0].numel()))
            yield from map(_Batch, *(tensor.split(at_once) for tensor in whole))


def _gather(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices.flatten()).view(*indices.shape, *tensor.shape[1:])
