"""One game in progress, and what each seat keeps of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from typing import NamedTuple

from mage_pipeline.config import EnvConfig
from mage_pipeline.envs import Move, Puzzle
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.prompts import Memory, Situation
from mage_pipeline.rollout.faults import Guard, check_failures
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.seeds import derive, episode_seed
from mage_pipeline.tables import Episode, Failure, Matchup, Reply, Step

ENDLESS = 2000
"""Turns of one seat, after which a game with no limit is taken never to end."""
_MOST_INVALID = 10
"""Invalid replies in a row that forfeit a game with no limit."""


@dataclass
class Seat:
    player: Player
    seed: int
    memory: tuple[Memory, ...] = ()
    turns: int = 0
    invalid_in_a_row: int = 0
    replies: list[tuple[Reply, str, float]] = field(default_factory=list)
    """Each with what the seat saw, and its score, before it."""


class _Ending(NamedTuple):
    reward: float
    success: bool
    recap: str
    fact: str


def play_out(
    matches: Iterable["Match"], players: Sequence[Player], trials: Trials, settings: EnvConfig
) -> list["Match"]:
    """Returns those that finished, and records the others in `trials`. A player's waiting turns make one batch."""

    def settle(match: Match) -> None:
        if failure := match.failure:
            trials.record(failures=[failure])
            check_failures(trials.failures, trials.out_of, settings)  # At once, since each hang takes long.

    started = []
    for match in matches:
        settle(match)
        started.append(match)
    live = started
    while live := [match for match in live if match.mover is not None]:
        for player in players:
            if waiting := [match for match in live if match.mover is player]:
                for match, decision in zip(waiting, player.act([match.turn for match in waiting]), strict=True):
                    match.apply(decision)
                    settle(match)
    return [match for match in started if not match.failure]


class Match:
    """The next episode of a trial. `own` sits in the trial's seat. All calls into the game are guarded."""

    def __init__(self, experiment: Experiment, trial: Trial, own: Seat, other: Seat) -> None:
        self.settings, self.matchup, self.number = experiment.settings, trial.matchup, len(trial.episodes)
        self.earlier = [list(map(Move, past.movers, past.actions)) for past in trial.episodes]
        self.seats = [own if seat == trial.matchup.seat else other for seat in range(experiment.game.seats)]
        self.moves: list[Move] = []
        self._endings: list[_Ending] = []
        self._guard = Guard(self.settings.env.timeout)
        experiment.prepare_data()  # It may take longer than a move is allowed to.
        self._guard.call(partial(self._start, experiment))

    @property
    def mover(self) -> Player | None:
        return None if self._endings or self._guard.traceback else self.seats[self.to_move].player

    @property
    def failure(self) -> Failure | None:
        if not self._guard.traceback:
            return None
        culprit = self.to_move if self._guard.by_player else None
        return Failure(self.matchup.trial, self.matchup.opponent, self.number, culprit, self._guard.traceback)

    def apply(self, decision: Decision) -> None:
        self._guard.call(partial(self._apply, decision))

    def _start(self, experiment: Experiment) -> None:
        seed = episode_seed(self.matchup.world_seed, self.number if self.settings.trial.redeal else 0)
        self.game = experiment.new_game(seed, self.matchup.opponent if experiment.game.seats == 1 else None)
        self._advance(retry=False)

    def _apply(self, decision: Decision) -> None:
        seat = self.seats[self.to_move]
        if decision.reply:
            seat.replies.append((decision.reply, _text(self.game.anchor(self.to_move)), self._score(self.to_move)))
        seat.turns += 1
        seat.invalid_in_a_row = seat.invalid_in_a_row + 1 if decision.action is None else 0
        if decision.action is not None:
            self.moves.append(Move(self.to_move, _text(decision.action)))
            self.game.step(decision.action)
        self._advance(retry=decision.action is None)

    def _advance(self, retry: bool) -> None:
        to_move = self.game.to_move()
        if to_move is None or self._has_run_out(self.seats[to_move]):
            self._out_of_turns = to_move
            self._endings = [self._ending(seat, to_move) for seat in range(len(self.seats))]
            return
        self.to_move, seat = to_move, self.seats[to_move]
        actions = tuple(map(_text, self.game.legal_actions()))
        situation = Situation(self.number, seat.memory, _text(self.game.observe(to_move)), actions, retry)
        seed = derive(seat.seed, self.number, "play", seat.turns)
        self.turn = Turn(self.game, situation, self.earlier, seed, self._guard, seat.seed)

    def _has_run_out(self, seat: Seat) -> bool:
        if self.settings.env.max_turns:
            return seat.turns == self.settings.env.max_turns
        if seat.turns - seat.invalid_in_a_row >= ENDLESS:
            raise InputError(f"env.max_turns: the game had not ended after {ENDLESS:,} turns. Give it a limit.")
        return seat.invalid_in_a_row == _MOST_INVALID

    def _ending(self, seat: int, out_of_turns: int | None) -> _Ending:
        game, score = self.game, self._score(seat)
        if out_of_turns is None:
            return _Ending(score, bool(game.succeeded(seat)), _text(game.recap(seat)), _text(game.fact(seat)))
        score += game.forfeit_reward * (1 if out_of_turns == seat else -1)
        fact = game.fact(seat) if isinstance(game, Puzzle) else ""
        return _Ending(score, out_of_turns != seat, _text(game.recap_unfinished(seat)), _text(fact))

    def _score(self, seat: int) -> float:
        if not isfinite(score := float(self.game.score(seat))):
            raise ValueError(f"the game's score is {score}.")
        return score

    def steps(self, matchup: Matchup) -> list[Step]:
        """Each is paid what came in before the next one, so that together they hold the episode's reward."""
        replies, scale = self.seats[matchup.seat].replies, self.settings.env.reward_scale or 1.0
        marks = [0.0, *(score for _, _, score in replies[1:]), self._endings[matchup.seat].reward]
        return [
            Step(
                **vars(reply),
                **matchup.place,
                episode=self.number,
                turn=turn,
                phase="play",
                anchor=seen,
                reward=scale * (marks[turn + 1] - marks[turn]),
            )
            for turn, (reply, seen, _) in enumerate(replies)
        ]

    def episode(self, matchup: Matchup) -> Episode:
        return Episode(
            **matchup.place,
            episode=self.number,
            **self._endings[matchup.seat]._asdict(),
            movers=[move.seat for move in self.moves],
            actions=[move.action for move in self.moves],
            other_reward=self._endings[1 - matchup.seat].reward if len(self.seats) == 2 else None,
            out_of_turns=self._out_of_turns,
        )


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the game gave {value!r:.80} where a text belongs.")
    return value
