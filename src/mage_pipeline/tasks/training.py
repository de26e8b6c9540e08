"""The tasks of training."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from prefect import task
from prefect.artifacts import update_progress_artifact

from mage_pipeline.runtime.training_run import Outcome, TrainingRun
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.tasks.caching import (
    CACHED_FOLDER,
    UNCACHED,
    Credit,
    RolloutsRef,
    Shards,
    load,
    store,
    task_seconds,
    write_folder,
)
from mage_pipeline.tasks.run import Run
from mage_pipeline.training import opponents
from mage_pipeline.training.advantages import add_advantages
from mage_pipeline.training.notes import add_linked_notes
from mage_pipeline.training.validation import validate

if TYPE_CHECKING:
    from mage_pipeline.training.learner import Learner

_PROGRESS_STEPS = 20


@dataclass(frozen=True)
class Update:
    rollouts: RolloutsRef
    checkpoint: Checkpoint
    metrics: dict[str, float]


def open_learner(run: Run, training: TrainingRun) -> "closing[Learner]":
    from mage_pipeline.training.learner import Learner  # torch is imported late, while Prefect's server starts.

    return closing(Learner(run.experiment, training.model, run.workers.engines))


@task(task_run_name="start learner {member}", **CACHED_FOLDER)
def start_policy(run: Run, learner: "Learner", member: int) -> Checkpoint:
    folder = write_folder(run, lambda draft: learner.start(Checkpoint(draft / "checkpoint"), member))
    return Checkpoint(folder / "checkpoint")


@task(task_run_name="{label}: sample the population", **CACHED_FOLDER)
def sample_population(run: Run, checkpoint: Checkpoint, iteration: int, label: str) -> RolloutsRef:
    return store(run, opponents.sample_population(run.experiment, checkpoint, iteration))


@task(task_run_name="{label}: link notes", **CACHED_FOLDER)
def link_notes(run: Run, checkpoint: Checkpoint, rollouts: Shards, label: str) -> RolloutsRef:
    return store(run, add_linked_notes(run.experiment, run.engine, checkpoint, load(rollouts)), rollouts)


@task(task_run_name="{label}: assign credit", **CACHED_FOLDER)
def assign_credit(run: Run, checkpoint: Checkpoint, rollouts: Shards, label: str) -> Credit:
    running = checkpoint.read_state().running
    return Credit(store(run, add_advantages(run.experiment, load(rollouts), running), rollouts), running)


@task(task_run_name="{label}: update the policy", **CACHED_FOLDER)
def update_policy(
    run: Run, learner: "Learner", checkpoint: Checkpoint, credit: Credit, keep: bool, label: str
) -> Update:
    played, metrics = load([credit.rollouts]), dict(credit.rollouts.seconds)

    def fill(draft: Path) -> None:
        metrics.update(learner.update(checkpoint, played, credit.running, Checkpoint(draft / "checkpoint"), keep))

    return Update(credit.rollouts, Checkpoint(write_folder(run, fill) / "checkpoint"), metrics | task_seconds())


@task(task_run_name="{label}: validate", **CACHED_FOLDER)
def validate_policy(run: Run, checkpoint: Checkpoint, label: str) -> RolloutsRef:
    return store(run, validate(run.experiment, run.engine, checkpoint))


@task(task_run_name="iteration {iteration}: record", **UNCACHED)
def record_iteration(
    run: Run,
    training: TrainingRun,
    iteration: int,
    updates: Sequence[Update],
    validations: Mapping[int, RolloutsRef],
    start: RolloutsRef | None,
    ahead: Mapping[int, Shards],
    progress: UUID,
) -> list[Checkpoint]:
    """Select among the learners if that is due, keep the iteration, and give each learner's checkpoint."""
    outcomes = [Outcome(load([update.rollouts]), update.checkpoint, update.metrics) for update in updates]
    validated = {member: load([played]) for member, played in validations.items()}
    checkpoints = training.record(outcomes, validated, load([start]) if start else None)
    sampled = [folder for shards in ahead.values() for shard in shards for folder in shard.folders]
    run.forget(spared=sampled + [checkpoint.folder.parent for checkpoint in checkpoints])
    # Each update of the bar waits for the server.
    if iteration * _PROGRESS_STEPS % training.iterations < _PROGRESS_STEPS:
        update_progress_artifact(progress, training.percent_done)
    return checkpoints
