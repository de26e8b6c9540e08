"""The opponents that the settings name, built and checked against each other."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mage_pipeline.config import ChatConfig, OpponentConfig, Settings
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.registry import build_opponent, opponent_kinds
from mage_pipeline.errors import InputError
from mage_pipeline.validation import respell

ALL = "all"
"""In results, the name of a whole split."""

SNAPSHOT = "snapshot-"
"""With its iteration, the name of an earlier self of the agent."""

_Pool = list[tuple[OpponentConfig, Opponent | ChatConfig]]


def load_pools(game: type[Environment], settings: Settings) -> tuple[_Pool, _Pool, _Pool]:
    given = settings.population
    train = _load_pool(game, game.train_pool if given.train is None else given.train, "population.train")
    heldout = _load_pool(game, game.heldout_pool if given.heldout is None else given.heldout, "population.heldout")
    if not any(config.weight for config, _ in train):
        raise InputError("population.train: needs an opponent with a weight above 0.")
    for name in (config.name for config, _ in heldout if not config.weight):
        raise InputError(f"population.heldout: '{name}' needs a weight above 0, since `all` covers every opponent.")

    if game.seats == 1 and any(isinstance(build_opponent(game, each, ""), Family) for each in game.train_pool):
        for config, _ in (each for each in train + heldout if not isinstance(each[1], Family)):
            raise InputError(f"population: '{config.name}' is a player, and this game's pools hold families of tasks.")

    # The game's own list gives way to the user's training pool.
    names = {config.name for config, _ in train}
    unseen = [(config, opponent) for config, opponent in heldout if config.name not in names]
    for name in (config.name for config, _ in heldout if config.name in names and given.heldout is not None):
        raise InputError(f"population.heldout: '{name}' is also in the training pool, as '{name}'.")
    guests = _load_pool(game, given.guests, "population.guests")
    for name in sorted({config.name for config, _ in guests} & {config.name for config, _ in train + unseen}):
        raise InputError(f"population.guests: '{name}' is already the name of an opponent.")
    return train, unseen, guests


def _load_pool(game: type[Environment], configs: Sequence[OpponentConfig], key: str) -> _Pool:
    configs = [_respelled(config, [*opponent_kinds(game)]) for config in configs]
    taken = {ALL}
    for index, config in enumerate(configs):
        if config.name in taken or config.name.startswith(SNAPSHOT):
            raise InputError(f"{key}[{index}].name: '{config.name}' is taken. Give this opponent another name.")
        taken.add(config.name)
    return [(config, build_opponent(game, config, f"{key}[{index}]")) for index, config in enumerate(configs)]


def _respelled(config: OpponentConfig, kinds: Sequence[str]) -> OpponentConfig:
    """A name that also serves as the kind is spelled as the game spells it."""
    key = "kind" if config.kind else "name"
    return config.model_copy(update={key: respell(getattr(config, key), kinds)})


def lineage_of(game: type[Environment]) -> str | None:
    """OpenSpiel's games share kinds such as `cfr`, which is another opponent in each. Others are not told apart."""
    return getattr(game, "spiel_name", "").partition("(")[0] or None


def rebuild_met(game: type[Environment], met: Iterable[Mapping[str, Any]]) -> list[tuple[str, Opponent | ChatConfig]]:
    """Those of a checkpoint's opponents that can play this game, by name."""
    rebuilt = []
    for each in met:
        if len({each.get("game"), lineage_of(game)} - {None}) < 2:
            with suppress(InputError):
                config = OpponentConfig(name=each["name"], kind=each["kind"], options=each["options"])
                rebuilt.append((config.name, build_opponent(game, config, "")))
    return rebuilt


def spell_out(pool: _Pool) -> list[dict[str, Any]]:
    return [
        config.model_dump() | {"kind": config.kind or config.name, "options": opponent.model_dump(mode="json")}
        for config, opponent in pool
    ]
