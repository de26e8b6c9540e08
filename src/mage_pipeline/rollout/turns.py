"""Who moves when. A match goes on as soon as its own reply is there, and the others do not wait for it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from mage_pipeline.engines.futures import Later
from mage_pipeline.log import show_progress
from mage_pipeline.rollout.match import Match
from mage_pipeline.rollout.players import Decision, Player

_ARRIVALS_AT_ONCE = os.cpu_count() or 1
"""Enough for scripted players to search on every core, and so few that their next turns are soon on their way."""


class Turns:
    """The turns of one episode's matches. `check` sees a match after each of its moves."""

    def __init__(self, matches: Sequence[Match], agent: Player, check: Callable[[Match], object]) -> None:
        self._matches, self._agent, self._check = matches, agent, check
        self._waiting: dict[Player, list[Match]] = defaultdict(list)
        self._arrived: SimpleQueue[tuple[Match, Later[Decision]]] = SimpleQueue()
        self._awaited = self._moves = self._finished = 0
        for match in matches:
            self._queue(match)

    def play_out(self) -> None:
        while self._finished < len(self._matches):
            # Opponents go first, so that the agent's turns in both seats make one batch.
            opponents = [player for player in self._waiting if player is not self._agent]
            if not sum(map(self._offer, opponents)) and not self._offer(self._agent):
                self._receive()
            work = f"Episode {self._matches[0].number + 1}, after {self._moves:,} moves. Games over"
            show_progress(work, self._finished, len(self._matches))

    def _offer(self, player: Player) -> int:
        """Give the player as many of its turns as it takes now, and return that number."""
        waiting = sorted(self._waiting.pop(player, ()), key=lambda match: match.matchup.trial)
        due = waiting[: player.due(len(waiting), more_to_come=self._awaited > 0)]
        if len(due) < len(waiting):
            self._waiting[player] = waiting[len(due) :]
        for match, decision in zip(due, player.act([match.turn for match in due]) if due else (), strict=True):
            if isinstance(decision, Later):
                self._await(match, decision)
            else:
                self._apply(match, decision)
        return len(due)

    def _await(self, match: Match, decision: Later[Decision]) -> None:
        self._awaited += 1
        decision.arrival.add_done_callback(lambda _: self._arrived.put((match, decision)))

    def _receive(self) -> None:
        for _ in range(min(self._arrived.qsize(), _ARRIVALS_AT_ONCE) or 1):
            match, decision = self._arrived.get()
            self._awaited -= 1
            self._apply(match, decision.result())

    def _apply(self, match: Match, decision: Decision) -> None:
        match.apply(decision)
        self._moves += 1
        self._check(match)
        self._queue(match)

    def _queue(self, match: Match) -> None:
        if mover := match.mover:
            self._waiting[mover].append(match)
        else:
            self._finished += 1
