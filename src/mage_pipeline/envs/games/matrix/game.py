"""The matrix game with its opponents."""

from collections.abc import Mapping
from typing import ClassVar

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.base import Opponent
from mage_pipeline.envs.games.matrix.opponents import BestReply, BestResponse, Generated, MemoryOne
from mage_pipeline.envs.games.matrix.rules import Matrix


class MatrixGame(Matrix):
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "memory_one": MemoryOne,
        "generated": Generated,
        "best_reply": BestReply,
        "best_response": BestResponse,
    }
    train_pool = (OpponentConfig(name="generated", weight=3), OpponentConfig(name="best_reply"))
