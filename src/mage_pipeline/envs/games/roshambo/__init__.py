"""Long matches of rock-paper-scissors. An episode has many throws, so the agent must read its opponent within it.

It trains against generated opponents, and the bots of the RoShamBo competitions are held out.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from random import Random
from typing import ClassVar, Literal

import pyspiel
from pydantic import Field, PositiveInt

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs.base import Environment, Informed, Move, Opponent, Uniform, verdict
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.repeated import RepeatedGame
from mage_pipeline.envs.games.roshambo import strategies
from mage_pipeline.envs.games.roshambo.strategies import EVEN, SURE, Odds, Strategy, best_reply, payoff
from mage_pipeline.envs.games.rps import THROWS
from mage_pipeline.envs.seeds import derive, is_for_evaluation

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
        return rng.choices(THROWS, self.odds(game, game.mover))[0]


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
        if game.is_behind(game.mover) or not isinstance(opponent, Strategist):
            return THROWS[best_reply(EVEN, rng)]
        return THROWS[best_reply(opponent.odds(game, 1 - game.mover), rng)]


_LETTERS = "RPS"
MET_BOTS: dict[Opponent, tuple[str, ...]] = {
    Uniform(): ("randbot",),
    Generated(family="habits"): ("rockbot", "rotatebot", "copybot"),
    Generated(family="predictors"): ("rockbot",),
}
"""The bots that each kind has been shown to play as, throw for throw."""


class Roshambo(RepeatedGame):
    class Options(Section):
        throws: int = Field(LONGEST, gt=0, le=LONGEST)
        """The length of a match."""
        training_throws: int | None = Field(None, gt=0, le=LONGEST)
        """The length of a match in training, if that differs."""
        recall: PositiveInt = 64
        """A player sees at least so many of the last throws, and fewer than twice as many."""

    forfeit_reward = -1.0
    title = "Rock, paper, scissors."
    rules = (
        "The game is a long match of rock-paper-scissors. Both players throw at once. Paper beats rock, scissors beat "
        "paper and rock beats scissors. A win scores 1, a draw 0 and a loss -1. The latest throws are listed, oldest "
        "first, each beside the one before it. RP>SR means that my rock met their paper, and then my scissors their "
        "rock. The word Behind means that I trail by 10 or more."
    )
    note_opener = "Note: they like to play"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        **{family: Generated(family=family) for family in FAMILIES},
        "best_response": BestResponse,
        **{name: Bot(name=name) for name in BOTS},
    }
    train_pool = (
        OpponentConfig(name="habits", weight=8),
        OpponentConfig(name="predictors", weight=8),
        OpponentConfig(name="ensembles", weight=4),
        OpponentConfig(name="random"),
    )
    validation_pool = tuple(OpponentConfig(name=name) for name in FAMILIES)
    heldout_pool = tuple(OpponentConfig(name=name) for name in BOTS)

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        return isinstance(other, Bot) and any(one == kind and other.name in MET_BOTS[kind] for kind in MET_BOTS)

    def reset(self, seed: int) -> None:
        throws, training_throws = self.options.throws, self.options.training_throws
        self.begin(throws if is_for_evaluation(seed) else training_throws or throws)
        self.seed, self.lead = seed, 0
        self.throws: tuple[list[int], list[int]] = [], []
        """Each seat's throws, without one that the other has yet to answer."""
        self.minds: dict[int, Mind] = {}
        self._words: tuple[list[str], list[str]] = [], []

    def observe(self, seat: int) -> str:
        # The window moves in blocks, so that most prompts only add to the one before.
        words, recall = self._words[seat], self.options.recall
        first = max(len(words) // recall - 1, 0) * recall
        throws = " ".join(["Throws", *words[first:]])
        return f"{throws} Behind" if self.is_behind(seat) else throws

    def legal_actions(self) -> Sequence[str]:
        return THROWS

    anchor = Environment.anchor

    def play_round(self, first: str, second: str) -> None:
        throws = THROWS.index(first), THROWS.index(second)
        self.lead += payoff(*throws)
        for seat, words in enumerate(self._words):
            self.throws[seat].append(throws[seat])
            # A small model learns what follows what much sooner if one word holds both.
            before = f"{words[-1][-2:]}>" if words else ""
            words.append(before + _LETTERS[throws[seat]] + _LETTERS[throws[1 - seat]])

    def score(self, seat: int) -> float:
        return self._lead(seat) / self.rounds

    def recap(self, seat: int) -> str:
        return f"My score was {self._lead(seat)} after {self.rounds} throws. {verdict(self._lead(seat))}"

    def fact(self, seat: int) -> str:
        return f"{THROWS[max(range(3), key=self.throws[1 - seat].count)]}."

    def is_behind(self, seat: int) -> bool:
        return self._lead(seat) <= -10

    def _lead(self, seat: int) -> int:
        return -self.lead if seat else self.lead
