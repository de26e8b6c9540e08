"""The opponents that the settings name, built and checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mage_pipeline.config import OpponentConfig, Settings
from mage_pipeline.config.sections import ALL, SNAPSHOT, ChatConfig
from mage_pipeline.config.validation import respell
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.registry import build_opponent, full_name, opponent_kinds
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import digest_of

_Pool = list[tuple[OpponentConfig, Opponent | ChatConfig]]


def load_pools(game: type[Environment], settings: Settings, trains: bool = True) -> tuple[_Pool, _Pool, _Pool, _Pool]:
    """The training, validation and held-out pools, and the guests. Unless it `trains` here, all are held out."""
    given = settings.population
    own_train, own_heldout = (
        (game.train_pool, game.heldout_pool) if trains else ((), (*game.train_pool, *game.heldout_pool))
    )
    train = _load_pool(game, own_train if given.train is None else given.train, "population.train")
    heldout = _load_pool(game, own_heldout if given.heldout is None else given.heldout, "population.heldout")
    usual = game.validation_pool if settings.validates and trains else ()
    validation = _load_pool(game, usual if given.validation is None else given.validation, "population.validation")
    for split, pool in (
        {"train": train, "validation": validation or train} if trains else {"heldout": heldout}
    ).items():
        if not any(config.weight for config, _ in pool):
            raise InputError(f"population.{split}: needs an opponent with a weight above 0.")
    for name in (config.name for config, _ in heldout if not config.weight):
        raise InputError(f"population.heldout: '{name}' needs a weight above 0, since `all` covers every opponent.")

    if game.seats == 1 and any(isinstance(build_opponent(game, entry, ""), Family) for entry in game.train_pool):
        for config, _ in (pair for pair in train + validation + heldout if not isinstance(pair[1], Family)):
            raise InputError(f"population: '{config.name}' is a player, and this game's pools hold families of tasks.")

    # The game's own list gives way to the user's training pool.
    names = {config.name for config, _ in train}
    unseen = [(config, opponent) for config, opponent in heldout if config.name not in names]
    for name in (config.name for config, _ in heldout if config.name in names and given.heldout is not None):
        raise InputError(f"population.heldout: '{name}' is also in the training pool, as '{name}'.")
    guests = _load_pool(game, given.guests, "population.guests")
    for name in sorted({config.name for config, _ in guests} & {config.name for config, _ in train + unseen}):
        raise InputError(f"population.guests: '{name}' is already the name of an opponent.")
    named = {config.name: opponent for config, opponent in train + unseen + guests}
    for name in (config.name for config, opponent in validation if named.get(config.name, opponent) != opponent):
        raise InputError(f"population.validation: '{name}' is already the name of another opponent.")
    return train, validation, unseen, guests


def _load_pool(game: type[Environment], configs: Sequence[OpponentConfig], key: str) -> _Pool:
    kinds = [*opponent_kinds(game)]
    configs = [_respelled(config, kinds) for config in configs]
    taken = {ALL}
    for index, config in enumerate(configs):
        if config.name in taken or config.name.startswith(SNAPSHOT):
            raise InputError(f"{key}[{index}].name: '{config.name}' is taken. Give this opponent another name.")
        taken.add(config.name)
    if len(configs) > 1 and not any((config.kind or config.name) in kinds for config in configs):
        raise InputError(
            f"{key}: this game has none of these opponents. Delete `population` to use its own, or choose among: "
            f"{', '.join(kinds):.300}."
        )
    return [(config, build_opponent(game, config, f"{key}[{index}]")) for index, config in enumerate(configs)]


def _respelled(config: OpponentConfig, kinds: Sequence[str]) -> OpponentConfig:
    """A name that also serves as the kind is spelled as the game spells it."""
    key = "kind" if config.kind else "name"
    return config.model_copy(update={key: respell(getattr(config, key), kinds)})


def game_marks(game: Game) -> dict[str, str | None]:
    """What a checkpoint records with each opponent that it met, to tell it from the same kind in another game.

    OpenSpiel's games share kinds such as `cfr`. Games with no mark are not told apart, which errs towards "met".
    """
    marks = {"game": getattr(game.environment, "spiel_name", "").partition("(")[0] or game.variant or None}
    return marks | ({"env": digest_of(full_name(game.config.name), game.config.options)} if game.label else {})


def rebuild_met(game: Game, met: Iterable[Mapping[str, Any]]) -> list[tuple[str, Opponent | ChatConfig]]:
    """Build, with their names, the opponents of a checkpoint that can play this game."""
    rebuilt, marks = [], game_marks(game)
    for entry in met:
        if all(len({entry.get(key), mark} - {None}) < 2 for key, mark in marks.items()):
            with suppress(InputError):
                config = OpponentConfig(name=entry["name"], kind=entry["kind"], options=entry["options"])
                rebuilt.append((config.name, build_opponent(game.environment, config, "")))
    return rebuilt


def spell_out(pool: _Pool) -> list[dict[str, Any]]:
    return [
        config.model_dump() | {"kind": config.kind or config.name, "options": opponent.model_dump(mode="json")}
        for config, opponent in pool
    ]
