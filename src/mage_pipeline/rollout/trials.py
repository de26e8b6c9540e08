"""The inner loop of MAGE: play an episode, reflect on it, and play again.

Training, evaluation, the league, the warm-up and play by hand all run `play_trials`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from mage_pipeline.envs import Move
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive
from mage_pipeline.rollout.failures import check_failures, review_failures
from mage_pipeline.rollout.match import Match, Seat
from mage_pipeline.rollout.matchups import Shard
from mage_pipeline.rollout.memory import Memory
from mage_pipeline.rollout.players import Player, rested
from mage_pipeline.rollout.prompts import PastEpisode
from mage_pipeline.rollout.records import TrialRecords
from mage_pipeline.rollout.turns import Turns
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode, Matchup, Reply, Step

R = TypeVar("R")
REFLECTION_ANCHOR = "<reflect>"


class Phases(Protocol[R]):
    """The two steps of the loop. Each takes the rollouts so far and returns them with its own rows added."""

    def play_episode(self, rollouts: R, episode: int) -> R: ...

    def reflect(self, rollouts: R, episode: int) -> R: ...


def play_trials(phases: Phases[R], rollouts: R, episodes: int) -> R:
    """Play whole trials. A `Referee` runs the phases in this process, and the flows run them as Prefect tasks."""
    for episode in range(episodes):
        if episode > 0:
            rollouts = phases.reflect(rollouts, episode)
        rollouts = phases.play_episode(rollouts, episode)
    return rollouts


class Side(NamedTuple):
    """One player's part in one trial."""

    player: Player
    seat: int
    seed: int
    memory: Memory | None
    """None for a player that remembers nothing."""


class Trial(NamedTuple):
    """A trial that goes on, as its rows tell of it."""

    matchup: Matchup
    episodes: Sequence[Episode]
    moves: Sequence[Sequence[Move]]
    agent: Side
    opponent: Side


@dataclass
class Referee:
    """Runs the phases of a batch of trials, between one agent and the opponents that the matchups name."""

    game: Game
    agent: Player
    opponents: Callable[[str], Player]
    """Gives the player of each name, and the same one each time."""
    stop_on_success: bool = False
    opponent_seed: Callable[[Matchup], int] = attrgetter("world_seed")
    """By default the opponent draws from the world's seed, which a whole group shares."""
    shard: Shard | None = None
    """The part of the batch to play, if not all."""
    records: TrialRecords = field(default_factory=TrialRecords)
    prefix: str = ""
    """In a batch of several games, how the names of this game's opponents begin."""

    def play(self, rollouts: Rollouts, episodes: int, by_opponent: bool = False) -> Rollouts:
        return Panel([self]).play(rollouts, episodes, by_opponent)

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        """One more episode of each trial that goes on. A trial that fails in it gets a failure and no rows."""
        trials, failures = self.ongoing(rollouts), list(rollouts.failures)

        def seat(side: Side) -> Seat:
            return Seat(side.player, side.seed, side.memory.shown(episode) if side.memory else ())

        def settle(match: Match) -> Match:
            if match.failure:
                failures.append(match.failure)
                check_failures(failures, len(rollouts.matchups), self.game.config)  # At once, since hangs take long.
            return match

        matches = [
            settle(Match(self.game, trial.matchup, trial.moves, seat(trial.agent), seat(trial.opponent)))
            for trial in trials
        ]
        with rested({*(trial.opponent.player for trial in trials), self.agent}):
            Turns(matches, self.agent, settle).play_out()
        finished = [(trial, match) for trial, match in zip(trials, matches, strict=True) if not match.failure]
        return rollouts + Rollouts(
            episodes=[match.episode(trial.agent.seat) for trial, match in finished],
            steps=[step for _, match in finished for step in match.steps()],
            failures=sorted(failures[len(rollouts.failures) :], key=attrgetter("trial")),
            opponent_episodes=[
                match.episode(trial.opponent.seat) for trial, match in finished if trial.opponent.memory
            ],
        )

    def reflect(self, rollouts: Rollouts, episode: int) -> Rollouts:
        """Each player that keeps notes writes one before `episode`. A trial with a lent memory writes none."""
        trials = self.ongoing(rollouts)
        own = ((trial.matchup, trial.agent) for trial in trials if trial.matchup.trial not in self.records.lent)
        return rollouts + Rollouts(
            steps=_write_notes(own, episode),
            opponent_notes=_write_notes(((trial.matchup, trial.opponent) for trial in trials), episode),
        )

    def ongoing(self, rollouts: Rollouts) -> list[Trial]:
        """The trials that have neither failed nor stopped on a success."""
        records, trials = self.records, []
        records.catch_up(rollouts)
        over = {failure.trial for failure in rollouts.failures} | (records.succeeded if self.stop_on_success else set())
        for matchup in self.shard.take(rollouts.matchups) if self.shard else rollouts.matchups:
            if (number := matchup.trial) not in over and matchup.opponent.startswith(self.prefix):
                past = records.lent.get(number, records.own[number])
                agent = self._side(self.agent, matchup.seat, matchup.policy_seed, past)
                player, seed = self.opponents(matchup.opponent), self.opponent_seed(matchup)
                opponent = self._side(player, 1 - matchup.seat, seed, records.opponents[number])
                trials.append(Trial(matchup, records.episodes[number], records.moves[number], agent, opponent))
        return trials

    def _side(self, player: Player, seat: int, seed: int, past: list[PastEpisode]) -> Side:
        spec = player.spec if seat < self.game.environment.seats else None
        return Side(player, seat, seed, Memory(spec, past) if spec and spec.memory != "none" else None)


class Panel(NamedTuple):
    """A referee for each game of a batch. They take turns in each phase."""

    referees: Sequence[Referee]

    def play(self, rollouts: Rollouts, episodes: int, by_opponent: bool = False) -> Rollouts:
        """Play whole trials, and report those that failed."""
        rollouts = play_trials(self, rollouts, episodes)
        review_failures(rollouts, self.referees[0].game.config, by_opponent)
        return rollouts

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        for referee in self.referees:
            rollouts = referee.play_episode(rollouts, episode)
        return rollouts

    def reflect(self, rollouts: Rollouts, episode: int) -> Rollouts:
        for referee in self.referees:
            rollouts = referee.reflect(rollouts, episode)
        return rollouts


def head_to_head(matchup: Matchup) -> int:
    """An `opponent_seed` for two players on equal terms, where the opponent has draws of its own in each trial."""
    return derive(matchup.policy_seed, "other")


def note_steps(matchup: Matchup, seat: int, episode: int, replies: Sequence[Reply]) -> list[Step]:
    """The steps of the note that the player in that seat wrote before `episode`."""
    place: dict[str, Any] = {**matchup.place, "seat": seat, "episode": episode, "phase": "reflect", "reward": 0.0}
    return [
        Step(**vars(reply), **place, turn=turn, anchor=f"{REFLECTION_ANCHOR}{turn or ''}")
        for turn, reply in enumerate(replies)
    ]


def _write_notes(sides: Iterable[tuple[Matchup, Side]], episode: int) -> list[Step]:
    """The steps of all notes. Each player writes its own in one batch."""
    batches, steps = defaultdict(list), []
    for matchup, side in sides:
        if side.memory and side.memory.spec.reflects:
            batches[side.player].append((matchup, side, side.memory.looking_back()))
    for player, batch in batches.items():
        seeds = [derive(side.seed, episode, "reflect") for _, side, _ in batch]
        with rested([player]):
            notes = player.write_notes([situation for _, _, situation in batch], seeds)
        for (matchup, side, _), replies in zip(batch, notes, strict=True):
            steps += note_steps(matchup, side.seat, episode, replies)
    return steps
