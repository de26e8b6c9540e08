"""Trainers in processes of their own, on this machine."""

import socket
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mage_pipeline.config import Settings
from mage_pipeline.models.loading import choose_device
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.training.executor import SERIAL
from mage_pipeline.training.processes import Processes
from mage_pipeline.training.trainer import Trainer

_trainer: Trainer
"""In a learner's process, its own."""


class RemoteTrainer:
    """Stands for a `Trainer` in each of `train.processes`. They start at once, while the run goes on."""

    def __init__(self, settings: Settings) -> None:
        size, loopback = settings.train.processes, socket.if_indextoname(1)
        threads = max(1, torch.get_num_threads() // (size + settings.overlaps))
        shared = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "OMP_NUM_THREADS": str(threads)}
        shared |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
        self._folder = TemporaryDirectory()
        self.processes = Processes([shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)])
        self.processes.tell(_join, settings, threads, Path(self._folder.name, "meeting"))

    def update(self, *arguments: Any) -> dict[str, float]:
        return self.processes.ask(_update, *arguments)

    def settle(self, checkpoint: Checkpoint, leave_gpu: bool) -> None:
        self.processes.ask(_settle, checkpoint, leave_gpu)

    def close(self) -> None:
        self.processes.close()
        self._folder.cleanup()


def _join(settings: Settings, threads: int, meeting: Path) -> None:
    global _trainer
    torch.set_num_threads(threads)
    executor = SERIAL
    if settings.train.processes > 1:
        from mage_pipeline.training.distributed import join  # It is slow to import.

        executor = join(settings.train.strategy, choose_device(settings.model), meeting)
    _trainer = Trainer(executor)


def _update(*arguments: Any) -> dict[str, float]:
    return _trainer.update(*arguments)


def _settle(checkpoint: Checkpoint, leave_gpu: bool) -> None:
    _trainer.settle(checkpoint, leave_gpu)
