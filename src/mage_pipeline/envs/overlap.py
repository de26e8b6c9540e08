"""Whether training against one opponent means meeting another, however the two are spelled."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from mage_pipeline.config.sections import ChatConfig, OpponentConfig
from mage_pipeline.envs.base import MixedOpponent, Opponent
from mage_pipeline.envs.composite import Drawn, Switching
from mage_pipeline.envs.game import Game

AnyOpponent = Opponent | ChatConfig
_MOST_ENDINGS = 100


class Overlap:
    def __init__(self, game: Game, episodes: int) -> None:
        """`episodes` is the length of a held-out trial."""
        self._game, self._episodes, self._rules = game, episodes, game.environment(game.options)
        self._habits: dict[int, tuple[MixedOpponent, Any]] = {}

    def twins(self, heldout: Iterable[OpponentConfig], met: Sequence[tuple[str, AnyOpponent]]) -> dict[str, str]:
        """The held-out opponents that overlap any of those `met`, each with the name of the first that it does."""
        twins = {}
        for entry in heldout:
            if twin := next((name for name, other in met if self.meets(other, self._game.opponents[entry.name])), None):
                twins[entry.name] = twin
        return twins

    def meets(self, trained: AnyOpponent, heldout: AnyOpponent) -> bool:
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

    def _same(self, one: AnyOpponent, other: AnyOpponent) -> bool:
        if isinstance(one, ChatConfig) or isinstance(other, ChatConfig):
            return one.model_dump(exclude=ChatConfig.limits) == other.model_dump(exclude=ChatConfig.limits)
        if type(one) is type(other) and one.overlaps(other):
            return True
        if self._rules.plays_alike(one, other) or self._rules.plays_alike(other, one):
            return True
        if isinstance(one, MixedOpponent) and isinstance(other, MixedOpponent):
            return (habit := self._habit(one)) is not None and habit == self._habit(other)
        return False

    def _habit(self, opponent: MixedOpponent) -> Any:
        """How likely the opponent makes each ending, after any last episode. None if those cannot be listed."""
        if id(opponent) not in self._habits:
            try:
                habit = self._list_chances(opponent)
            except Exception:  # As when it cannot play one of the seats.
                habit = None
            self._habits[id(opponent)] = opponent, habit  # Kept alive, so that no other gets its id.
        return self._habits[id(opponent)][1]

    def _list_chances(self, opponent: MixedOpponent) -> Any:
        """Odds in a seat that it never takes, or in a position that it never reaches, tell it from no other."""
        endings, seats = self._game.endings, self._game.seats
        if self._rules.seats == 1 or not 0 < len(endings) <= _MOST_ENDINGS:
            return None
        pasts = [(), *(ending.moves for ending in endings if opponent.remembers)]
        chances = [
            [round(ending.likelihood(opponent, seat, past), 9) for ending in endings for seat in seats]
            for past in pasts
        ]
        return chances[0] if chances.count(chances[0]) == len(chances) else chances


def _members(player: AnyOpponent, near: AnyOpponent) -> Sequence[AnyOpponent]:
    return list(player.members_near(near.model_dump(mode="json"))) if isinstance(player, Drawn) else [player]
