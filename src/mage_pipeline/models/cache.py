"""The sampler's attention: a tree that keeps its keys and values, so that each pass computes only the new nodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mage_pipeline.models.attention import Attend, TreeAttention, additive, upload
from mage_pipeline.models.tree import Nodes, PrefixTree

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
