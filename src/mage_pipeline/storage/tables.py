"""The rows of every stored table. A row's annotations are its schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from mage_pipeline.storage.parquet import Bounds, Table

Split = Literal["train", "heldout"]
Phase = Literal["play", "reflect"]
Status = Literal["ok", "illegal", "cut_off", "overflow"]
Stop = Literal["choice", "stop", "length", "overflow"]
Count = Annotated[int, Bounds(0)]
Share = Annotated[float, Bounds(0, 1)]


@dataclass(frozen=True)
class Matchup:
    """One trial to play. Trials of a group differ only in their number and policy seed."""

    group: Count
    trial: Count
    split: Split
    opponent: str
    seat: Count
    world_seed: Count
    policy_seed: Count
    game: str | None = None
    """The game's `env.name`."""

    @property
    def place(self) -> dict[str, Any]:
        """The columns that the trial's episodes and steps repeat."""
        return {"group": self.group, "trial": self.trial, "opponent": self.opponent, "seat": self.seat}


@dataclass(frozen=True)
class Episode:
    """One finished game, as one seat saw it. Rewards are in the game's own units."""

    group: Count
    trial: Count
    opponent: str
    seat: Count
    episode: Count
    reward: float
    success: bool | None
    """None where the game does not say what a success is."""
    recap: str
    fact: str
    movers: Sequence[int]
    actions: Sequence[str]
    other_reward: float | None = None
    """The opponent's reward, or None in a game for one."""
    out_of_turns: Count | None = None
    """The seat that forfeited, if any did."""
    metrics: Mapping[str, float] | None = None
    """The game's own figures. An episode that was forfeited has none."""

    @property
    def drawn(self) -> bool:
        """Whether it ended level with the opponent, or in a game for one, as a failure that scored 0."""
        if self.other_reward is None:
            return not self.success and self.reward == 0
        return not self.success and self.reward == self.other_reward and self.out_of_turns is None


# A batch has so many replies and steps that freezing them would slow a small model's training.
@dataclass
class Reply:
    """What a model was shown and what it sampled, token for token."""

    prompt: str
    prompt_ids: Sequence[int]
    trimmed: Count
    """How many remembered episodes and cases were left out to make the prompt fit."""
    choices: Sequence[Sequence[int]]
    """The only replies that were allowed, or none for a free reply."""
    temperature: Annotated[float, Bounds(0)]
    reply: str
    reply_ids: Sequence[int]
    logprobs: Sequence[float]
    stop: Stop
    status: Status
    answer: str | None
    """The action or note that was read from the reply, if any."""
    fork: Sequence[int] | None = field(default=None, kw_only=True)
    """Where a free reply chose among listed actions: the place of that token, and then each token that begins one."""

    @property
    def valid(self) -> bool:
        """Whether it escapes the invalid penalty. A prompt that left no room to reply is not the policy's fault."""
        return self.answer is not None or self.status == "overflow"


@dataclass
class Step(Reply):
    """A reply in its place in a trial. The reward is scaled for training."""

    group: Count
    trial: Count
    opponent: str
    seat: Count
    episode: Count
    turn: Count
    phase: Phase
    anchor: str
    reward: float
    forced: bool | None = field(default=None, kw_only=True)
    """For a move: whether only one action was legal."""


@dataclass
class CreditedStep(Step):
    step_return: float
    advantage: float


class Exchange(TypedDict):
    """A prompt and its reply in a trial that failed."""

    episode: int
    turn: int
    phase: Phase
    prompt: str
    reply: str
    status: Status
    answer: str | None


def as_exchange(reply: Reply, episode: int, turn: int, phase: Phase) -> Exchange:
    return Exchange(
        episode=episode,
        turn=turn,
        phase=phase,
        prompt=reply.prompt,
        reply=reply.reply,
        status=reply.status,
        answer=reply.answer,
    )


@dataclass(frozen=True)
class Failure:
    """A trial that was dropped, since its game or a scripted player raised or hung."""

    trial: Count
    opponent: str
    episode: Count
    culprit: Count | None
    """The seat of the player that failed, or None if the game did."""
    traceback: str
    seat: Count | None = None
    """The agent's seat."""
    transcript: Sequence[Exchange] | None = None
    """The agent's prompts and replies, from the start of the trial to the failure."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """How one episode went, over the trials against one opponent or against a split's `all`."""

    split: Split
    opponent: str
    episode: Count
    trials: Count
    reward: float
    reward_low: float
    reward_high: float
    success: Share | None = None
    pass_at_k: Share | None = None
    seat: Count | None = None
    """The agent's seat, or None for all seats together."""
    success_low: Share | None = None
    success_high: Share | None = None
    draw: Share | None = None
    draw_low: Share | None = None
    draw_high: Share | None = None
    loss: Share | None = None
    loss_low: Share | None = None
    loss_high: Share | None = None
    pass_at_k_low: Share | None = None
    pass_at_k_high: Share | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    forfeit: Share | None = None
    game: str | None = None
    """The game's label, in a run of several."""


@dataclass(frozen=True)
class LentMemory:
    """What a control's trial is given to remember of an episode, in place of its own memory."""

    trial: Count
    episode: Count
    recap: str
    note: str


@dataclass(frozen=True)
class Case:
    """An episode in the bank: what the agent knew as it began, and how it went."""

    known: str
    recap: str
    reward: float


@dataclass(frozen=True)
class LinkedNote:
    """An episode in A-MEM, with what the model has written about it."""

    number: Count
    content: str
    keywords: str = ""
    tags: str = ""
    context: str = ""
    links: Sequence[int] = ()
    """The numbers of older notes."""


@dataclass(frozen=True)
class LeagueGame:
    """One episode between two entrants, from the first one's seat. Each deal is played from both seats."""

    deal: Count
    seat: Count
    episode: Count
    reward: float
    other_reward: float
    movers: Sequence[int]
    actions: Sequence[str]


_STEP_KEY = ["trial", "episode", "phase", "turn"]
_STEP_CHECKS = {
    "one logprob per reply token": lambda steps: steps.reply_ids.list.len().equals(steps.logprobs.list.len())
}

MATCHUPS = Table("matchups", Matchup, ["trial"])
EPISODES = Table("episodes", Episode, ["trial", "episode"])
STEPS = Table("steps", Step, _STEP_KEY, _STEP_CHECKS)
ADVANTAGES = Table("advantages", CreditedStep, _STEP_KEY, _STEP_CHECKS)
FAILURES = Table("failures", Failure, ["trial"])
RESULTS = Table("results", Result, ["split", "opponent", "episode", "seat", "game"])
MEMORIES = Table("memories", LentMemory, ["trial", "episode"])
BANK = Table("bank", Case, ["known", "recap"])
NOTES = Table("notes", LinkedNote, ["number"])
LEAGUE_GAMES = Table("league_games", LeagueGame, ["deal", "seat", "episode"])
