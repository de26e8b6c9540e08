"""Generated opponents for the dilemma, and whether they play as a strategy of the library does.

Each family draws a new finite-state machine for each trial. A strategy is known by all that it does: its move after
each history, with the histories in the order of `library.place`.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from itertools import product
from random import Random
from typing import TypeVar

from pydantic import Field

from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.dilemma.library import ROUNDS, read_table
from mage_pipeline.envs.games.dilemma.rules import Machine
from mage_pipeline.envs.seeds import derive

Moves = str
"""A letter for each history. A shorter game's letters are the start of a longer one's."""
COMMON = """
AdaptiveTitForTat Alternator AntiTitForTat Appeaser BackStabber Bully Cooperator CyclerDC Defector EasyGo
FirstBySteinAndRapoport FoolMeOnce ForgetfulGrudger GeneralSoftGrudger GoByMajority GrudgerAlternator HardGoByMajority
HardTitForTat OnceBitten OppositeGrudger SlowTitForTwoTats2 SolutionB1 SpitefulTitForTat SuspiciousTitForTat Thumper
TitFor2Tats TwoTitsForTat WinShiftLoseStay Winner12 Winner21
"""
"""The library's strategies that turn up among the draws 0 to 2,999 of each family in the game's own pools."""


def of_machine(states: Sequence[tuple[str, int, int]], rounds: int) -> Moves:
    reached = [0]
    for history in range(2 ** (rounds - 1) - 1):
        reached += states[reached[history]][1:]
    return "".join([states[state][0] for state in reached])


@lru_cache(maxsize=1024)
def of_strategy(name: str, rounds: int) -> frozenset[Moves]:
    """What the library's strategy does with each tabulated seed. It is empty if the table lacks the strategy."""
    rows = (row[: 2**rounds - 1].tolist() for row in read_table().get(name, ()))
    return frozenset("".join(["CD"[defects] for defects in row]) for row in rows)


@cache
def rare_strategies() -> set[Moves]:
    """What the library's other strategies do, as far as a machine could do the same."""
    tabulated = {moves for name in read_table() if len(own := of_strategy(name, ROUNDS)) == 1 for moves in own}
    return tabulated.difference(*(of_strategy(name, ROUNDS) for name in COMMON.split()))


def branches(moves: Moves) -> tuple[Moves, Moves]:
    """How it goes on if the other player first cooperates, and if it first defects."""
    widths = [2**done for done in range(len(moves).bit_length() - 1)]
    return (
        "".join(moves[2 * width - 1 : 3 * width - 1] for width in widths),
        "".join(moves[3 * width - 1 : 4 * width - 1] for width in widths),
    )


@lru_cache(maxsize=4096)
def fewest_states(moves: Moves) -> int:
    """No smaller machine makes these moves, since histories after which they differ need states of their own."""
    futures, fewest = [int(move == "D") for move in moves], 0
    while futures:
        fewest, numbers = max(fewest, len({*futures})), dict[tuple[str, int, int], int]()
        # Each pass looks one round further ahead.
        ahead = zip(moves, futures[1::2], futures[2::2], strict=False)
        futures = [numbers.setdefault(future, len(numbers)) for future in ahead]
    return fewest


_State = TypeVar("_State", bound=Hashable)
_States = list[tuple[str, int, int]]
_TALLY_SETTINGS = range(1, 5), range(3), range(1, 5), (0, 4, 12), (0, 4, 12)
_PUNISHER_SETTINGS = (0, 0, 1, 2), range(1, 6), range(3)


class Generated(Composite):
    noise: Probability = 0.0
    spare_library: bool = False
    """Draw again where a machine plays as one of the Axelrod library's rare strategies, so that those stay unmet."""

    @abstractmethod
    def draw(self, rng: Random) -> _States: ...

    @abstractmethod
    def can_draw(self, moves: Moves) -> bool:
        """Whether one of its machines may make these moves, noise aside. In doubt, it says so."""

    def spares(self, moves: Moves) -> bool:
        return self.spare_library and not self.noise and moves in rare_strategies()

    def pick(self, seed: int, episode: int) -> Machine:
        return _pick(self, seed)


@lru_cache(maxsize=4096)  # It is asked for at every move.
def _pick(family: Generated, seed: int) -> Machine:
    rng = Random(derive(seed, "machine"))
    while True:
        if not family.spares(of_machine(states := family.draw(rng), ROUNDS)):
            return Machine(states=states, noise=family.noise)


class Machines(Generated):
    """Random machines. Most are friendly until provoked, or cooperation would never be worth learning."""

    states: int = Field(4, ge=1, le=100)
    nice: Probability = 0.7
    """The share that begin by cooperating, and go on while the other player does."""
    opening: int = Field(0, ge=0, le=100)
    """Up to so many fixed moves come first."""
    patience: int = Field(0, ge=0, le=100)
    """It then cooperates until the other player has defected up to so many times."""

    def draw(self, rng: Random) -> _States:
        opening, patience = (rng.randint(min(most, 1), most) for most in (self.opening, self.patience))
        states = [(rng.choice("CD"), state + 1, state + 1) for state in range(opening)]
        states += [("C", state, state + 1) for state in range(opening, opening + patience)]
        is_nice, temper, first = rng.random() < self.nice, rng.uniform(0.4, 1), len(states)
        moves = ["D" if patience else "C" if is_nice else rng.choice("CD"), *rng.choices("CD", k=self.states - 1)]
        if self.states > 1 and len({*moves}) == 1:  # It would have one state in effect.
            moves[-1] = "D" if moves[0] == "C" else "C"

        def target(defection: float) -> int:
            wanted = "D" if rng.random() < defection else "C"
            return first + rng.choice([state for state, move in enumerate(moves) if move == wanted] or [0])

        return states + [(move, target(0 if is_nice and move == "C" else 0.4), target(temper)) for move in moves]

    def can_draw(self, moves: Moves) -> bool:
        openings, patiences = (range(min(most, 1), most + 1) for most in (self.opening, self.patience))
        return any(self._fits(moves, opening, patience) for opening, patience in product(openings, patiences))

    def _fits(self, moves: Moves, opening: int, patience: int) -> bool:
        if not (moves and (opening or patience)):
            return fewest_states(moves) <= self.states and not (self.patience and moves.startswith("C"))
        unprovoked, provoked = branches(moves)
        if opening:
            return unprovoked == provoked and self._fits(provoked, opening - 1, patience)
        return moves[0] == "C" and moves.startswith(unprovoked) and self._fits(provoked, 0, patience - 1)


class Lookups(Generated):
    """A random table says what it plays after the last rounds. Most answer a defection in kind, but not always."""

    rounds: int = Field(2, ge=1, le=4)

    def draw(self, rng: Random) -> _States:
        is_nice, temper = rng.random() < 0.7, rng.uniform(0.5, 1)

        @cache
        def move(recent: tuple[str, ...]) -> str:
            theirs = [pair[1] for pair in recent]
            if "D" not in theirs:
                return "C" if is_nice else rng.choice("CD")
            return "D" if rng.random() < temper * (1 if theirs[-1] == "D" else 0.6) else "C"

        return _unfold(tuple[str, ...](), move, lambda recent, theirs: (*recent, move(recent) + theirs)[-self.rounds :])

    def can_draw(self, moves: Moves) -> bool:
        recents, table = [""], dict[str, str]()
        for history, move in enumerate(moves):
            if table.setdefault(recent := recents[history], move) != move:
                return False
            recents += [(recent + move + theirs)[-2 * self.rounds :] for theirs in "CD"]
        return True


class Tallies(Generated):
    """A grudge rises with each defection and falls with each cooperation. It defects while that is high."""

    def draw(self, rng: Random) -> _States:
        rise, fall, limit, credit, excess = map(rng.choice, _TALLY_SETTINGS)
        return _tally(rise, fall, limit, credit, excess, starts_high=rng.random() < 0.15)

    def can_draw(self, moves: Moves) -> bool:
        return moves in _every_member(_tally, (*_TALLY_SETTINGS, (False, True)), len(moves).bit_length())


def _tally(rise: int, fall: int, limit: int, credit: int, excess: int, starts_high: bool) -> _States:
    return _unfold(
        limit if starts_high else 0,
        lambda grudge: "D" if grudge >= limit else "C",
        lambda grudge, theirs: min(grudge + rise, limit + excess) if theirs == "D" else max(grudge - fall, -credit),
    )


class Punishers(Generated):
    """It lets a few defections in a row pass, then defects for some rounds, and makes up for some more."""

    def draw(self, rng: Random) -> _States:
        return _punisher(*map(rng.choice, _PUNISHER_SETTINGS))

    def can_draw(self, moves: Moves) -> bool:
        return moves in _every_member(_punisher, _PUNISHER_SETTINGS, len(moves).bit_length())


def _punisher(patience: int, sentence: int, amends: int) -> _States:
    moves = "C" * (patience + 1) + "D" * sentence + "C" * amends
    return [
        (move, 0 if state <= patience else (state + 1) % len(moves), (state + 1) % len(moves))
        for state, move in enumerate(moves)
    ]


@cache
def _every_member(build: Callable[..., _States], settings: tuple[Sequence[int], ...], rounds: int) -> set[Moves]:
    return {of_machine(build(*chosen), rounds) for chosen in product(*settings)}


def _unfold(start: _State, move: Callable[[_State], str], after: Callable[[_State, str], _State]) -> _States:
    """Number the states that a rule can reach."""
    found, states = [start], []
    for state in found:
        targets = after(state, "C"), after(state, "D")
        found += [target for target in dict.fromkeys(targets) if target not in found]
        states.append((move(state), found.index(targets[0]), found.index(targets[1])))
    return states
