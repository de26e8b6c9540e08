"""The share of a rollout that goes to the game and its scripted players, with making new rooms and houses."""

from collections.abc import Callable, Mapping
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

from benchmarks.timing import fresh_policy, sample, seconds
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.config import Settings
from mage_pipeline.errors import InputError
from mage_pipeline.rollout.experiment import resolve
from mage_pipeline.log import say
from mage_pipeline.envs.guard import Guard

_GROUPS = {
    # A whole iteration, where the model's work is shared most and the game's therefore weighs most.
    **dict.fromkeys(("rps", "kuhn_poker", "leduc_poker", "liars_dice"), 16),
    **dict.fromkeys(("tic_tac_toe", "connect_four", "sokoban", "minesweeper", "alfworld", "webshop"), 2),
}
_SEARCHERS = ("tic_tac_toe", "connect_four")


def measure(model: ModelConfig, groups: Mapping[str, int] = _GROUPS) -> dict[str, Any]:
    detail = {}
    for name, count in groups.items():
        pool = {"train": [{"name": "mcts_1000"}]} if name in _SEARCHERS else {}
        settings = Settings(model=model).changed(env={"name": name}, rollout={"groups": count}, population=pool)
        try:
            detail[name] = _time_rollout(settings)
        except InputError as error:  # An extra is missing.
            detail[name] = {"skipped": str(error)}
        say(f"{name}: {detail[name]}")
    return {
        "environment_share": max(each.get("share", 0) for each in detail.values()),
        "environment_share_detail": detail,
    }


def _time_rollout(settings: Settings) -> dict[str, Any]:
    """All of a game's code runs inside a guard."""
    spent, call = [], Guard.call

    def timed(guard: Guard, work: Callable[[], Any], by_player: bool = False) -> Any:
        started = perf_counter()
        result = call(guard, work, by_player)
        spent.append(perf_counter() - started)
        return result

    with TemporaryDirectory() as out:
        experiment = resolve(settings, out)
        experiment.new_game(1)  # Imports and the index are paid once in a run.
        policy = fresh_policy(settings)
        with patch.object(Guard, "call", timed):
            total = seconds(partial(sample, experiment, policy))
    return {"share": sum(spent) / total, "seconds": total}
