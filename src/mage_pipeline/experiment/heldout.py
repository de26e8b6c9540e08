"""Held-out opponents stay unmet, whatever they are called."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mage_pipeline.config.validation import respell
from mage_pipeline.envs.pools import AnyOpponent, Overlap, rebuild_met
from mage_pipeline.envs.registry import full_name, opponent_kinds
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.log import warn
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_of


def twins_of(setup: GameSetup, met: Sequence[tuple[str, AnyOpponent]]) -> dict[str, str]:
    """The held-out opponents that overlap any of those `met`, and for each, which it was."""
    return Overlap(setup.game, setup.settings.evaluation_episodes).twins(setup.pool("heldout"), met)


def without_met(setup: GameSetup, met: Sequence[tuple[str, AnyOpponent]]) -> tuple[GameSetup, dict[str, str]]:
    """The setup without those held-out opponents, and their twins."""
    if not (twins := twins_of(setup, met)):
        return setup, twins
    unseen = [entry.model_dump() for entry in setup.pool("heldout") if entry.name not in twins]
    return replace(setup, settings=setup.settings.changed(population={"heldout": unseen})), twins


def require_teachable(setup: GameSetup, opponent: str) -> None:
    """Refuse a trial against a held-out opponent, whatever it is called. One that the game does not know passes."""
    game = setup.game
    name = respell(opponent, known := [*game.opponents, *opponent_kinds(game.environment)])
    if name not in known or name in ("agent", "chat", "switching"):
        return
    if twins := twins_of(setup, [(name, game.opponent(name, "opponent"))]):
        alias = "" if name in twins else f" as '{next(iter(twins))}'"
        raise InputError(f"'{opponent}' is held out{alias}, so no trial against it may be taught.")


def check_heldout(setup: GameSetup, is_listed: bool, lists_validation: bool) -> GameSetup:
    """Refuse held-out opponents that the weights meet or have met. The game's own list just leaves them out."""
    settings, game = setup.settings, setup.game
    starts = (settings.model.name, settings.train.resume_from or settings.train.init_adapter)
    earlier = [opponent for start in starts if start for opponent in Checkpoint(Path(start)).opponents_met()]
    train, validation = (
        [(entry.name, game.opponents[entry.name]) for entry in setup.pool(split)] for split in ("train", "validation")
    )
    for met, complaint in (
        (train, "is also in the training pool"),
        (rebuild_met(game, earlier), "was trained on by the weights that this run starts from"),
    ):
        setup, twins = without_met(setup, met)
        if is_listed and twins:
            name, twin = next(iter(twins.items()))
            raise InputError(f"population.heldout: '{name}' {complaint}, as '{twin}'.")
    setup, twins = without_met(setup, validation)
    if twins and (is_listed or lists_validation):
        name, twin = next(iter(twins.items()))
        raise InputError(
            f"population.validation: '{twin}' is also held out, as '{name}'. "
            "A checkpoint that is chosen on an opponent has in effect met it."
        )
    return setup


def compare_games(games: Sequence[GameSetup]) -> list[GameSetup]:
    """Mark the games that are trained on twice, and refuse one label that trains on what another holds out."""
    met = {setup.label: setup.opponents_met() for setup in games}
    # Labels of one game mostly share their opponents, so each distinct one is compared once.
    distinct = {
        digest_of(entry | {"name": "", "weight": 1}): entry | {"name": label} for label in met for entry in met[label]
    }
    for setup in games:
        if twins := twins_of(setup, rebuild_met(setup.game, distinct.values())):
            name, other = next(iter(twins.items()))
            raise InputError(
                f"games.{setup.label}: '{name}' is held out, and games.{other} trains on the same game against it."
            )
    names = {setup.label: (full_name(setup.game.config.name), setup.game.variant) for setup in games}
    counts = Counter(name for label, name in names.items() if met[label])
    return [replace(setup, game=replace(setup.game, has_twin=counts[names[setup.label]] > 1)) for setup in games]


def unseen_by(checkpoint: Checkpoint | None, experiment: Experiment) -> Experiment:
    """The experiment without the held-out opponents that the checkpoint has trained against."""
    if not checkpoint:
        return experiment
    met, games, has_met = checkpoint.opponents_met(), [], False
    for setup in experiment.games:
        unseen, twins = without_met(setup, rebuild_met(setup.game, met))
        if twins:
            has_met, names = True, ", ".join(setup.game.prefix + name for name in twins)
            warn(f"{checkpoint} was trained against {names}, so those are not held out.")
        if unseen.pool("train") or unseen.pool("heldout"):
            games.append(unseen)
    return replace(experiment, games=games) if has_met else experiment
