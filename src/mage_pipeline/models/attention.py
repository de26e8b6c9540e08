"""Attention over a prefix tree, as a function that transformers' layers call in place of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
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
