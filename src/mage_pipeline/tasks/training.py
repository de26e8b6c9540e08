"""The tasks of training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mage_pipeline.files import read_json, write_json
from mage_pipeline.learner.advantages import credit_steps
from mage_pipeline.learner.optimizer import Optimizer
from mage_pipeline.learner.update import update
from mage_pipeline.learner.warmup import warm_up
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.models.policy import Policy
from mage_pipeline.population.sampling import sample_matchups
from mage_pipeline.report.progress import say
from mage_pipeline.seeds import derive
from mage_pipeline.tables import ADVANTAGES, MATCHUPS, STEPS
from mage_pipeline.tasks.caching import Ref, Run, cached
from mage_pipeline.tasks.playing import rows


@cached
def start_policy(run: Run, into: Path) -> None:
    """A new adapter, warmed up if the settings say so."""
    settings, policy = run.experiment.settings, run.policy(None)
    policy.new_adapter(settings.lora, derive(settings.seed, "adapter"))
    if settings.warms_up:
        for step, loss in enumerate(warm_up(run.experiment, policy), 1):
            say(f"Warm-up {step}/{settings.warmup.steps}  note loss {loss:.3f}")
    pool = [opponent.model_dump(mode="json") for opponent in run.experiment.pool("train")]
    _save(into, policy, Optimizer(policy, settings.train), CheckpointState(run.model, 0, pool))


@cached
def sample_population(run: Run, into: Path, iteration: int) -> None:
    MATCHUPS.write(into / MATCHUPS.file, sample_matchups(run.experiment, iteration))


@cached
def assign_credit(run: Run, into: Path, checkpoint: Ref, played: Sequence[Ref]) -> None:
    running = CheckpointState.read(run.path(checkpoint)).running
    ADVANTAGES.write(into / ADVANTAGES.file, credit_steps(run.experiment, list(rows(run, STEPS, played)), running))
    write_json(into / "running.json", running)


@cached
def update_policy(run: Run, into: Path, checkpoint: Ref, advantages: Ref) -> None:
    settings, policy = run.experiment.settings, run.policy(checkpoint)
    state = CheckpointState.read(run.path(checkpoint))
    optimizer = Optimizer(policy, settings.train)
    optimizer.load(run.path(checkpoint))
    steps = list(rows(run, ADVANTAGES, [advantages]))
    metrics = update(policy, optimizer, steps, settings.train, derive(settings.seed, "minibatches", state.iteration))
    running = read_json(run.path(advantages) / "running.json")
    _save(into, policy, optimizer, replace(state, iteration=state.iteration + 1, running=running))
    write_json(into / "metrics.json", metrics)


def _save(into: Path, policy: Policy, optimizer: Optimizer, state: CheckpointState) -> None:
    folder = into / "checkpoint"
    policy.save_adapter(folder)
    optimizer.save(folder)
    state.write(folder)
