"""Several processes share the packs of an update, with DDP or FSDP."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model, gather_object
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from mage_pipeline.models.policy import Policy
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.training.executor import Plan, SerialExecutor, T
from mage_pipeline.training.scoring import Pack, Scores


def join(strategy: str, device: str, meeting: Path) -> SerialExecutor:
    """Meet the other processes. They do so in a file, since torch's own store listens on every interface."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, meeting.as_uri(), world_size=size, rank=rank)
    return DistributedExecutor(strategy, device)


class _Scorer(torch.nn.Module):
    """DDP and FSDP hook into a module's forward pass, so a pack must be scored inside one, output layer and all."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], Scores]) -> Scores:
        return score()


class DistributedExecutor(SerialExecutor):
    def __init__(self, strategy: str, device: str) -> None:
        self._accelerator = Accelerator(cpu=device == "cpu", mixed_precision="no")
        self.is_main, self._sharded = self._accelerator.is_main_process, strategy == "fsdp"
        self.size = self._accelerator.num_processes
        self._scorer: Any = None

    @contextmanager
    def training(self, policy: Policy, checkpoint: Checkpoint) -> Iterator[None]:
        if self._sharded:
            self._load_shards(policy, checkpoint)
            yield
            return
        policy.load(checkpoint)
        # A wrapper that lasted would regroup its sums, and so round otherwise than a resumed run's. It would also
        # hold its buffers on the GPU. A new one copies no weights.
        self._scorer = DistributedDataParallel(_Scorer(policy.model), broadcast_buffers=False, init_sync=False)
        yield
        self._scorer = None

    def leave_gpu(self) -> None:
        if self._scorer:
            self._scorer.cpu()  # FSDP lets go of the old shards only if it is moved itself.
            torch.cuda.empty_cache()

    def _load_shards(self, policy: Policy, checkpoint: Checkpoint) -> None:
        if self._scorer and not checkpoint.is_full and policy.digest != checkpoint.digest_weights():
            # The base model has been sharded with the adapter, which peft can no longer take off.
            stored = load_file(checkpoint.adapter_weights)
            for name, weight in policy.weights().items():
                weight.copy_(self.shard(stored[name], weight))
        else:
            policy.load(checkpoint)
        if self._scorer and self._scorer.model is policy.model:
            self._scorer.to(policy.device)
            return
        # `prepare` makes this same call, but on GPUs only. Made here, it can be tested on CPUs.
        self._accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=sorted({type(layer).__name__ for layer in policy.layers()}),
        )
        self._scorer = fsdp2_prepare_model(self._accelerator, _Scorer(policy.model))

    def score(self, pack: Pack) -> Scores:
        if not self._sharded and not torch.is_grad_enabled():
            return pack.score()
        scores: Scores = self._scorer(pack.score)
        return scores

    def scan(self, work: Callable[[list[int]], T], plan: Plan) -> list[T]:
        with torch.no_grad():
            results = [(work(indices), counts) for indices, counts in self._share(plan)]
        # FSDP keeps some weights gathered for a backward pass, and would use them again after a step.
        for module in self._scorer.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return self.gather([result for result, counts in results if counts])

    def backpropagate(self, work: Callable[[list[int]], tuple[Tensor, T]], plan: Plan) -> list[T]:
        results, share = [], self._share(plan)
        for number, (indices, counts) in enumerate(share, 1):
            # DDP need only add up after the last pack. FSDP would have to hold whole gradients until then.
            syncs = self._sharded or number == len(share)
            with nullcontext() if syncs else self._scorer.no_sync():
                loss, result = work(indices)
                self._accelerator.backward(loss * (self.size if counts else 0))  # Both strategies average.
            results += [result] if counts else []
        return self.gather(results)

    def _share(self, plan: Plan) -> list[tuple[list[int], bool]]:
        """This process's packs, and whether each counts. All must take equally many, so some repeat one for nothing."""
        own = (start + self._accelerator.process_index for start in range(0, len(plan), self.size))
        return [(plan[min(index, len(plan) - 1)], index < len(plan)) for index in own]

    def gather(self, values: list[T]) -> list[T]:
        return list(gather_object(values))

    def unshard(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        whole = {}
        for name, shard in shards.items():
            gathered = shard.full_tensor() if isinstance(shard, DTensor) else shard
            if self.is_main:
                whole[name] = gathered.cpu()
        return whole

    def shard(self, whole: Tensor, like: Tensor) -> Tensor:
        if isinstance(like, DTensor) and whole.ndim:
            return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        return whole
