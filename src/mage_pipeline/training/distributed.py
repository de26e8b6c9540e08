"""Several learner processes on one machine, through Accelerate. They last for one update, and then free their GPUs."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model, gather_object
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.multiprocessing.spawn import ProcessException, ProcessRaisedException, start_processes

from mage_pipeline.config import Settings
from mage_pipeline.errors import MageError
from mage_pipeline.models.loading import choose_device
from mage_pipeline.models.policy import Policy
from mage_pipeline.process import take_over
from mage_pipeline.storage.files import read_json, write_json
from mage_pipeline.training.executor import Plan, SerialExecutor, T
from mage_pipeline.training.scoring import Pack, Scores


class _Scorer(torch.nn.Module):
    """DDP and FSDP hook into a module's forward pass, so a pack must be scored inside one, output layer and all."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], Scores]) -> Scores:
        return score()


class DistributedExecutor(SerialExecutor):
    """Shares the packs among processes, with DDP or FSDP."""

    def __init__(self, policy: Policy, strategy: str) -> None:
        ddp = DistributedDataParallelKwargs(broadcast_buffers=False)
        self._accelerator = Accelerator(cpu=policy.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
        self.is_main, self._sharded = self._accelerator.is_main_process, strategy == "fsdp"
        self.size = self._accelerator.num_processes
        if self._sharded:
            # `prepare` makes this same call, but on GPUs only. Made here, it can be tested on CPUs.
            self._accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                transformer_cls_names_to_wrap=sorted({type(layer).__name__ for layer in policy.layers()}),
            )
            self._scorer = fsdp2_prepare_model(self._accelerator, _Scorer(policy.model))
        else:
            self._scorer = self._accelerator.prepare_model(_Scorer(policy.model))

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
            with nullcontext() if syncs else self._accelerator.no_sync(self._scorer):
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


def run_processes(settings: Settings, work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` in each of `train.processes`, and return what the first returns, which must be plain JSON."""
    size, on_gpus = settings.train.processes, choose_device(settings.model) == "cuda"
    with TemporaryDirectory() as folder:
        shared = (size, on_gpus, max(1, torch.get_num_threads() // size), Path(folder), work, arguments)
        try:
            processes = start_processes(_join, shared, size, join=False, daemon=True)
            while not processes.join():
                pass
        except ProcessException as exited:
            if (error := Path(folder, "error.json")).exists():
                raise MageError(read_json(error)) from None
            if isinstance(exited, ProcessRaisedException):
                raise
            raise MageError(
                f"a learner died ({exited}). If the machine ran out of memory, lower train.pack_tokens or "
                "train.processes. Finished work is kept."
            ) from None
        result: T = read_json(Path(folder, "result.json"))
        return result


def _join(
    rank: int, size: int, on_gpus: bool, threads: int, folder: Path, work: Callable[..., Any], arguments: Sequence[Any]
) -> None:
    take_over()
    loopback = socket.if_indextoname(1)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    if on_gpus:
        torch.cuda.set_device(rank)
    # They meet in a file, since torch's own store listens on every interface.
    torch.distributed.init_process_group(
        "nccl" if on_gpus else "gloo", (folder / "meeting").as_uri(), world_size=size, rank=rank
    )
    try:
        result = work(*arguments)
    except MageError as error:
        write_json(folder / "error.json", str(error))
        os._exit(1)
    if rank == 0:
        write_json(folder / "result.json", result)
    torch.distributed.destroy_process_group()
