"""The opponents that the settings name, built and checked against each other."""

from collections.abc import Sequence
from typing import Any

from mage_pipeline.config import ChatConfig, OpponentConfig, Settings
from mage_pipeline.envs import Environment, Family, Opponent
from mage_pipeline.envs.composite import includes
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
    if not any(config.counts for config, _ in train):
        raise InputError("population.train: needs an opponent with a weight above 0 that is not set apart.")
    if heldout and not any(config.weight for config, _ in heldout):
        raise InputError("population.heldout: needs an opponent with a weight above 0.")

    if game.seats == 1 and any(isinstance(build_opponent(game, each, ""), Family) for each in game.train_pool):
        for config, _ in (each for each in train + heldout if not isinstance(each[1], Family)):
            raise InputError(f"population: '{config.name}' is a player, and this game's pools hold families of tasks.")

    unseen = []
    for config, opponent in heldout:
        twin = next((seen.name for seen, other in train if seen.name == config.name or includes(other, opponent)), None)
        if twin is None:
            unseen.append((config, opponent))
        elif given.heldout is not None:  # The game's own list just gives way to the user's training pool.
            raise InputError(f"population.heldout: '{config.name}' is also in the training pool, as '{twin}'.")
    guests = _load_pool(game, given.guests, "population.guests")
    for name in sorted({config.name for config, _ in guests} & {config.name for config, _ in train + unseen}):
        raise InputError(f"population.guests: '{name}' is already the name of an opponent.")
    return train, unseen, guests


def _load_pool(game: type[Environment], configs: Sequence[OpponentConfig], key: str) -> _Pool:
    configs = [_respelled(config, [*opponent_kinds(game)]) for config in configs]
    for index, config in enumerate(configs):
        if config.name in (ALL, *(other.name for other in configs[:index])) or config.name.startswith(SNAPSHOT):
            raise InputError(f"{key}[{index}].name: '{config.name}' is taken. Give this opponent another name.")
    return [(config, build_opponent(game, config, f"{key}[{index}]")) for index, config in enumerate(configs)]


def _respelled(config: OpponentConfig, kinds: Sequence[str]) -> OpponentConfig:
    """A name that also serves as the kind is spelled as the game spells it."""
    key = "kind" if config.kind else "name"
    return config.model_copy(update={key: respell(getattr(config, key), kinds)})


def spell_out(pool: _Pool) -> list[dict[str, Any]]:
    return [
        config.model_dump() | {"kind": config.kind or config.name, "options": opponent.model_dump(mode="json")}
        for config, opponent in pool
    ]
