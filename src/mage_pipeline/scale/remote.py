"""Learners in processes of their own, on this machine: to share an update, or to let sampling go on beside it."""

import socket
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mage_pipeline.config import Settings
from mage_pipeline.config.plugins import load_plugin
from mage_pipeline.core.types import Metrics
from mage_pipeline.errors import MageError
from mage_pipeline.models.loading import choose_device
from mage_pipeline.scale.processes import Processes
from mage_pipeline.scale.resident import Resident
from mage_pipeline.storage.checkpoint import Checkpoint

_resident: Resident
"""In a learner's process, its own."""


class Remote:
    """Stands for a `Resident` in each of `train.processes`. They start at once, while the run goes on."""

    def __init__(self, settings: Settings, term_digest: str | None) -> None:
        size, loopback = settings.train.processes, socket.if_indextoname(1)
        threads = max(1, torch.get_num_threads() // (size + bool(settings.train.overlap)))
        shared = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(threads)}
        shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
        self._folder = TemporaryDirectory()
        self.processes = Processes([shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)])
        self.processes.tell(_join, settings, term_digest, threads, Path(self._folder.name, "meeting"))

    def update(self, *arguments: Any) -> Metrics:
        return dict(self.processes.ask(_call, "update", *arguments))

    def commit(self, checkpoint: Checkpoint, leave_gpu: bool) -> None:
        self.processes.ask(_call, "commit", checkpoint, leave_gpu)

    def close(self) -> None:
        self.processes.close()
        self._folder.cleanup()


def _join(settings: Settings, term_digest: str | None, threads: int, meeting: Path) -> None:
    global _resident
    torch.set_num_threads(threads)
    own_term, digest = load_plugin(settings.train.loss_term) if settings.train.loss_term else (None, None)
    if digest != term_digest:
        raise MageError("train.loss_term changed during this run. Run it again.")
    if settings.train.processes == 1:
        _resident = Resident(own_term)
        return
    from mage_pipeline.scale.distributed import DistributedResident  # It is slow to import.

    _resident = DistributedResident(own_term, choose_device(settings.model), meeting)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_resident, method)(*arguments)
