"""Many matches at once, so that each player answers its turns in batches."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from queue import SimpleQueue

from mage_pipeline.core.match import Match
from mage_pipeline.core.types import Decision, Player
from mage_pipeline.engines.futures import Future
from mage_pipeline.log import show_progress

_ARRIVALS_AT_ONCE = os.cpu_count() or 1
"""Enough for scripted players to search on every core, and so few that their next turns are soon on their way."""


class Scheduler:
    """A player may answer later, as a server does. A match goes on as soon as its own answer is there."""

    def __init__(self, on_end: Callable[[Match], object]) -> None:
        self._on_end, self._agents = on_end, set[Player]()
        self._waiting: dict[Player, list[Match]] = defaultdict(list)
        self._arrived: SimpleQueue[tuple[Match, Future[Decision]]] = SimpleQueue()
        self._added = self._awaited = self._ended = self._moves = 0

    def add(self, match: Match) -> None:
        self._added += 1
        self._agents.add(match.trial.agent.player)
        self._queue(match)

    def play_out(self, title: str) -> None:
        while self._ended < self._added:
            # Opponents go first, so that the agent's turns in both seats make one batch.
            if not any(map(self._offer, sorted(self._waiting, key=self._agents.__contains__))):
                self._receive()
            show_progress(f"{title}, after {self._moves:,} moves. Games over", self._ended, self._added)

    def _offer(self, player: Player) -> bool:
        """Give the player as many of its turns as it takes now, and say whether it took any."""
        if not (size := player.batch_size(len(self._waiting[player]), more_to_come=self._awaited > 0)):
            return False
        waiting = sorted(self._waiting.pop(player), key=attrgetter("trial.matchup.trial"))
        if size < len(waiting):
            self._waiting[player] = waiting[size:]
        turns = [match.turn for match in waiting[:size] if match.turn]
        for match, decision in zip(waiting[:size], player.act(turns), strict=True):
            if isinstance(decision, Future):
                self._awaited += 1
                decision.when_done(partial(self._arrived.put, (match, decision)))
            else:
                self._apply(match, decision)
        return True

    def _receive(self) -> None:
        for _ in range(min(self._arrived.qsize(), _ARRIVALS_AT_ONCE) or 1):
            match, decision = self._arrived.get()
            self._awaited -= 1
            self._apply(match, decision.result())

    def _apply(self, match: Match, decision: Decision) -> None:
        match.apply(decision)
        self._moves += 1
        self._queue(match)

    def _queue(self, match: Match) -> None:
        if match.turn:
            self._waiting[match.mover.seat.player].append(match)
        else:
            self._ended += 1
            self._on_end(match)
