"""Whether training against one opponent means meeting another, however the two are spelled."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.envs.base import MixedOpponent, Opponent
from mage_pipeline.envs.composite import Drawn, Switching
from mage_pipeline.envs.endings import Ending

Player = Opponent | ChatConfig
_MOST_ENDINGS = 100


class Likeness:
    def __init__(self, endings: Callable[[], Sequence[Ending]], episodes: int) -> None:
        """`episodes` is the length of a held-out trial."""
        self._endings, self._episodes = endings, episodes
        self._habits: dict[int, tuple[MixedOpponent, Any]] = {}

    def meets(self, trained: Player, heldout: Player) -> bool:
        if isinstance(heldout, Switching):
            first, *later = heldout.parts(self._episodes)
            if all(self._same(first, part) for part in later):
                return self.meets(trained, first)
            # A switch that was never met is new, even between strategies that were.
            return isinstance(trained, Switching) and all(
                map(self.meets, trained.parts(trained.after + 1), (first, *later))
            )
        if isinstance(trained, Switching):
            return any(self.meets(part, heldout) for part in trained.parts(trained.after + 1))
        return any(self._same(*pair) for pair in product(_members(trained, heldout), _members(heldout, trained)))

    def _same(self, one: Player, other: Player) -> bool:
        if isinstance(one, ChatConfig) or isinstance(other, ChatConfig):
            return one.model_dump(exclude=ChatConfig.limits) == other.model_dump(exclude=ChatConfig.limits)
        if type(one) is type(other) and one.overlaps(other):
            return True
        if isinstance(one, MixedOpponent) and isinstance(other, MixedOpponent):
            return (habit := self._habit(one)) is not None and habit == self._habit(other)
        return False

    def _habit(self, opponent: MixedOpponent) -> Any:
        """The opponent's odds wherever it may move, after any last episode. None if they cannot be listed."""
        if id(opponent) not in self._habits:
            try:
                habit = self._list_odds(opponent)
            except Exception:  # As when it can play only one of the seats.
                habit = None
            self._habits[id(opponent)] = opponent, habit  # Kept alive, so that no other gets its id.
        return self._habits[id(opponent)][1]

    def _list_odds(self, opponent: MixedOpponent) -> Any:
        if not 0 < len(endings := self._endings()) <= _MOST_ENDINGS:
            return None
        pasts = [(), *(ending.moves for ending in endings if opponent.remembers)]
        odds = [
            [_rounded(opponent.odds(game, past)) for ending in endings for game, _ in ending.turns] for past in pasts
        ]
        return odds[0] if odds.count(odds[0]) == len(odds) else odds


def _members(player: Player, near: Player) -> Sequence[Player]:
    return list(player.members_near(near.model_dump(mode="json"))) if isinstance(player, Drawn) else [player]


def _rounded(odds: Any) -> dict[str, float]:
    return {action: round(chance, 9) for action, chance in odds.items() if chance > 1e-9}
