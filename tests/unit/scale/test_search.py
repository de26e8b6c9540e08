"""Tree searches that run side by side."""

import os
import threading

import pytest
from support import make_setup, play

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.envs.adapters.openspiel import best_action
from mage_pipeline.envs.base import Uniform
from mage_pipeline.errors import MageError
from mage_pipeline.scale import search


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def episodes_against_mcts(groups=3, **env):
    best_action.cache_clear()
    setup = make_setup(
        env={"name": "connect_four", **env},
        population={"train": [{"name": "mcts_100"}], "heldout": []},
        rollout={"groups": groups},
    )
    return play(setup, ScriptedPlayer(Uniform())).episodes


def before_each_search(monkeypatch, hook):
    """Returns the list of the searches that begin in a thread."""
    begun = []

    def counted(position):
        begun.append(position)
        hook(begun.index(position))
        return best_action(position)

    monkeypatch.setattr(search, "best_action", counted)
    return begun


@pytest.mark.parametrize("at_a_time", [5, search.SEARCHES_KEPT])
def test_they_give_the_moves_of_one_after_another_with_no_more_work(monkeypatch, at_a_time):
    monkeypatch.setattr(search, "SEARCHES_KEPT", at_a_time)
    together = episodes_against_mcts(), best_action.cache_info().misses
    monkeypatch.setattr(search, "_search_ahead", lambda *_: None)
    assert together == (episodes_against_mcts(), best_action.cache_info().misses)


def test_two_are_under_way_at_once_and_no_thread_is_left(monkeypatch):
    meeting, threads = threading.Barrier(2, timeout=30), set(threading.enumerate())
    begun = before_each_search(monkeypatch, lambda number: number < 2 and meeting.wait())
    episodes_against_mcts(groups=8)  # So that several open with a search of their own.
    assert not meeting.broken
    assert len(set(begun)) == best_action.cache_info().misses > 2
    assert not [
        thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("ThreadPoolExecutor")
    ]


def test_one_that_raises_is_reported_as_its_trials_failure(monkeypatch):
    before_each_search(monkeypatch, lambda number: number == 0 and 1 / 0)
    with pytest.raises(MageError, match=r"(?s)1 of 12 trials failed, against mcts_100.*ZeroDivisionError"):
        episodes_against_mcts(max_failure_rate=0)


def test_one_that_hangs_is_reported_as_its_trials_failure(monkeypatch):
    noticed = threading.Event()
    monkeypatch.setattr("mage_pipeline.envs.guard.warn", lambda _: noticed.set())
    before_each_search(monkeypatch, lambda number: number == 0 and noticed.wait(30))
    with pytest.raises(MageError, match=r"(?s)1 of 12 trials failed, against mcts_100.*within env\.timeout"):
        episodes_against_mcts(timeout=0.3, max_failure_rate=0)
