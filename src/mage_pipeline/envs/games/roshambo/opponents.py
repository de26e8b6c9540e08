"""Generated opponents, the competitions' bots, and a teacher that knows the odds of both."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from random import Random
from typing import TYPE_CHECKING, Literal

import pyspiel

from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.roshambo import strategies
from mage_pipeline.envs.games.roshambo.strategies import EVEN, SURE, Odds, Strategy, best_reply
from mage_pipeline.envs.games.rps import THROWS
from mage_pipeline.envs.seeds import derive

if TYPE_CHECKING:
    from mage_pipeline.envs.games.roshambo.game import Roshambo

BOTS: Sequence[str] = pyspiel.roshambo_bot_names()
LONGEST: int = pyspiel.ROSHAMBO_NUM_THROWS
"""The bots always expect a match of this length. Told of a shorter one, some crash the process."""
FAMILIES: dict[str, Callable[[Random, list[int], list[int]], Strategy]] = {
    "habits": strategies.habit,
    "predictors": strategies.predictor,
    "ensembles": strategies.ensemble,
    "large_ensembles": partial(strategies.ensemble, size=24),
    "regressions": strategies.regression,
}
FamilyName = Literal["habits", "predictors", "ensembles", "large_ensembles", "regressions"]


class Strategist(Opponent):
    """An opponent that follows a whole match. It keeps no state itself, so the game holds its `Mind`."""

    @abstractmethod
    def start(self, game: "Roshambo", seat: int, own: list[int], other: list[int]) -> Strategy: ...

    def odds(self, game: "Roshambo", seat: int) -> Odds:
        if seat not in game.minds:
            game.minds[seat] = Mind(self, game, seat)
        return game.minds[seat].follow(game.throws[seat], game.throws[1 - seat])

    def act(self, game: "Roshambo", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        return rng.choices(THROWS, self.odds(game, game.seat))[0]


class Mind:
    """A strategy in play. It is shown each throw once, however often it is asked for its odds."""

    def __init__(self, player: Strategist, game: "Roshambo", seat: int) -> None:
        self._own, self._other = list[int](), list[int]()
        self._strategy = player.start(game, seat, self._own, self._other)
        self._odds = next(self._strategy)

    def follow(self, own: list[int], other: list[int]) -> Odds:
        for throw in range(len(self._own), len(own)):
            self._own.append(own[throw])
            self._other.append(other[throw])
            self._odds = next(self._strategy)
        return self._odds


class Generated(Composite):
    """A new member of the family for each trial."""

    family: FamilyName

    def pick(self, seed: int, episode: int) -> Opponent:
        return _member(self.family, seed)


class Member(Strategist):
    family: FamilyName
    seed: int

    def start(self, game: "Roshambo", seat: int, own: list[int], other: list[int]) -> Strategy:
        return FAMILIES[self.family](Random(derive(self.seed, self.family)), own, other)


@lru_cache(maxsize=4096)
def _member(family: FamilyName, seed: int) -> Member:
    return Member(family=family, seed=seed)


class Bot(Strategist):
    name: Literal[*BOTS]  # type: ignore[valid-type]

    def start(self, game: "Roshambo", seat: int, own: list[int], other: list[int]) -> Strategy:
        rules = pyspiel.load_game(f"repeated_game(stage_game=matrix_rps(),num_repetitions={LONGEST})")
        state, rng = rules.new_initial_state(), Random(derive(game.seed, seat))
        # All bots share C's generator. Seeding it before each call keeps a match apart from those played beside it.
        seed_c = ctypes.CDLL(None).srandom
        seed_c(rng.getrandbits(31))
        bot = pyspiel.make_roshambo_bot(0, self.name, LONGEST)
        while True:
            seed_c(rng.getrandbits(31))
            yield SURE[bot.step(state)]
            state.apply_actions([own[-1], other[-1]])


class BestResponse(Informed):
    """The best reply to the opponent's true odds for this throw. It does not look further ahead.

    Once it is far behind, it throws at random, which no opponent can exploit.
    """

    def answer(self, game: "Roshambo", opponent: Opponent, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        if game.is_behind(game.seat) or not isinstance(opponent, Strategist):
            return THROWS[best_reply(EVEN, rng)]
        return THROWS[best_reply(opponent.odds(game, 1 - game.seat), rng)]
