"""What a checkpoint records of the run that it belongs to, and continuing another run's checkpoint."""

from dataclasses import replace

from mage_pipeline.errors import MageError
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState
from mage_pipeline.storage.files import copy_folder, digest_path, replacing


def join_run(experiment: Experiment, state: CheckpointState) -> CheckpointState:
    """The state with this run's pool and spec, and with its training and validation opponents among those met."""
    games = {label: dict(part.spec.texts) for label, part in experiment.trained_parts.items() if label}
    return replace(
        state,
        pool=[opponent.model_dump(mode="json") for opponent in experiment.settings.population.pool("train")],
        met=state.met + [entry for entry in experiment.opponents_met() if entry not in state.met],
        manner=experiment.spec.with_traits(state.traits).to_record() | ({"games": games} if games else {}),
    )


def continue_checkpoint(experiment: Experiment, source: Checkpoint, target: Checkpoint) -> None:
    """Copy a checkpoint into this run, with its optimiser, statistics, snapshots, bank and other learners."""
    with replacing(target.folder) as draft:
        copy_folder(source.folder, draft)
        if digest_path(Checkpoint(draft).state_file) != experiment.digests["train.resume_from"]:
            raise MageError("train.resume_from changed during this run. Run it again.")
        states = {learner: learner.read_state() for learner in Checkpoint(draft).learners()}
        # The leader's comes last, since its state holds the digests of the others.
        for learner in sorted(states, key=lambda learner: learner.folder == draft):
            state = states[learner]
            origin = [*state.origin, {"resume_from": source.folder.as_posix(), "iteration": state.iteration}]
            learner.write_state(join_run(experiment, replace(state, met=learner.opponents_met(), origin=origin)))
