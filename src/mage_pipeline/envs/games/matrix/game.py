"""The matrix game with its opponents."""

from collections.abc import Mapping
from typing import ClassVar

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Opponent
from mage_pipeline.envs.games.matrix.opponents import PURE, BestReply, BestResponse, Generated, MemoryOne, Reactive
from mage_pipeline.envs.games.matrix.payoffs import CLASSICS
from mage_pipeline.envs.games.matrix.rules import Matrix


class MatrixGame(Matrix):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "memory_one": MemoryOne,
        "generated": Generated,
        "best_reply": BestReply,
        "best_response": BestResponse,
    }
    train_pool = (OpponentConfig(name="generated", weight=3), OpponentConfig(name="best_reply"))

    def plays_alike(self, one: Opponent, other: Opponent) -> bool:
        if isinstance(one, Generated):
            return any(self.plays_alike(member, other) for member in PURE)
        if not (isinstance(one, Reactive) and isinstance(other, Reactive)):
            return False
        # Two tables that call for opposite replies stand for the generated ones.
        tables = CLASSICS.get(self.options.payoffs, CLASSICS["matching_pennies"])
        return all(one.habit(payoffs) == other.habit(payoffs) for payoffs in tables)
