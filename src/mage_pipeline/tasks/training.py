"""The tasks of training. They import torch late, so that a flow can start its server first."""

from collections.abc import Sequence
from pathlib import Path

from mage_pipeline.files import read_json, write_json
from mage_pipeline.learner.advantages import credit_steps
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.population.sampling import sample_matchups
from mage_pipeline.report.progress import say
from mage_pipeline.tables import ADVANTAGES, MATCHUPS, STEPS
from mage_pipeline.tasks.caching import cached
from mage_pipeline.tasks.playing import kept_rows, rows
from mage_pipeline.tasks.run import Ref, Run


@cached
def start_policy(run: Run, into: Path) -> None:
    from mage_pipeline.learner.checkpoints import first_checkpoint

    first_checkpoint(run.experiment, run.model, into / "checkpoint", say)


@cached
def sample_population(run: Run, into: Path, iteration: int) -> None:
    MATCHUPS.write(into / MATCHUPS.file, sample_matchups(run.experiment, iteration))


@cached
def assign_credit(run: Run, into: Path, checkpoint: Ref, played: Sequence[Ref]) -> None:
    running = CheckpointState.read(run.path(checkpoint)).running
    ADVANTAGES.write(into / ADVANTAGES.file, credit_steps(run.experiment, kept_rows(run, STEPS, played), running))
    write_json(into / "running.json", running)


@cached
def update_policy(run: Run, into: Path, checkpoint: Ref, advantages: Ref) -> None:
    from mage_pipeline.learner.checkpoints import next_checkpoint

    if run.cluster:
        run.cluster.rest()
    steps, running = list(rows(run, ADVANTAGES, [advantages])), read_json(run.path(advantages) / "running.json")
    metrics = next_checkpoint(run.experiment.settings, run.path(checkpoint), steps, running, into / "checkpoint")
    write_json(into / "metrics.json", metrics)
