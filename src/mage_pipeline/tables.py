"""Every stored table: its row type, its pandera schema, and Parquet I/O that checks both ways."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar, get_args

import numpy as np
import pandas as pd
import pandera.pandas as pandera
import pyarrow as pa
import pyarrow.parquet as pq
from pandera.errors import SchemaError, SchemaErrors
from pandera.pandas import Check

from mage_pipeline.errors import InputError
from mage_pipeline.files import FORMAT, check_format, replacing

Split = Literal["train", "heldout"]
Phase = Literal["play", "reflect"]
Status = Literal["ok", "illegal", "cut_off", "overflow"]
Stop = Literal["choice", "stop", "length", "overflow"]


@dataclass(frozen=True)
class Matchup:
    """One trial to play. Trials of a group differ only in their number and policy seed."""

    group: int
    trial: int
    split: Split
    opponent: str
    seat: int
    world_seed: int
    policy_seed: int

    @property
    def place(self) -> dict[str, Any]:
        """The columns that its episodes and steps repeat."""
        return {"group": self.group, "trial": self.trial, "opponent": self.opponent, "seat": self.seat}


@dataclass(frozen=True)
class Episode:
    """One finished game, from the agent's seat. The reward is in the game's own units."""

    group: int
    trial: int
    opponent: str
    seat: int
    episode: int
    reward: float
    success: bool
    recap: str
    fact: str
    movers: Sequence[int]
    actions: Sequence[str]


@dataclass(frozen=True)
class Reply:
    """What a model was shown and what it sampled, token for token."""

    prompt: str
    prompt_ids: Sequence[int]
    trimmed: int
    """How many remembered episodes were left out to make the prompt fit."""
    choices: Sequence[Sequence[int]]
    """The only replies that were allowed, or none for a free reply."""
    temperature: float
    reply: str
    reply_ids: Sequence[int]
    logprobs: Sequence[float]
    stop: Stop
    status: Status
    answer: str | None
    """The action or note that was read from the reply, if any."""

    @property
    def valid(self) -> bool:
        """A prompt that left no room to reply is not the policy's fault."""
        return self.answer is not None or self.status == "overflow"


@dataclass(frozen=True)
class Step(Reply):
    """A reply in its place in a trial. The reward is scaled for training."""

    group: int
    trial: int
    opponent: str
    seat: int
    episode: int
    turn: int
    phase: Phase
    anchor: str
    reward: float


@dataclass(frozen=True)
class CreditedStep(Step):
    step_return: float
    advantage: float


@dataclass(frozen=True)
class Result:
    """How one episode of the trials against one opponent, or a split's `all`, went."""

    split: Split
    opponent: str
    episode: int
    trials: int
    reward: float
    reward_low: float
    reward_high: float
    success: float
    pass_at_k: float


class Column(NamedTuple):
    kind: pa.DataType
    check: Check | None = None
    nullable: bool = False


RowT = TypeVar("RowT")


class Table(Generic[RowT]):
    def __init__(
        self, name: str, row: type[RowT], columns: dict[str, Column], key: list[str], checks: Sequence[Check] = ()
    ) -> None:
        self.name, self.row, self.file = name, row, f"{name}.parquet"
        self.arrow = pa.schema(
            [(title, column.kind) for title, column in columns.items()], {"table": name, "format": str(FORMAT)}
        )
        self.schema = pandera.DataFrameSchema(
            {
                title: pandera.Column(pd.ArrowDtype(column.kind), column.check, nullable=column.nullable)
                for title, column in columns.items()
            },
            checks=list(checks),
            unique=key,
            strict=True,
        )

    def write(self, path: Path, rows: Iterable[RowT]) -> None:
        table = pa.Table.from_pylist([vars(row) for row in rows], self.arrow)
        self._validate(table, path)
        with replacing(path) as draft:
            pq.write_table(table, draft, compression="zstd")

    def read(self, path: Path) -> list[RowT]:
        try:
            table = pq.ParquetFile(path).read()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read the table {path}: {error}") from None
        metadata = table.schema.metadata or {}
        if metadata.get(b"table") != self.name.encode():
            raise InputError(f"{path} is not a table of {self.name}.")
        check_format(int(metadata[b"format"]), path)
        self._validate(table, path)
        return [self.row(**fields) for fields in table.to_pylist()]

    def _validate(self, table: pa.Table, path: Path) -> None:
        try:
            self.schema.validate(table.to_pandas(types_mapper=pd.ArrowDtype), inplace=True)
        except (SchemaError, SchemaErrors) as error:
            raise InputError(f"{path} breaks the schema of {self.name}: {error!s:.500}") from None


def _one_of(literal: object) -> Column:
    return Column(pa.string(), Check.isin(get_args(literal)))


_TEXT = Column(pa.string())
_COUNT = Column(pa.int64(), Check.ge(0))
_NUMBER = Column(pa.float64(), Check(lambda column: bool(np.isfinite(column.to_numpy(float)).all()), name="finite"))
_SHARE = Column(pa.float64(), Check.in_range(0, 1))
_TOKENS = Column(pa.list_(pa.int32()))
_PLACE = {"group": _COUNT, "trial": _COUNT, "opponent": _TEXT, "seat": _COUNT}
_STEP = _PLACE | {
    "episode": _COUNT,
    "turn": _COUNT,
    "phase": _one_of(Phase),
    "anchor": _TEXT,
    "reward": _NUMBER,
    "prompt": _TEXT,
    "prompt_ids": _TOKENS,
    "trimmed": _COUNT,
    "choices": Column(pa.list_(_TOKENS.kind)),
    "temperature": Column(pa.float64(), Check.gt(0)),
    "reply": _TEXT,
    "reply_ids": _TOKENS,
    "logprobs": Column(pa.list_(pa.float32())),
    "stop": _one_of(Stop),
    "status": _one_of(Status),
    "answer": Column(pa.string(), nullable=True),
}
_STEP_KEY = ["trial", "episode", "phase", "turn"]
_STEP_CHECKS = [
    Check(lambda steps: steps.reply_ids.list.len() == steps.logprobs.list.len(), name="one logprob per reply token")
]

MATCHUPS = Table(
    "matchups", Matchup, _PLACE | {"split": _one_of(Split), "world_seed": _COUNT, "policy_seed": _COUNT}, ["trial"]
)
EPISODES = Table(
    "episodes",
    Episode,
    _PLACE
    | {"episode": _COUNT, "reward": _NUMBER, "success": Column(pa.bool_()), "recap": _TEXT, "fact": _TEXT}
    | {"movers": _TOKENS, "actions": Column(pa.list_(pa.string()))},
    ["trial", "episode"],
)
STEPS = Table("steps", Step, _STEP, _STEP_KEY, _STEP_CHECKS)
ADVANTAGES = Table(
    "advantages", CreditedStep, _STEP | {"step_return": _NUMBER, "advantage": _NUMBER}, _STEP_KEY, _STEP_CHECKS
)
RESULTS = Table(
    "results",
    Result,
    {"split": _one_of(Split), "opponent": _TEXT, "episode": _COUNT, "trials": _COUNT}
    | {"reward": _NUMBER, "reward_low": _NUMBER, "reward_high": _NUMBER, "success": _SHARE, "pass_at_k": _SHARE},
    ["split", "opponent", "episode"],
)
