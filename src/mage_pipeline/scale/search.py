"""Tree search on every core."""

import os
from collections.abc import Iterator, Sequence
from concurrent import futures
from functools import cache, partial
from random import Random
from typing import cast

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.core.types import Decision, Turn
from mage_pipeline.envs.adapters.openspiel import SEARCHES_KEPT, Mcts, SpielEnvironment, best_action


class SearchPlayer(ScriptedPlayer):
    script: Mcts

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        for first in range(0, len(turns), SEARCHES_KEPT):
            _search_ahead(self.script, batch := turns[first : first + SEARCHES_KEPT])
            yield from super().act(batch)


def _search_ahead(script: Mcts, turns: Sequence[Turn]) -> None:
    """Fill the cache of searches on every core, up to the first failure. OpenSpiel lets go of the GIL meanwhile."""
    pool = futures.ThreadPoolExecutor(os.cpu_count())
    submit_once = cache(partial(pool.submit, best_action))

    def start(turn: Turn) -> futures.Future[int]:
        return submit_once(script.search(cast(SpielEnvironment, turn.game), Random(turn.seed)))

    try:
        started = [turn.guard.call(start, turn, by_player=True) for turn in turns]
        for turn, search in zip(turns, started, strict=True):
            if search is None or turn.guard.call(search.result, by_player=True) is None:
                break
    finally:
        pool.shutdown(cancel_futures=True)
