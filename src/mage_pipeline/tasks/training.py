"""The tasks of training, besides those of a batch."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from prefect import task
from prefect.artifacts import update_progress_artifact

from mage_pipeline.core.types import Metrics
from mage_pipeline.pipeline.training_run import Outcome, TrainingRun
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.tables import MATCHUPS
from mage_pipeline.tasks.batch import Batch
from mage_pipeline.tasks.run import CACHED_FOLDER, UNCACHED, Run, Saved, write_folder
from mage_pipeline.training import state

if TYPE_CHECKING:
    from mage_pipeline.training.trainer import Trainer

_PROGRESS_STEPS = 20


def open_trainer(run: Run, training: TrainingRun) -> "closing[Trainer]":
    from mage_pipeline.training.trainer import Trainer  # torch is imported late, while Prefect's server starts.

    return closing(Trainer(run.experiment, training.model, run.workers.engines))


@dataclass(frozen=True)
class Update:
    checkpoint: Checkpoint
    metrics: Metrics


@task(task_run_name="start learner {member}", **CACHED_FOLDER)
def start_policy(run: Run, trainer: "Trainer", member: int) -> Checkpoint:
    saved = write_folder(run, lambda draft: trainer.start(Checkpoint(draft / "checkpoint"), member))
    return Checkpoint(saved.folder / "checkpoint")


@task(task_run_name="{label}: sample the population", **CACHED_FOLDER)
def sample_population(run: Run, checkpoint: Checkpoint, iteration: int, label: str) -> Saved:
    matchups = state.sample_population(run.experiment, checkpoint, iteration)
    return write_folder(run, lambda draft: MATCHUPS.save(draft, matchups))


@task(task_run_name="{batch.label}: update the policy", **CACHED_FOLDER)
def update_policy(
    run: Run,
    trainer: "Trainer",
    checkpoint: Checkpoint,
    batch: Batch,
    after: Sequence[Saved],
    parts: state.Parts,
    keep: bool,
) -> Update:
    metrics = dict(batch.seconds)

    def fill(draft: Path) -> None:
        metrics.update(trainer.update(checkpoint, batch.trials, parts, Checkpoint(draft / "checkpoint"), keep))

    saved = write_folder(run, fill)
    return Update(Checkpoint(saved.folder / "checkpoint"), metrics | {"seconds/update_policy": saved.seconds})


@task(task_run_name="iteration {iteration}: record", **UNCACHED)
def record_iteration(
    run: Run,
    training: TrainingRun,
    iteration: int,
    updates: Sequence[tuple[Batch, Update]],
    validations: Mapping[int, Batch],
    start: Batch | None,
    progress: UUID,
) -> list[Checkpoint]:
    """Select among the learners if that is due, keep the iteration, and give each learner's checkpoint."""
    outcomes = [Outcome(batch.trials, update.checkpoint, update.metrics) for batch, update in updates]
    validated = {member: batch.trials for member, batch in validations.items()}
    checkpoints = training.record(outcomes, validated, start.trials if start else None)
    run.forget(spared=[checkpoint.folder.parent for checkpoint in checkpoints])
    # Each update of the bar waits for the server.
    if iteration * _PROGRESS_STEPS % training.iterations < _PROGRESS_STEPS:
        update_progress_artifact(progress, training.percent_done)
    return checkpoints
