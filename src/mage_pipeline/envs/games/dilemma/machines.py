"""Generated opponents for the dilemma: random finite-state machines, and the best answer to one."""

from collections.abc import Sequence
from functools import lru_cache
from random import Random
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from mage_pipeline.config.validation import Probability
from mage_pipeline.envs.base import Informed, Move, Opponent
from mage_pipeline.envs.composite import Composite
from mage_pipeline.envs.games.dilemma.rules import ACTIONS, PAYOFFS, Dilemma
from mage_pipeline.envs.seeds import derive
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


class Machines(Composite):
    """A new machine for each trial. Most are friendly until provoked, or cooperation would never be worth learning."""

    states: int = Field(4, ge=1, le=100)
    noise: Probability = 0.0
    nice: Probability = 0.7
    """The share that begin by cooperating, and go on while the other player does."""
    opening: int = Field(0, ge=0, le=100)
    """Up to so many fixed moves come first."""
    patience: int = Field(0, ge=0, le=100)
    """It then cooperates until the other player has defected up to so many times."""

    def pick(self, seed: int, episode: int) -> Machine:
        return _draw_machine(self, seed)


@lru_cache(maxsize=4096)  # It is asked for at every move.
def _draw_machine(family: Machines, seed: int) -> Machine:
    rng, size = Random(derive(seed, "machine")), family.states
    opening, patience = (rng.randint(min(most, 1), most) for most in (family.opening, family.patience))
    states = [(rng.choice("CD"), state + 1, state + 1) for state in range(opening)]
    states += [("C", state, state + 1) for state in range(opening, opening + patience)]
    is_nice, temper, first = rng.random() < family.nice, rng.uniform(0.4, 1), len(states)
    moves = ["D" if patience else "C" if is_nice else rng.choice("CD"), *rng.choices("CD", k=size - 1)]
    if size > 1 and len({*moves}) == 1:  # It would have one state in effect.
        moves[-1] = "D" if moves[0] == "C" else "C"

    def target(defection: float) -> int:
        wanted = "D" if rng.random() < defection else "C"
        return first + rng.choice([state for state, move in enumerate(moves) if move == wanted] or [0])

    states += [(move, target(0 if is_nice and move == "C" else 0.4), target(temper)) for move in moves]
    return Machine(states=states, noise=family.noise)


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
