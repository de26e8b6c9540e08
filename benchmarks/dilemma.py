"""A game with long episodes, for the benchmarks: the prisoner's dilemma, repeated. Each round adds one word."""

from collections.abc import Sequence
from random import Random

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs import Environment, Move, Opponent

_ACTIONS = {"C": "cooperate", "D": "defect"}
_PAYOFFS = {"CC": 3, "CD": 0, "DC": 5, "DD": 1}


class Reactive(Opponent):
    """Its letters are its first move, and its answers to the rounds CC, CD, DC and DD, its own move first."""

    letters: str

    def act(self, game: "Dilemma", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        rounds = game.rounds[len(game.throws)]
        return _ACTIONS[self.letters[1 + [*_PAYOFFS].index(rounds[-1]) if rounds else 0]]


class Dilemma(Environment):
    class Options(Section):
        rounds: int = 10

    title = rules = "The prisoner's dilemma, repeated: cooperate or defect."
    action_opener = "I"
    reward_scale = 0.1
    opponents = {  # noqa: RUF012
        "tit_for_tat": Reactive(letters="CCDCD"),
        "grim": Reactive(letters="CCDDD"),
        "defector": Reactive(letters="DDDDD"),
        "cooperator": Reactive(letters="CCCCC"),
    }
    train_pool = tuple(OpponentConfig(name=name) for name in opponents)

    def reset(self, seed: int) -> None:
        self.rounds: tuple[list[str], list[str]] = ([], [])
        """The rounds as each seat sees them."""
        self.throws = ""

    def to_move(self) -> int | None:
        return len(self.throws) if len(self.rounds[0]) < self.options.rounds else None

    def observe(self, seat: int) -> str:
        return f"Rounds: {' '.join(self.rounds[seat])}."

    def legal_actions(self) -> list[str]:
        return [*_ACTIONS.values()]

    def step(self, action: str) -> None:
        self.throws += action[0].upper()
        if len(self.throws) == 2:
            self.rounds[0].append(self.throws)
            self.rounds[1].append(self.throws[::-1])
            self.throws = ""

    def score(self, seat: int) -> float:
        return sum(_PAYOFFS[played] for played in self.rounds[seat])

    def recap(self, seat: int) -> str:
        return f"{' '.join(self.rounds[seat])}. I earned {self.score(seat)}."
