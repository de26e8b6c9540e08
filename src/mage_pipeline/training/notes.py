"""The step of an iteration in which A-MEM takes in the trials that were played."""

from dataclasses import replace

from mage_pipeline.engines import Engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.rollout.amem import grow_notes
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.lineup import choose_sampling, load_model_player
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.rollouts import Rollouts


def add_linked_notes(experiment: Experiment, engine: Engine, checkpoint: Checkpoint, rollouts: Rollouts) -> Rollouts:
    """The rollouts with the `linked_notes` of the next checkpoint, which this one's weights write."""
    settings, state = experiment.settings, checkpoint.read_state()
    sampling, seed = choose_sampling(settings, evaluating=False), derive(settings.seed, "notes", state.iteration)
    writer = load_model_player(experiment.spec, engine, Weights(state.model, checkpoint), sampling)
    notes = grow_notes(writer, checkpoint.read_notes(), rollouts.without_failed(), settings.bank.size, seed)
    return replace(rollouts, linked_notes=notes)
