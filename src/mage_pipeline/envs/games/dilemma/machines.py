"""Finite-state machines as opponents in the dilemma, and the best answer to one."""

from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.games.dilemma.rules import ACTIONS, PAYOFFS, Dilemma
from mage_pipeline.errors import InputError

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
