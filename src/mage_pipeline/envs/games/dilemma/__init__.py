"""The dilemma with its opponents. It trains against generated ones alone."""

from collections.abc import Mapping
from typing import ClassVar

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Opponent
from mage_pipeline.envs.games.dilemma.families import (
    Generated,
    Lookups,
    Machines,
    Moves,
    Punishers,
    Tallies,
    of_machine,
    of_strategy,
)
from mage_pipeline.envs.games.dilemma.library import ROUNDS, Axelrod, distinct_strategies
from mage_pipeline.envs.games.dilemma.rules import BestResponse, Dilemma, Machine

_NOISY = ((1, 0.3), (2, 0.1), (4, 0.1))
"""The sizes of the training machines that err, with their rates of error."""
_TRIED_MEMBERS = 200


def _entry(name: str, kind: str, weight: float = 1, **options: object) -> OpponentConfig:
    return OpponentConfig(name=name, kind=kind, options=options | {"spare_library": True}, weight=weight)


class PrisonersDilemma(Dilemma):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "machine": Machine,
        "machines": Machines,
        "lookups": Lookups,
        "tallies": Tallies,
        "punishers": Punishers,
        "axelrod": Axelrod,
        "best_response": BestResponse,
    }
    train_pool = (
        *(_entry(f"size_{size}", "machines", states=size) for size in range(1, 7)),
        *(_entry(f"noisy_{size}", "machines", states=size, noise=noise) for size, noise in _NOISY),
        _entry("with_opening", "machines", states=3, opening=4),
        _entry("with_patience", "machines", states=3, patience=4),
        *(_entry(f"lookup_{rounds}", "lookups", 2, rounds=rounds) for rounds in (1, 2)),
        _entry("tallies", "tallies", 4),
    )
    validation_pool = (
        _entry("size_8", "machines", states=8, noise=0.05),
        _entry("with_both", "machines", states=4, opening=2, patience=2),
        _entry("lookup_3", "lookups", rounds=3),
        _entry("noisy_tallies", "tallies", noise=0.05),
        _entry("punishers", "punishers"),
    )
    heldout_pool = tuple(
        OpponentConfig(name=name, kind="axelrod", options={"strategy": name}) for name in distinct_strategies()
    )

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        """They make the same moves after every history of up to ten rounds, or a family can draw one that does."""
        if getattr(one, "noise", 0) != getattr(other, "noise", 0):
            return False
        if isinstance(other, Generated):
            members = (other.pick(seed, 0) for seed in range(_TRIED_MEMBERS))
            return isinstance(one, Generated) and any(self.plays_alike(one, member) for member in members)
        moves = self._moves_of(other)
        if isinstance(one, Generated):
            return len(moves) == 1 and not one.spares(*moves) and one.can_draw(*moves)
        return bool(moves) and moves == self._moves_of(one)

    def _moves_of(self, opponent: Opponent) -> frozenset[Moves]:
        rounds = min(self.options.rounds, ROUNDS)
        if isinstance(opponent, Machine):
            return frozenset([of_machine(opponent.states, rounds)])
        return of_strategy(opponent.strategy, rounds) if isinstance(opponent, Axelrod) else frozenset()
