"""Several processes share the packs of an update, with DDP or FSDP."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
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

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.losses import LossTerm
from mage_pipeline.core.types import Step
from mage_pipeline.log import show_progress
from mage_pipeline.models.scoring import Pack, Scores, pack_samples
from mage_pipeline.scale.resident import Resident
from mage_pipeline.storage.checkpoint import Checkpoint


class _Scorer(torch.nn.Module):
    """DDP and FSDP hook into a module's forward pass, so a pack must be scored inside one, output layer and all."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], Scores]) -> Scores:
        return score()


class DistributedLearner(Learner):
    scorer: Any

    def packs(self, steps: Sequence[Step]) -> list[Pack]:
        return pack_samples(self.policy, steps, self.settings.pack_tokens, torch.distributed.get_world_size())

    def score(self, packs: Sequence[Pack]) -> Iterator[tuple[Pack, Scores, float]]:
        """All processes must take equally many packs, so some repeat one with no weight."""
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        is_sharded, learns = self.settings.strategy == "fsdp", torch.is_grad_enabled()
        for start in range(0, len(packs), size):
            if rank == 0:
                show_progress("Packs of the update", start, len(packs))
            pack = packs[min(start + rank, len(packs) - 1)]
            # DDP need only add up after the last pack. FSDP would have to hold whole gradients until then.
            with nullcontext() if is_sharded or start + size >= len(packs) else self.scorer.no_sync():
                scores = self.scorer(pack.score) if is_sharded or learns else pack.score()
                yield pack, scores, size if start + rank < len(packs) else 0  # Both strategies average.
        if not learns:
            # FSDP keeps some weights gathered for a backward pass, and would use them again after a step.
            for module in self.scorer.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def gather(self, values: list[Any]) -> list[Any]:
        return list(gather_object(values))


class DistributedResident(Resident):
    def __init__(self, own_term: LossTerm | None, device: str, meeting: Path) -> None:
        """Meet the other processes. They do so in a file, since torch's own store listens on every interface."""
        super().__init__(own_term)
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if device == "cuda":
            torch.cuda.set_device(rank)
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, meeting.as_uri(), world_size=size, rank=rank)
        self._accelerator, self.is_main = Accelerator(cpu=device == "cpu", mixed_precision="no"), rank == 0
        self._sharded: Any = None

    def open(self, checkpoint: Checkpoint, settings: TrainConfig) -> Learner:
        if settings.strategy == "fsdp":
            scorer = self._load_shards(checkpoint)
        else:
            self.policy.load(checkpoint)
            # A wrapper that lasted would regroup its sums, and so round otherwise than a resumed run's. It would also
            # hold its buffers on the GPU. A new one copies no weights.
            scorer = DistributedDataParallel(_Scorer(self.policy.model), broadcast_buffers=False, init_sync=False)
        learner = DistributedLearner(self.policy, settings, self.losses)
        learner.scorer = scorer
        return learner

    def commit(self, checkpoint: Checkpoint, leave_gpu: bool) -> None:
        super().commit(checkpoint, leave_gpu)
        if leave_gpu and self._sharded:
            self._sharded.cpu()  # FSDP lets go of the old shards only if it is moved itself.
            torch.cuda.empty_cache()

    def _load_shards(self, checkpoint: Checkpoint) -> Any:
        policy = self.policy
        if self._sharded and not checkpoint.is_full and policy.digest != checkpoint.digest_weights():
            # The base model has been sharded with the adapter, which peft can no longer take off.
            stored = load_file(checkpoint.adapter_weights)
            for name, weight in policy.weights().items():
                weight.copy_(self.shard(stored[name], weight))
        else:
            policy.load(checkpoint)
        if self._sharded and self._sharded.model is policy.model:
            return self._sharded.to(policy.device)
        # `prepare` makes this same call, but on GPUs only. Made here, it can be tested on CPUs.
        self._accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=sorted({type(layer).__name__ for layer in policy.layers()}),
        )
        self._sharded = fsdp2_prepare_model(self._accelerator, _Scorer(policy.model))
        return self._sharded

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
