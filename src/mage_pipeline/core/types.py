"""What the method is made of. A step is one reply, an episode is one game, and a trial is a series of games."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Annotated, Literal, NamedTuple

from mage_pipeline.core.memory import Memory
from mage_pipeline.engines import Stop
from mage_pipeline.engines.futures import Future
from mage_pipeline.envs import Environment, Move
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.guard import Guard
from mage_pipeline.envs.registry import random_player
from mage_pipeline.envs.seeds import derive
from mage_pipeline.prompts import Phase, Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.storage.parquet import Bounds, Count

Split = Literal["train", "heldout"]
Status = Literal["ok", "illegal", "cut_off", "overflow"]
Metrics = dict[str, float]

_DRAWS = 24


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


@dataclass(slots=True)
class Step:
    """One reply of a model: an action or a note."""

    # The player says what it was shown and what it sampled, token for token.
    prompt: str
    prompt_ids: Sequence[int]
    trimmed: Count
    """How many remembered items were left out to make the prompt fit."""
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
    branch_point: Sequence[int] | None = field(default=None, metadata={"column": "fork"})
    """Its first number is the place in a free reply from which its `alternatives` go on."""
    alternatives: Sequence[Sequence[int]] | None = None
    """How the reply goes on from there, and how it would have with each other action."""
    billed_tokens: Count | None = None
    """Those of prompt and reply, as an API counted them."""

    # The rollout says where it stands in its trial, and what it earned.
    group: Count = 0
    trial: Count = 0
    opponent: str = ""
    seat: Count = 0
    episode: Count = 0
    """A note has the number of the episode that it comes before."""
    turn: Count = 0
    phase: Phase = "play"
    anchor: str = ""
    """Steps with equal anchors count as taken in the same state."""
    reward: float = 0.0
    """It is scaled for training."""
    forced: bool | None = None
    """For a move: whether only one action was legal."""

    # Credit says how good it was.
    step_return: float = 0.0
    advantage: float = 0.0

    # The rest serves one update, and is not stored.
    weights: Mapping[str, float] | None = field(default=None, metadata={"column": None})
    """The loss terms that it is for, by name, each with its weight. By default, it is for all."""
    old_logprobs: Sequence[float] | None = field(default=None, metadata={"column": None}, compare=False)
    ref_logprobs: Sequence[float] | None = field(default=None, metadata={"column": None}, compare=False)

    @property
    def valid(self) -> bool:
        """Whether it escapes the invalid penalty. A prompt that left no room to reply is not the policy's fault."""
        return self.answer is not None or self.status == "overflow"

    @property
    def reply_tokens(self) -> int:
        return len(self.reply_ids)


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
    hidden: Mapping[str, str] | None = None
    """What the opponent's family drew for this trial, by option."""

    @property
    def drawn(self) -> bool:
        """Whether it ended level with the opponent, or in a game for one, as a failure that scored 0."""
        if self.other_reward is None:
            return not self.success and self.reward == 0
        return not self.success and self.reward == self.other_reward and self.out_of_turns is None


class Failure(NamedTuple):
    """Why a trial was dropped: its game or a scripted player raised or hung."""

    episode: int
    culprit: int | None
    """The seat of the player that failed, or None if the game did."""
    traceback: str


@dataclass(slots=True)
class Turn:
    """What a player is asked to answer."""

    game: Environment
    situation: Situation
    earlier: Sequence[Sequence[Move]]
    """The moves of the trial's earlier episodes, for scripted players."""
    seed: int
    guard: Guard = field(default_factory=Guard)
    trial_seed: int = 0
    last: Step | None = None
    """The seat's step before this one, within the episode."""

    def read_action(self, text: str) -> str | None:
        return self.guard.call(self.game.read_action, text)

    def known_actions(self) -> Sequence[str]:
        """The listed actions. Where a game lists none, some draws of its random player stand for them."""
        if self.situation.actions or "random" not in self.game.opponents:
            return self.situation.actions
        script = playing(random_player(type(self.game)), self.trial_seed, self.situation.episode)
        rng = Random(self.seed)
        drawn = self.guard.call(lambda: {script.act(self.game, rng, self.earlier) for _ in range(_DRAWS)})
        return sorted(drawn or ())


class Decision(NamedTuple):
    action: str | None
    """None spends the turn and leaves the game as it was."""
    step: Step | None = None
    again: Turn | None = None
    """If given, the player is not done. It is asked this next, and no turn is spent."""


class Player(ABC):
    """Whoever sits in a seat. It answers the turns of many trials at once."""

    spec: AgentSpec | None = None
    """A player with a spec remembers a trial's earlier episodes."""
    observes = True
    """Whether it reads the observations of its turns."""

    @abstractmethod
    def act(self, turns: Sequence[Turn]) -> Iterable[Decision | Future[Decision]]: ...

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        """For each situation, the steps that make up a note on it."""
        return [[] for _ in situations]

    def hidden(self, trial_seed: int) -> Mapping[str, object]:
        """What was drawn to make it the player of that trial."""
        return {}

    def batch_size(self, waiting: int, more_to_come: bool) -> int:
        """How many of the turns that wait for it to take now."""
        return waiting

    def reset(self) -> None:  # noqa: B027
        """Drop unanswered turns, and caches."""


class Seat:
    """One player's part in one trial."""

    def __init__(self, player: Player, number: int, seed: int) -> None:
        self.player, self.number, self.seed, self.memory = player, number, seed, Memory(player.spec)
        self.episodes: list[Episode] = []
        self.steps: list[Step] = []

    def add_episode(self, episode: Episode) -> None:
        self.episodes.append(episode)
        self.memory.add(episode.recap)

    def add_steps(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.steps.append(step)
            if step.phase == "reflect" and step.answer:
                self.memory.note(step.answer)


class Trial:
    """A series of episodes against one opponent. It lasts from its first move to the update."""

    def __init__(
        self,
        matchup: Matchup,
        game: Game,
        agent: Player,
        opponent: Player,
        stop_on_success: bool = False,
        head_to_head: bool = False,
    ) -> None:
        """A group shares its opponent's draws. Two players that meet `head_to_head` each have their own."""
        self.matchup, self.game, self.stop_on_success = matchup, game, stop_on_success
        opponent_seed = derive(matchup.policy_seed, "other") if head_to_head else matchup.world_seed
        self.agent = Seat(agent, matchup.seat, matchup.policy_seed)
        self.opponent = Seat(opponent, 1 - matchup.seat, opponent_seed)
        both = [self.opponent, self.agent] if matchup.seat else [self.agent, self.opponent]
        self.seats = both[: game.environment.seats]
        self.moves: list[list[Move]] = []
        """Those of both players, in each finished episode."""
        self.failure: Failure | None = None

    @property
    def is_over(self) -> bool:
        has_succeeded = any(episode.success for episode in self.agent.episodes[-1:])
        return bool(self.failure) or (self.stop_on_success and has_succeeded)

    def place(self, step: Step, seat: Seat, phase: Phase, turn: int) -> None:
        """Mark a step as taken in the episode that is now due."""
        matchup = self.matchup
        step.group, step.trial, step.opponent = matchup.group, matchup.trial, matchup.opponent
        step.seat, step.episode, step.phase, step.turn = seat.number, len(self.moves), phase, turn


def finished(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that count: all but those that failed."""
    return [trial for trial in trials if not trial.failure]


def steps_of(trials: Iterable[Trial]) -> list[Step]:
    """The agent's steps in the trials that count, in the order in which each trial took them."""
    return [step for trial in finished(trials) for step in trial.agent.steps]


def episodes_of(trials: Iterable[Trial]) -> list[Episode]:
    return [episode for trial in finished(trials) for episode in trial.agent.episodes]
