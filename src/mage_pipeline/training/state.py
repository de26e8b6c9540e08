"""What training carries from one checkpoint to the next, besides the weights and the optimiser."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mage_pipeline.core.credit import Credit
from mage_pipeline.core.matchups import PoolEntry
from mage_pipeline.core.schedule import scheduled
from mage_pipeline.core.types import Matchup
from mage_pipeline.credit import OwnCredit
from mage_pipeline.engines import Engine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import MageError
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.trials import choose_sampling, model_player, training_matchups
from mage_pipeline.extensions.amem import LinkedNotes
from mage_pipeline.extensions.bank import Bank
from mage_pipeline.extensions.focus import Standing
from mage_pipeline.extensions.populations import learners_of
from mage_pipeline.extensions.snapshots import with_snapshots
from mage_pipeline.storage.checkpoint import Checkpoint, CheckpointState, Stateful, Weights
from mage_pipeline.storage.files import copy_folder, digest_path, replacing


class Parts:
    """The parts with state, as a checkpoint holds them."""

    def __init__(self, experiment: Experiment, checkpoint: Checkpoint, engine: Engine) -> None:
        settings = scheduled(experiment.settings, checkpoint.peek()["iteration"] + 1)
        function = experiment.functions.get("credit.function")
        self.credit = OwnCredit(settings.credit, function) if function else Credit(settings.credit)
        self.standing = Standing(settings.sampling)
        self.bank: Bank | LinkedNotes | None = None
        if settings.bank.kind == "amem":
            spec, state = experiment.games[0].spec, checkpoint.read_state()
            writer = model_player(spec, engine, Weights(state.model, checkpoint), choose_sampling(settings, False))
            self.bank = LinkedNotes(spec, settings.bank.size, writer, derive(settings.seed, "notes", state.iteration))
        elif settings.bank.size:
            self.bank = Bank(settings.bank.shown, settings.bank.size)
        checkpoint.restore(*self)

    def __iter__(self) -> Iterator[Stateful]:
        return iter([self.credit, self.standing, self.bank] if self.bank else [self.credit, self.standing])

    def keep_only(self, pool: Sequence[PoolEntry]) -> None:
        """Forget the opponents that have left the pool."""
        states: list[dict[str, Any]] = [self.standing.rewards, *self.credit.running.values()]
        for by_opponent in states:
            for name in by_opponent.keys() - {entry.opponent for entry in pool}:
                del by_opponent[name]


def training_pool(experiment: Experiment, checkpoint: Checkpoint) -> list[PoolEntry]:
    games = [setup.game for setup in experiment.trained_games]
    return with_snapshots(experiment.pool("train"), games, checkpoint, experiment.settings.snapshots.share)


def sample_population(experiment: Experiment, checkpoint: Checkpoint, iteration: int) -> list[Matchup]:
    """The matchups that the checkpoint plays in that iteration."""
    checkpoint.restore(standing := Standing(experiment.settings.sampling))
    return training_matchups(experiment, iteration, standing.reweigh(training_pool(experiment, checkpoint)))


def join_run(experiment: Experiment, state: CheckpointState) -> CheckpointState:
    """The state with this run's pool and spec, and with its training and validation opponents among those met."""
    games = {setup.label: dict(setup.spec.texts) for setup in experiment.trained_games if setup.label}
    met = [entry for setup in experiment.games for entry in setup.opponents_met() if entry not in state.met]
    return replace(
        state,
        pool=[opponent.model_dump(mode="json") for opponent in experiment.settings.population.pool("train")],
        met=state.met + met,
        spec=experiment.games[0].spec.with_hyperparameters(state.hyperparameters).to_record()
        | ({"games": games} if games else {}),
    )


def continue_checkpoint(experiment: Experiment, source: Checkpoint, target: Checkpoint) -> None:
    """Copy a checkpoint into this run, with its optimiser, statistics, snapshots, bank and other learners."""
    with replacing(target.folder) as draft:
        copy_folder(source.folder, draft)
        if digest_path(Checkpoint(draft).state_file) != experiment.digests["train.resume_from"]:
            raise MageError("train.resume_from changed during this run. Run it again.")
        states = {learner: learner.read_state() for learner in learners_of(Checkpoint(draft))}
        # The leader's comes last, since its state holds the digests of the others.
        for learner in sorted(states, key=lambda learner: learner.folder == draft):
            state = states[learner]
            origin = [*state.origin, {"resume_from": source.folder.as_posix(), "iteration": state.iteration}]
            learner.write_state(join_run(experiment, replace(state, met=learner.opponents_met(), origin=origin)))
