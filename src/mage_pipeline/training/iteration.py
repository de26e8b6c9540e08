"""One iteration of MAGE as a plain function, for tests, benchmarks and notebooks. flows/train.py runs it as tasks."""

from time import perf_counter
from typing import NamedTuple

from mage_pipeline.engines import Engine
from mage_pipeline.rollout.lineup import load_panel
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.training.advantages import add_advantages
from mage_pipeline.training.learner import Learner
from mage_pipeline.training.metrics import rollout_metrics
from mage_pipeline.training.notes import add_linked_notes
from mage_pipeline.training.opponents import sample_population


class Iteration(NamedTuple):
    rollouts: Rollouts
    metrics: dict[str, float]


def train_iteration(
    learner: Learner, engine: Engine, checkpoint: Checkpoint, into: Checkpoint, matchups: Rollouts | None = None
) -> Iteration:
    """Play a batch of trials with `checkpoint`, and write what is learned from them as the checkpoint `into`."""
    experiment, started = learner.experiment, perf_counter()
    panel = load_panel(experiment, engine, Weights(learner.model, checkpoint), evaluating=False)
    rollouts = matchups or sample_population(experiment, checkpoint)
    rollouts = panel.play(rollouts, experiment.settings.trial.episodes)
    if experiment.settings.bank.kind == "amem":
        rollouts = add_linked_notes(experiment, engine, checkpoint, rollouts)
    played, running = perf_counter(), checkpoint.read_state().running
    rollouts = add_advantages(experiment, rollouts, running)
    metrics = learner.update(checkpoint, rollouts, running, into)
    seconds = {"seconds/sampling": played - started, "seconds/update": perf_counter() - played}
    return Iteration(rollouts, rollout_metrics(experiment.settings, rollouts) | metrics | seconds)
