"""A cell of a matrix of variants and seeds, with the settings that make it fair to compare with the others."""

from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.config import Settings
from mage_pipeline.config.games import split_games
from mage_pipeline.config.params import read_params, with_overrides
from mage_pipeline.errors import InputError


class Cell(NamedTuple):
    train: Settings
    evaluate: Settings


def vary(params: Path, common: dict[str, Any], changes: dict[str, Any]) -> Cell:
    """The variant plays as many episodes in a group as the file does, and is evaluated on the file's trials.

    What the variant itself states comes first, and the recipe's defaults follow it.
    """
    base, own = read_params(params, common), read_params(params, common | changes)
    if "rollout.group_size" not in changes and own.rollout.group_size == base.rollout.group_size:
        size, spare = divmod(episodes := base.rollout.group_size * base.trial.episodes, own.trial.episodes)
        if spare or size < min(2, base.rollout.group_size):
            raise InputError(
                f"trials of {own.trial.episodes} cannot make up a group of {episodes} episodes. Set rollout.group_size."
            )
        own = own.changed(rollout={"group_size": size})
    if not own.train.horizon and "iterations" not in own.train.model_fields_set:
        own = own.changed(train={"iterations": base.train.iterations})
    judged: dict[str, Any] = {"evaluate.episodes": own.evaluate.episodes or base.evaluation_episodes}
    base_games = split_games(base)
    for label, game in split_games(own).items():
        if label not in base_games or (label and own.games[label].heldout):
            continue
        base_game = base_games[label]
        if game.env.name == base_game.env.name and game.population.train != base_game.population.train:
            key = f"games.{label}.population.train" if label else "population.train"
            judged[key] = base_game.population.model_dump()["train"]
    return Cell(own, with_overrides(own.model_dump(exclude_unset=True), judged))
