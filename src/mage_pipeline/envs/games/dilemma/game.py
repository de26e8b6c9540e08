"""The dilemma with its opponents. It trains against generated ones alone."""

from collections.abc import Mapping
from typing import ClassVar

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Opponent
from mage_pipeline.envs.games.dilemma.library import Axelrod
from mage_pipeline.envs.games.dilemma.machines import BestResponse, Machine, Machines
from mage_pipeline.envs.games.dilemma.rules import Dilemma
from mage_pipeline.envs.games.dilemma.table import distinct_strategies

_NOISES = {0.0: 3, 0.1: 1, 0.3: 1}
"""The rates of error in the training pool, with their weights."""


def _machines(name: str, weight: float = 1, **options: float) -> OpponentConfig:
    return OpponentConfig(name=name, kind="machines", options=options, weight=weight)


class PrisonersDilemma(Dilemma):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "machine": Machine,
        "machines": Machines,
        "axelrod": Axelrod,
        "best_response": BestResponse,
    }
    train_pool = (
        *(
            _machines(f"size_{size}" + f"_noise_{100 * noise:.0f}" * bool(noise), weight, states=size, noise=noise)
            for size in range(1, 7)
            for noise, weight in _NOISES.items()
        ),
        _machines("with_opening", 5, states=3, opening=4),
        _machines("with_patience", 5, states=3, patience=4),
    )
    validation_pool = (
        _machines("size_7", states=7),
        _machines("size_8", states=8, noise=0.05),
        _machines("size_12", states=12),
        _machines("with_both", states=4, opening=2, patience=2),
    )
    heldout_pool = tuple(
        OpponentConfig(name=name, kind="axelrod", options={"strategy": name}) for name in distinct_strategies()
    )
