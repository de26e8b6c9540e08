"""Whoever sits in a seat answers a batch of turns. Here are the interface, and players that follow a script."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from random import Random
from typing import NamedTuple, cast

from mage_pipeline.engines.futures import Later
from mage_pipeline.envs import Environment, Move, Opponent
from mage_pipeline.envs.adapters.openspiel import SEARCHES_KEPT, Mcts, SpielEnvironment, best_action
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.guard import Guard
from mage_pipeline.envs.tools import Call
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.storage.tables import Reply


@dataclass
class Turn:
    game: Environment
    situation: Situation
    earlier: Sequence[Sequence[Move]]
    """The moves of the trial's earlier episodes, for scripted players."""
    seed: int
    guard: Guard = field(default_factory=Guard)
    trial_seed: int = 0
    last: Reply | None = None
    """The seat's reply in its turn before, within this episode."""

    def read_action(self, text: str) -> str | None:
        return self.guard.call(lambda: self.game.read_action(text))


class Decision(NamedTuple):
    action: str | None
    """None spends the turn and leaves the game as it was."""
    reply: Reply | None = None
    call: Call | None = None
    """A tool to call in place of an action. That spends no turn."""


class Player(ABC):
    spec: AgentSpec | None = None
    """A player with a spec is given a `Memory` in each trial."""
    observes = True
    """Whether it reads the observations of its turns."""

    @abstractmethod
    def act(self, turns: Sequence[Turn]) -> Iterable[Decision | Later[Decision]]: ...

    def due(self, waiting: int, more_to_come: bool) -> int:
        """How many of the turns that wait for it to take now."""
        return waiting

    def rest(self) -> None:  # noqa: B027
        """Drop unanswered turns, and caches."""

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
        """For each situation, the replies that make up a note on it."""
        return [[] for _ in situations]


@contextmanager
def rested(players: Iterable[Player]) -> Iterator[None]:
    """Within the block, nothing depends on what the players did before it. So it plays the same after a resume."""
    with ExitStack() as stack:
        for player in players:
            player.rest()
            stack.callback(player.rest)
        yield


class ScriptedPlayer(Player):
    observes = False

    def __init__(self, script: Opponent) -> None:
        self.script = script

    def act(self, turns: Sequence[Turn]) -> Iterable[Decision]:
        """Yields the decisions one by one, so that the caller can stop at a run of failures."""
        for first in range(0, len(turns), SEARCHES_KEPT):
            batch = turns[first : first + SEARCHES_KEPT]
            if isinstance(self.script, Mcts):
                _search_ahead(self.script, batch)
            yield from (Decision(turn.guard.call(partial(self._choose, turn), by_player=True)) for turn in batch)

    def _choose(self, turn: Turn) -> str:
        script = playing(self.script, turn.trial_seed, turn.situation.episode)
        action = script.act(turn.game, Random(turn.seed), turn.earlier)
        if not isinstance(action, str) or (
            action not in turn.situation.actions and turn.game.read_action(action) != action
        ):
            raise ValueError(f"the opponent {type(script).__name__} chose {action!r}, which is not legal.")
        return action


def _search_ahead(script: Mcts, turns: Sequence[Turn]) -> None:
    """Fill the cache of searches on every core, up to the first failure. OpenSpiel lets go of the GIL meanwhile."""
    pool = ThreadPoolExecutor(os.cpu_count())
    submit_once = cache(partial(pool.submit, best_action))

    def start(turn: Turn) -> Future[int]:
        return submit_once(script.search(cast(SpielEnvironment, turn.game), Random(turn.seed)))

    try:
        started = [turn.guard.call(partial(start, turn), by_player=True) for turn in turns]
        for turn, search in zip(turns, started, strict=True):
            if search is None or turn.guard.call(search.result, by_player=True) is None:
                break
    finally:
        pool.shutdown(cancel_futures=True)
