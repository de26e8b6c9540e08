"""The repeated prisoner's dilemma with Axelrod's payoffs, finite-state machines that play it, and the answer to one."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from mage_pipeline.config import Section
from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.games.repeated import RepeatedGame
from mage_pipeline.errors import InputError

ACTIONS = {"C": "cooperate", "D": "defect"}
PAYOFFS = {"CC": 3, "CD": 0, "DC": 5, "DD": 1}
"""What a round pays the player whose move comes first."""
_MOVES = {action: move for move, action in ACTIONS.items()}


class Dilemma(RepeatedGame):
    class Options(Section):
        rounds: int = Field(10, ge=1, le=1000)

    reward_range = (0, 5)
    title = "Prisoner's dilemma, with my move first in each round."
    rules = (
        "The game is the repeated prisoner's dilemma. In each round, both players cooperate (C) or defect (D), unseen "
        "by each other. Two who cooperate get 3 each, and two who defect 1 each. One who defects alone gets 5, and the "
        "other 0. Earn all that you can, whatever the other earns. The record 2/10:CD means that in round 2 of 10 you "
        "cooperated and they defected."
    )
    note_opener = "Note: they"

    def reset(self, seed: int) -> None:
        self.begin(self.options.rounds)
        self.seed, self.moves = seed, ["", ""]
        """Each seat's moves in the finished rounds are letters of one text."""
        self._points = [0, 0]
        self._records: tuple[list[str], list[str]] = ([], [])
        self.states: dict[int, Any] = {}
        """By seat, what a scripted player keeps from round to round."""

    def observe(self, seat: int) -> str:
        return " ".join(self._records[seat])

    def legal_actions(self) -> Sequence[str]:
        return [*_MOVES]

    def play_round(self, first: str, second: str) -> None:
        for seat, pair in enumerate((_MOVES[first] + _MOVES[second], _MOVES[second] + _MOVES[first])):
            self.moves[seat] += pair[0]
            self._points[seat] += PAYOFFS[pair]
            self._records[seat].append(f"{self.played}/{self.rounds}:{pair}")

    def score(self, seat: int) -> float:
        """Points per round. Stalling never pays, since the rounds that are not played count too."""
        return float(self._points[seat] / self.options.rounds)

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)} for {self._points[seat]}."

    def fact(self, seat: int) -> str:
        own, theirs = self.moves[seat], self.moves[1 - seat]
        answers = [answer for move, answer in zip(own, theirs[1:], strict=False) if move == "D"]
        return f"defected {theirs.count('D')} times, {answers.count('D')} of them right after my {len(answers)}."

    def metrics(self, seat: int) -> Mapping[str, float]:
        shares = [moves.count("C") / self.options.rounds for moves in self.moves]
        return {"cooperation": shares[seat], "their_cooperation": shares[1 - seat]}


State = tuple[Literal["C", "D"], NonNegativeInt, NonNegativeInt]
"""Its move, and the states that follow if the other player cooperates and if it defects."""


class Machine(Opponent):
    """A finite-state machine that starts in state 0. By default it is tit for tat."""

    states: tuple[State, ...] = Field((("C", 0, 1), ("D", 0, 1)), min_length=1)
    noise: Probability = 0.0
    """How often it makes the other move than its state's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if max(max(targets) for _, *targets in self.states) >= len(self.states):
            raise ValueError(f"its states are numbered from 0 to {len(self.states) - 1}.")
        return self

    def state_after(self, theirs: str, state: int = 0) -> int:
        for move in theirs:
            state = self.states[state][1] if move == "C" else self.states[state][2]
        return state

    def defection(self, state: int) -> float:
        return 1 - self.noise if self.states[state][0] == "D" else self.noise

    def act(self, game: Dilemma, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        state = self.state_after(game.moves[1 - game.mover])
        return ACTIONS["D" if rng.random() < self.defection(state) else "C"]


class BestResponse(Informed):
    """Plays as well as can be against the machine that it faces."""

    def answer(self, game: Dilemma, opponent: Opponent, rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        if not isinstance(opponent, Machine):
            raise InputError("warmup.teacher: in the dilemma, best_response can only answer machines.")
        own = game.moves[game.mover]
        values = _values(opponent, game.options.rounds)[game.options.rounds - len(own)][opponent.state_after(own)]
        return ACTIONS[max(values, key=values.__getitem__)]


@lru_cache(maxsize=4096)
def _values(machine: Machine, rounds: int) -> list[list[dict[str, float]]]:
    """By the rounds that are left and the machine's state, what each move earns from there on."""
    values = [[dict.fromkeys(ACTIONS, 0.0) for _ in machine.states]]

    def value(state: int, move: str) -> float:
        defection, later = machine.defection(state), values[-1][machine.state_after(move, state)]
        return defection * PAYOFFS[f"{move}D"] + (1 - defection) * PAYOFFS[f"{move}C"] + max(later.values())

    for _ in range(rounds):
        values.append([{move: value(state, move) for move in ACTIONS} for state in range(len(machine.states))])
    return values
