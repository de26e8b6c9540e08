"""Every stored table: its row type and its schema."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import pyarrow as pa
import pyarrow.compute as pc
from pandera.pandas import Check

from mage_pipeline.parquet import Column, Rule, Table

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
    other_reward: float | None = None
    """The opponent's. None in a game for one."""
    out_of_turns: int | None = None
    """The seat that forfeited, if any did."""

    @property
    def drawn(self) -> bool:
        """Level with the opponent, or in a game for one, a failure that scored 0."""
        if self.other_reward is None:
            return not self.success and self.reward == 0
        return not self.success and self.reward == self.other_reward and self.out_of_turns is None


@dataclass(frozen=True)
class Reply:
    """What a model was shown and what it sampled, token for token."""

    prompt: str
    prompt_ids: Sequence[int]
    trimmed: int
    """How many remembered episodes and cases were left out to make the prompt fit."""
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
class Failure:
    """A trial that was dropped, since its game or a scripted player raised or hung."""

    trial: int
    opponent: str
    episode: int
    culprit: int | None
    """The seat of the player that failed, or None for the game."""
    traceback: str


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
    seat: int | None
    """None for all seats together."""
    success_low: float
    success_high: float
    draw: float
    draw_low: float
    draw_high: float
    loss: float
    loss_low: float
    loss_high: float
    pass_at_k_low: float
    pass_at_k_high: float
    gain: float
    gain_low: float
    gain_high: float
    forfeit: float


@dataclass(frozen=True)
class Difference:
    """One agent's reward less another's, on the same trials."""

    split: Split
    opponent: str
    episode: int
    difference: float
    difference_low: float
    difference_high: float


@dataclass(frozen=True)
class LentMemory:
    """What a trial is given to remember of an episode, in place of its own memory."""

    trial: int
    episode: int
    recap: str
    note: str


@dataclass(frozen=True)
class Case:
    """An episode in the bank: what the agent knew as it began, and how it went."""

    known: str
    recap: str
    reward: float


@dataclass(frozen=True)
class LeagueGame:
    """One episode between two entrants, from the first one's seat. Each deal is played from both seats."""

    deal: int
    seat: int
    episode: int
    reward: float
    other_reward: float
    movers: Sequence[int]
    actions: Sequence[str]


def _interval(name: str, column: Column) -> dict[str, Column]:
    return dict.fromkeys((name, f"{name}_low", f"{name}_high"), column)


def _one_of(literal: object) -> Column:
    options = get_args(literal)
    return Column(pa.string(), Rule(f"one of {options}", lambda values: pc.is_in(values, pa.array(options))))


_TEXT = Column(pa.string())
_COUNT = Column(pa.int64(), Rule("at least 0", lambda values: pc.greater_equal(values, 0)))
_NUMBER = Column(pa.float64(), Rule("finite", pc.is_finite))
_SHARE = Column(pa.float64(), Rule("from 0 to 1", lambda x: pc.and_(pc.greater_equal(x, 0), pc.less_equal(x, 1))))
_TOKENS = Column(pa.list_(pa.int32()))
_MOVES = {"movers": _TOKENS, "actions": Column(pa.list_(pa.string()))}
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
    "temperature": Column(pa.float64(), Rule("above 0", lambda values: pc.greater(values, 0))),
    "reply": _TEXT,
    "reply_ids": _TOKENS,
    "logprobs": Column(pa.list_(pa.float32())),
    "stop": _one_of(Stop),
    "status": _one_of(Status),
    "answer": Column(pa.string(), nullable=True),
}
_STEP_KEY = ["trial", "episode", "phase", "turn"]
_STEP_CHECKS = [
    Check(
        lambda steps: steps.reply_ids.list.len().equals(steps.logprobs.list.len()), error="one logprob per reply token"
    )
]

MATCHUPS = Table(
    "matchups", Matchup, _PLACE | {"split": _one_of(Split), "world_seed": _COUNT, "policy_seed": _COUNT}, ["trial"]
)
EPISODES = Table(
    "episodes",
    Episode,
    _PLACE
    | {"episode": _COUNT, "reward": _NUMBER, "success": Column(pa.bool_()), "recap": _TEXT, "fact": _TEXT}
    | _MOVES
    | {"other_reward": _NUMBER._replace(added=True), "out_of_turns": _COUNT._replace(added=True)},
    ["trial", "episode"],
)
STEPS = Table("steps", Step, _STEP, _STEP_KEY, _STEP_CHECKS)
ADVANTAGES = Table(
    "advantages", CreditedStep, _STEP | {"step_return": _NUMBER, "advantage": _NUMBER}, _STEP_KEY, _STEP_CHECKS
)
FAILURES = Table(
    "failures",
    Failure,
    {
        "trial": _COUNT,
        "opponent": _TEXT,
        "episode": _COUNT,
        "culprit": _COUNT._replace(nullable=True),
        "traceback": _TEXT,
    },
    ["trial"],
)
_ROW = {"split": _one_of(Split), "opponent": _TEXT, "episode": _COUNT}
_ADDED_SHARE = _SHARE._replace(added=True)
RESULTS = Table(
    "results",
    Result,
    {**_ROW, "seat": _COUNT._replace(added=True), "trials": _COUNT, **_interval("reward", _NUMBER)}
    | {**_interval("success", _ADDED_SHARE), "success": _SHARE}
    | {**_interval("pass_at_k", _ADDED_SHARE), "pass_at_k": _SHARE}
    | _interval("draw", _ADDED_SHARE)
    | _interval("loss", _ADDED_SHARE)
    | _interval("gain", _NUMBER._replace(added=True))
    | {"forfeit": _ADDED_SHARE},
    [*_ROW, "seat"],
)
DIFFERENCES = Table("differences", Difference, _ROW | _interval("difference", _NUMBER), [*_ROW])
MEMORIES = Table(
    "memories", LentMemory, {"trial": _COUNT, "episode": _COUNT, "recap": _TEXT, "note": _TEXT}, ["trial", "episode"]
)
BANK = Table("bank", Case, {"known": _TEXT, "recap": _TEXT, "reward": _NUMBER}, ["known", "recap"])
LEAGUE_GAMES = Table(
    "league_games",
    LeagueGame,
    {"deal": _COUNT, "seat": _COUNT, "episode": _COUNT, "reward": _NUMBER, "other_reward": _NUMBER} | _MOVES,
    ["deal", "seat", "episode"],
)
