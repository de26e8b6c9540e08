"""What a game and a scripted opponent must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from random import Random
from typing import Any, ClassVar, NamedTuple, Self, SupportsFloat

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs.reading import read_choice
from mage_pipeline.errors import InputError

ENDLESS = 2000
"""A game with no limit is taken never to end once a seat has had so many turns."""
MOST_METRICS = 12
"""So many metrics of a game are shown and logged."""


class Move(NamedTuple):
    seat: int
    action: str


class Opponent(Section):
    """A scripted player. Its fields are its `options` in params.yaml, and it keeps no state."""

    @abstractmethod
    def act(self, game: Any, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        """The action for the seat to move. `earlier` holds the moves of the trial's earlier episodes."""

    def overlaps(self, other: Self) -> bool:
        """Whether training against one of the two means meeting the other, so that it cannot be held out."""
        return self == other


class Searching(Opponent):
    """OpenSpiel's search, which is slow. It is named here so that other games need not import that library."""


class MixedOpponent(Opponent):
    """An opponent that can state its odds, so that the best play against it can be computed."""

    remembers: ClassVar[bool] = False
    """Whether the odds depend on the last episode."""

    @abstractmethod
    def odds(self, game: Any, last: Sequence[Move]) -> Mapping[str, float]:
        """The probability of each action that it may take. `last` holds the moves of the episode before, if any."""

    def act(self, game: Any, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        odds = self.odds(game, earlier[-1] if earlier and self.remembers else ())
        return rng.choices(list(odds), list(odds.values()))[0]


class Uniform(MixedOpponent):
    def odds(self, game: "Environment", last: Sequence[Move]) -> Mapping[str, float]:
        if not (actions := game.legal_actions()):
            raise InputError(f"random play needs a list of actions, and {type(game).__name__} gives none.")
        return dict.fromkeys(actions, 1 / len(actions))


class Informed(Opponent):
    """A teacher that is told whom it plays. The student's prompts show nothing of that."""

    @abstractmethod
    def answer(self, game: Any, opponent: Opponent, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        """As `act`, against that scripted opponent. Of a family, it is the member that plays this episode."""

    def act(self, game: Any, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        raise InputError(f"{type(self).__name__} must know its opponent, so it can only be warmup.teacher.")


class Family(Opponent):
    """In a game for one, a kind of task stands where an opponent would. The game reads it as `self.family`."""

    def act(self, game: Any, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        raise InputError("a family of tasks cannot play.")


class Environment(ABC):
    """One episode of a game. It does not know who sits in its seats, and its text speaks as the player: "I won."."""

    class Options(Section):
        """The game's `env.options` in params.yaml."""

    seats: ClassVar[int] = 2
    agent_seats: ClassVar[Sequence[int] | None] = None
    """The default of `trial.seats`, where the roles differ."""
    redeal: ClassVar[bool] = True
    """The default of `trial.redeal`."""
    max_turns: int | None = None
    """Replies that a seat may give in an episode, invalid ones included. With None, the game is played to its end.

    A limit that follows the options is set in `__init__`.
    """
    can_run_out: ClassVar[bool] = False
    """Whether the limit is a part of the task, so that legal play may run out of turns too."""
    truncates: ClassVar[bool] = False
    """Whether legal play that reaches the limit ends the episode as it stands, with no forfeit."""
    forfeit_reward: ClassVar[float] = 0.0
    """The reward for running out of turns. Without a cost, stalling would be a way out of a lost game."""
    reward_scale: ClassVar[float] = 1.0
    """The default of `env.reward_scale`. The default recipe learns alike at any scale."""
    reward_range: ClassVar[tuple[float, float] | None] = None
    """An episode's usual worst and best reward. Intervals allow for both, even where one is too rare to be seen."""

    has_success = True
    """False where the game has scores alone. No share of successes is then reported."""

    max_tool_calls: ClassVar[int] = 4
    """How often a player may call the game's tools before each action."""
    tool_timeout: ClassVar[float] = 5
    """The seconds that one call may take."""

    rules: ClassVar[str]
    """The whole rules, which open a `reasoning` prompt."""
    title: ClassVar[str]
    """The one line that opens a `direct` prompt."""
    lists_actions: ClassVar[bool] = True
    """Whether a `reasoning` prompt lists the legal actions. If not, the rules or the observation must explain them."""
    action_opener: ClassVar[str] = "I play"
    note_opener: ClassVar[str] = "Next time I should"
    note_fields: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Where notes are forms, the game's own labels, each with its choices or with none for a free sentence."""

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {}
    """The kinds of opponent. Each is a class, or an instance whose options are defaults. `random` is always there."""
    train_pool: ClassVar[Sequence[OpponentConfig]] = (OpponentConfig(name="random"),)
    validation_pool: ClassVar[Sequence[OpponentConfig]] = ()
    heldout_pool: ClassVar[Sequence[OpponentConfig]] = ()

    family: Any = None
    """The trial's `Family` of tasks, if it has one. It is set before `reset`."""
    data: Path
    """The folder that `prepare` has filled. It is set before `reset`."""

    def __init__(self, options: Any = None) -> None:
        self.options: Any = self.Options() if options is None else options

    def variant_name(self) -> str:
        """A name for options that make it another game, in which the same opponent is new and a league is its own."""
        return ""

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        """Whether meeting one means meeting the other, whatever their classes. It is asked both ways round."""
        return False

    def digest_data(self) -> str | None:
        """For a game with data to `prepare`: a text that changes when the data does. It raises if that is missing."""
        return None

    def prepare(self, folder: Path) -> None:  # noqa: B027
        """Fill the folder with what episodes need, such as an index. This runs once for each digest."""

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start an episode. The same seed gives the same start."""

    def every_start(self) -> Sequence[Self]:
        """All starts, each equally likely. A small game with no later chance lists them to get exact yardsticks."""
        return ()

    @abstractmethod
    def to_move(self) -> int | None:
        """The seat whose turn it is, or None once the episode is over."""

    @abstractmethod
    def observe(self, seat: int) -> str:
        """All that the seat knows of this episode."""

    def anchor(self, seat: int) -> str:
        """Steps with equal anchors count as taken in the same state when credit is assigned."""
        return self.observe(seat)

    def legal_actions(self) -> Sequence[str]:
        """The actions of the seat to move, or none where they cannot be listed."""
        return ()

    def read_action(self, text: str) -> str | None:
        """The action that a model's text names, or None. It need not be a listed one, if `step` takes it."""
        if not (actions := self.legal_actions()):
            return text.strip() or None
        return read_choice(text, actions)

    @abstractmethod
    def step(self, action: str) -> None:
        """Play a legal action for the seat to move."""

    @abstractmethod
    def score(self, seat: int) -> float:
        """The sum of the seat's rewards so far."""

    def succeeded(self, seat: int) -> bool | None:
        """Whether the seat won: by default with a higher score than the other's, or if alone, a score above 0."""
        return self.score(seat) > (self.score(1 - seat) if self.seats == 2 else 0)

    def metrics(self, seat: int) -> Mapping[str, float]:
        """The game's own figures for the seat in the finished episode, such as how often it cooperated."""
        return {}

    @abstractmethod
    def recap(self, seat: int) -> str:
        """What the seat saw of the finished episode, and how it ended."""

    def recap_unfinished(self, seat: int) -> str:
        """The recap when the seat to move has run out of turns."""
        return f"{self.observe(seat)} {'I' if self.to_move() == seat else 'They'} ran out of turns.".strip()

    def fact(self, seat: int) -> str:
        """A true ending for `note_opener`, from what the seat saw of the finished episode. The warm-up teaches it."""
        return ""


class Puzzle(Environment):
    """A game for one, whose trial tries the same task again. Its `recap` and `fact` also serve when turns run out."""

    seats = 1
    redeal = False
    note_opener = "Note:"

    def recap_unfinished(self, seat: int) -> str:
        return f"{self.recap(seat)} I ran out of turns."


def read_metrics(game: Environment, seat: int) -> dict[str, float]:
    metrics = game.metrics(seat)
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and name and isinstance(value, SupportsFloat) and isfinite(value)
        for name, value in metrics.items()
    ):
        raise ValueError(f"metrics() gave {metrics!r:.200}, and must map names to finite numbers.")
    return {name: float(value) for name, value in metrics.items()}


def verdict(lead: float) -> str:
    """The result in words, for a game in which one player's gain is the other's loss."""
    return "I won." if lead > 0 else "I lost." if lead < 0 else "We drew."
