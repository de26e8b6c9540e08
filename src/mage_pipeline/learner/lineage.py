"""Weights that enter a run: what their checkpoint then records of it, and continuing another run's checkpoint."""

from dataclasses import replace
from pathlib import Path

from mage_pipeline.errors import MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import copy_folder, digest_path, replacing
from mage_pipeline.models.checkpoint import STATE, CheckpointState, read_met
from mage_pipeline.pools import lineage_of
from mage_pipeline.population.learners import learners_in
from mage_pipeline.rollout.manner import as_learner, manner_of


def joining(experiment: Experiment, state: CheckpointState) -> CheckpointState:
    """The state with this run's pool and prompts."""
    pool = [opponent.model_dump(mode="json") for opponent in experiment.pool("train")]
    met = [each | {"game": lineage_of(experiment.game)} for each in pool if each["weight"]]
    return replace(
        state,
        pool=pool,
        met=state.met + [each for each in met if each not in state.met],
        manner=manner_of(as_learner(experiment, state.traits)),
    )


def continue_checkpoint(experiment: Experiment, source: Path, target: Path) -> None:
    """Copy it whole, with its optimiser, statistics, snapshots, bank and other learners."""
    with replacing(target) as draft:
        copy_folder(source, draft)
        if digest_path(draft / STATE) != experiment.digests["train.resume_from"]:
            raise MageError("train.resume_from changed during this run. Run it again.")
        # The leader's comes last, since its state holds the digests of the others.
        states = {folder: CheckpointState.read(folder) for folder in learners_in(draft)}
        for folder in sorted(states, reverse=True):
            state = states[folder]
            origin = [*state.origin, {"resume_from": source.as_posix(), "iteration": state.iteration}]
            joining(experiment, replace(state, met=read_met(folder), origin=origin)).write(folder)
