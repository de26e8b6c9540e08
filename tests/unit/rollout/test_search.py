"""Tree searches that run side by side."""

import os
import threading
import time

import pytest
from support import make_experiment, play

from mage_pipeline.envs.base import Uniform
from mage_pipeline.envs.adapters.openspiel import best_action
from mage_pipeline.errors import MageError
from mage_pipeline.rollout import players


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def episodes_against_mcts(groups=3, **env):
    best_action.cache_clear()
    experiment = make_experiment(
        env={"name": "connect_four", **env},
        population={"train": [{"name": "mcts_100"}], "heldout": []},
        rollout={"groups": groups},
    )
    return play(experiment, players.ScriptedPlayer(Uniform()))[0]


def before_each_search(monkeypatch, hook):
    """Returns the list of the searches that begin in a thread."""
    begun = []

    def search(each):
        begun.append(each)
        hook(begun.index(each))
        return best_action(each)

    monkeypatch.setattr(players, "best_action", search)
    return begun


@pytest.mark.parametrize("at_a_time", [5, players.SEARCHES_KEPT])
def test_they_give_the_moves_of_one_after_another_with_no_more_work(monkeypatch, at_a_time):
    monkeypatch.setattr(players, "SEARCHES_KEPT", at_a_time)
    together = episodes_against_mcts(), best_action.cache_info().misses
    monkeypatch.setattr(players, "_search_ahead", lambda *_: None)
    assert together == (episodes_against_mcts(), best_action.cache_info().misses)


def test_two_are_under_way_at_once_and_no_thread_is_left(monkeypatch):
    meeting, threads = threading.Barrier(2, timeout=30), set(threading.enumerate())
    begun = before_each_search(monkeypatch, lambda number: number < 2 and meeting.wait())
    episodes_against_mcts(groups=8)  # So that several open with a search of their own.
    assert not meeting.broken
    assert len(set(begun)) == best_action.cache_info().misses > 2
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("ThreadPoolExecutor")]


@pytest.mark.parametrize(
    ("fault", "shown"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: time.sleep(3), "within env.timeout")]
)
def test_one_that_fails_is_reported_as_its_trials_failure(monkeypatch, fault, shown):
    before_each_search(monkeypatch, lambda number: number == 0 and fault())
    with pytest.raises(MageError, match=f"(?s)1 of 12 trials failed, against mcts_100.*{shown}"):
        episodes_against_mcts(timeout=1, max_failure_rate=0)
