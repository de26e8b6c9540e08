"""One game in progress, and what each seat keeps of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import isfinite
from typing import NamedTuple

from mage_pipeline.envs import Environment, Move, Puzzle
from mage_pipeline.envs.base import ENDLESS, read_metrics
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.guard import Guard
from mage_pipeline.envs.seeds import derive, episode_seed
from mage_pipeline.envs.tools import Call, describe, run_tool, tools_of
from mage_pipeline.errors import InputError
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.prompts import PastEpisode, Situation
from mage_pipeline.storage.tables import Episode, Failure, Matchup, Reply, Step, as_exchange

_MOST_INVALID = 10
"""So many invalid replies in a row forfeit a game that has no limit on turns."""


class _Position(NamedTuple):
    """Where a seat stood as it replied."""

    anchor: str
    score: float
    forced: bool


@dataclass
class Seat:
    player: Player
    seed: int
    memory: tuple[PastEpisode, ...] = ()
    turns: int = 0
    invalid_in_a_row: int = 0
    calls: tuple[Call, ...] = ()
    """Its calls of tools in the present turn."""
    replies: list[Reply] = field(default_factory=list)
    positions: list[_Position] = field(default_factory=list)


class _Ending(NamedTuple):
    reward: float
    success: bool | None
    recap: str
    fact: str
    metrics: dict[str, float] | None = None


class Match:
    """The next episode of a trial. `own` sits in the matchup's seat. All calls into the game are guarded."""

    def __init__(self, game: Game, matchup: Matchup, earlier: Sequence[Sequence[Move]], own: Seat, other: Seat) -> None:
        self.config, self.matchup, self.number, self.earlier = game.config, matchup, len(earlier), earlier
        self.seats = [own if seat == matchup.seat else other for seat in range(game.environment.seats)]
        self.moves: list[Move] = []
        self._endings: list[_Ending] = []
        self._guard = Guard(game.config.timeout)
        game.prepare_data()  # It may take longer than a move is allowed to.
        self._guard.call(partial(self._start, game))

    @property
    def mover(self) -> Player | None:
        return None if self._endings or self._guard.traceback else self.seats[self.to_move].player

    @property
    def failure(self) -> Failure | None:
        if not self._guard.traceback:
            return None
        matchup, culprit = self.matchup, self.to_move if self._guard.by_player else None
        replies = enumerate(self.seats[matchup.seat].replies)
        said = [as_exchange(reply, self.number, turn, "play") for turn, reply in replies]
        return Failure(matchup.trial, matchup.opponent, self.number, culprit, self._guard.traceback, matchup.seat, said)

    def apply(self, decision: Decision) -> None:
        if decision.reply:  # It is kept even if the game has failed to read it.
            self.seats[self.to_move].replies.append(decision.reply)
        if decision.call:  # A tool has a time limit of its own, and its errors go to the player.
            self.seats[self.to_move].calls += (run_tool(tools_of(self.game), decision.call, self.game.tool_timeout),)
        self._guard.call(partial(self._apply, decision))

    def _start(self, game: Game) -> None:
        seed = episode_seed(self.matchup.world_seed, self.number if game.redeal else 0)
        self.game = game.start(seed, self.matchup.opponent if len(self.seats) == 1 else None)
        self._advance(retry=False)

    def _apply(self, decision: Decision) -> None:
        seat = self.seats[self.to_move]
        if decision.reply:
            has_own = type(self.game).anchor is not Environment.anchor
            anchor = _text(self.game.anchor(self.to_move)) if has_own else self.turn.situation.observation
            anchor += "".join(f"\n{call.result}" for call in self.turn.situation.calls)
            seat.positions.append(_Position(anchor, self._score(self.to_move), len(self.turn.situation.actions) == 1))
        if decision.call:
            self._advance(retry=self.turn.situation.retry)
            return
        seat.turns, seat.calls = seat.turns + 1, ()
        seat.invalid_in_a_row = seat.invalid_in_a_row + 1 if decision.action is None else 0
        if decision.action is not None:
            self.moves.append(Move(self.to_move, _text(decision.action)))
            self.game.step(decision.action)
        self._advance(retry=decision.action is None)

    def _advance(self, retry: bool) -> None:
        to_move = self.game.to_move()
        if to_move is None or self._has_run_out(self.seats[to_move]):
            self._out_of_turns = None if to_move is None or self._is_truncated(to_move) else to_move
            self._endings = [self._ending(seat, self._out_of_turns) for seat in range(len(self.seats))]
            return
        self.to_move, seat = to_move, self.seats[to_move]
        actions = tuple(map(_text, self.game.legal_actions()))
        observation = _text(self.game.observe(to_move)) if seat.player.observes else ""
        situation = Situation(self.number, seat.memory, observation, actions, retry)
        if seat.player.observes and (tools := tools_of(self.game)):
            may_call = len(seat.calls) < self.game.max_tool_calls
            situation = situation._replace(
                tools=tuple(map(describe, tools.values())), calls=seat.calls, may_call=may_call
            )
        seed = derive(seat.seed, self.number, "play", seat.turns, *["call"] * len(seat.calls))
        last = seat.replies[-1] if seat.replies else None
        self.turn = Turn(self.game, situation, self.earlier, seed, self._guard, seat.seed, last)

    def _has_run_out(self, seat: Seat) -> bool:
        if self.config.max_turns:
            return seat.turns == self.config.max_turns
        if seat.turns - seat.invalid_in_a_row >= ENDLESS:
            raise InputError(f"env.max_turns: the game had not ended after {ENDLESS:,} turns. Give it a limit.")
        return seat.invalid_in_a_row == _MOST_INVALID

    def _is_truncated(self, seat: int) -> bool:
        return self.game.truncates and sum(move.seat == seat for move in self.moves) == self.seats[seat].turns

    def _ending(self, seat: int, out_of_turns: int | None) -> _Ending:
        game, score = self.game, self._score(seat)
        if out_of_turns is None:
            recap, fact = _text(game.recap(seat)), _text(game.fact(seat))
            success = bool(game.succeeded(seat)) if game.has_success else None
            return _Ending(score, success, recap, fact, read_metrics(game, seat) or None)
        score += game.forfeit_reward * (1 if out_of_turns == seat else -1)
        fact = game.fact(seat) if isinstance(game, Puzzle) else ""
        success = out_of_turns != seat if game.has_success else None
        return _Ending(score, success, _text(game.recap_unfinished(seat)), _text(fact))

    def _score(self, seat: int) -> float:
        if not isfinite(score := float(self.game.score(seat))):
            raise ValueError(f"the game's score is {score}.")
        return score

    def steps(self) -> list[Step]:
        """The agent's steps. Each is paid what came in before the next, so they add up to the episode's reward."""
        matchup = self.matchup
        own, scale = self.seats[matchup.seat], self.config.reward_scale or 1.0
        marks = [0.0, *(position.score for position in own.positions[1:]), self._endings[matchup.seat].reward]
        return [
            Step(
                **vars(reply),
                **matchup.place,
                episode=self.number,
                turn=turn,
                phase="play",
                anchor=position.anchor,
                reward=scale * (marks[turn + 1] - marks[turn]),
                forced=position.forced,
            )
            for turn, (reply, position) in enumerate(zip(own.replies, own.positions, strict=True))
        ]

    def episode(self, seat: int) -> Episode:
        """The finished episode, as that seat saw it."""
        return Episode(
            **replace(self.matchup, seat=seat).place,
            episode=self.number,
            **self._endings[seat]._asdict(),
            movers=[move.seat for move in self.moves],
            actions=[move.action for move in self.moves],
            other_reward=self._endings[1 - seat].reward if len(self.seats) == 2 else None,
            out_of_turns=self._out_of_turns,
        )


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the game gave {value!r:.80} where a text belongs.")
    return value
