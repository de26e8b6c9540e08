"""The share of a rollout's time that goes to the game and its scripted players, including making new levels."""

from collections.abc import Mapping
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

from benchmarks.timing import fresh_policy, sample, seconds
from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.envs.guard import Guard
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.log import say

_GROUPS = {
    # Small games play a whole iteration: the model's work is then shared most, so the game's weighs most.
    **dict.fromkeys(("rps", "kuhn_poker", "leduc_poker", "liars_dice"), 16),
    **dict.fromkeys(("tic_tac_toe", "connect_four", "sokoban", "minesweeper", "alfworld", "webshop"), 2),
}
"""How many groups of trials each game plays."""
_AGAINST_MCTS = ("tic_tac_toe", "connect_four")


def measure(model: ModelConfig, groups: Mapping[str, int] = _GROUPS) -> dict[str, Any]:
    detail = {}
    for name, count in groups.items():
        pool = {"train": [{"name": "mcts_1000"}]} if name in _AGAINST_MCTS else {}
        settings = Settings(model=model).changed(
            env={"name": name}, rollout={"groups": count, "group_size": 8}, population=pool
        )
        try:
            detail[name] = _time_rollout(settings)
        except InputError as error:  # An extra is missing.
            detail[name] = {"skipped": str(error)}
        say(f"{name}: {detail[name]}")
    return {
        "environment_share": max(game.get("share", 0) for game in detail.values()),
        "environment_share_detail": detail,
    }


def _time_rollout(settings: Settings) -> dict[str, Any]:
    """Time one batch of trials, and within it `Guard.call`, through which all games and scripted players run."""
    spent, call = [], Guard.call

    def timed(guard: Guard, *arguments: Any, **options: Any) -> Any:
        started = perf_counter()
        result = call(guard, *arguments, **options)
        spent.append(perf_counter() - started)
        return result

    with TemporaryDirectory() as out:
        experiment = resolve(settings, out)
        experiment.setup().game.start(seed=1)  # A run pays for imports and prepared data only once.
        policy = fresh_policy(settings)
        with patch.object(Guard, "call", timed):
            total = seconds(partial(sample, experiment, policy))
    return {"share": sum(spent) / total, "seconds": total}
