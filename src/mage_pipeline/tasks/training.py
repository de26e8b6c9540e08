"""The tasks of training. They import torch late, so that a flow can start its server first."""

from collections.abc import Sequence
from pathlib import Path

from mage_pipeline.files import read_json, write_json
from mage_pipeline.learner.advantages import credit_steps
from mage_pipeline.models.checkpoint import CheckpointState, read_traits
from mage_pipeline.population.learners import validate
from mage_pipeline.population.opponents import advance_pool, current_weights
from mage_pipeline.population.sampling import sample_matchups
from mage_pipeline.report.progress import say
from mage_pipeline.rollout.agents import seat_checkpoint
from mage_pipeline.rollout.bank import grow_bank
from mage_pipeline.rollout.manner import as_learner
from mage_pipeline.tables import ADVANTAGES, EPISODES, MATCHUPS, STEPS
from mage_pipeline.tasks.caching import cached
from mage_pipeline.tasks.playing import kept_rows, rows, trials_so_far
from mage_pipeline.tasks.run import Ref, Run


@cached
def start_policy(run: Run, into: Path, learner: int) -> None:
    from mage_pipeline.learner.checkpoints import first_checkpoint

    first_checkpoint(run.experiment, run.model, into / "checkpoint", say, learner)


@cached
def sample_population(run: Run, into: Path, checkpoint: Ref, iteration: int) -> None:
    weights = current_weights(run.experiment, run.path(checkpoint))
    MATCHUPS.write(into / MATCHUPS.file, sample_matchups(run.experiment, iteration, weights))


@cached
def assign_credit(run: Run, into: Path, checkpoint: Ref, played: Sequence[Ref]) -> None:
    running = CheckpointState.read(run.path(checkpoint)).running
    ADVANTAGES.write(into / ADVANTAGES.file, credit_steps(run.experiment, kept_rows(run, STEPS, played), running))
    write_json(into / "running.json", running)


@cached
def update_policy(run: Run, into: Path, checkpoint: Ref, played: Sequence[Ref], advantages: Ref) -> None:
    from mage_pipeline.learner.checkpoints import next_checkpoint

    if run.cluster:
        run.cluster.rest()
    steps, running = list(rows(run, ADVANTAGES, [advantages])), read_json(run.path(advantages) / "running.json")
    before, after, trials = run.path(checkpoint), into / "checkpoint", trials_so_far(run, played)
    settings = as_learner(run.experiment, read_traits(before)).settings
    write_json(into / "metrics.json", next_checkpoint(settings, before, steps, running, after))
    state = CheckpointState.read(after)
    if settings.bank.size:
        grow_bank(settings, before, after, trials, steps)
    advance_pool(run.experiment, before, after, trials, state).write(after)


@cached
def validate_policy(run: Run, into: Path, updated: Ref, iteration: int) -> None:
    relay = run.shards()[0].relay  # On Ray, the workers hold the GPUs.
    learner = seat_checkpoint(run.experiment, run.model, run.path(updated) / "checkpoint", False, relay)
    EPISODES.write(into / EPISODES.file, validate(run.experiment, learner, iteration))
