"""How much longer a default iteration takes beside one busy process for each core. A fair share makes it twice."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import now
from mage_pipeline.config.params import read_params
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.models.neighbours import spin_only_when_alone
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path
from mage_pipeline.training.trainer import Trainer

_BUSY = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"
"""It ends with its parent, even one that is killed."""


def measure(model: ModelConfig, params: Path = Path(__file__).parent.parent / "params.yaml") -> dict[str, Any]:
    """Time the first iteration after the warm-up, alone and crowded in turn."""
    spin_only_when_alone()  # As the commands do.
    experiment = resolve(read_params(params).changed(model={"name": model.name}))
    trainer = Trainer(experiment, pin_model(experiment.settings.model), [AutoEngine(experiment.settings)])
    seconds: dict[str, list[float]] = {"alone": [], "crowded": []}
    adapters, cores = set(), os.cpu_count() or 1
    with TemporaryDirectory() as folder:
        trainer.start(start := Checkpoint(Path(folder, "start")))
        for turn, name in enumerate([*seconds] * 2):
            with _busy_processes(cores if name == "crowded" else 0):
                started = now()
                trainer.iterate(start, after := Checkpoint(Path(folder, str(turn))))
                seconds[name].append(now() - started)
            adapters.add(tuple(map(digest_path, after.weight_files)))
    return {
        "time_beside_busy_processes": sum(seconds["crowded"]) / sum(seconds["alone"]),
        "neighbour_detail": seconds | {"same_adapter": len(adapters) == 1},
    }


@contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY, str(os.getpid())]))
            stack.callback(busy.kill)
        yield
