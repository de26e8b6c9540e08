"""One episode of one trial, from its first turn to its rewards."""

from collections.abc import Generator, Sequence
from itertools import pairwise
from math import isfinite

from mage_pipeline.core.types import Decision, Episode, Failure, Seat, Step, Trial, Turn
from mage_pipeline.envs import Environment, Move
from mage_pipeline.envs.base import ENDLESS, Puzzle, read_metrics
from mage_pipeline.envs.guard import Guard
from mage_pipeline.envs.seeds import derive, episode_seed
from mage_pipeline.errors import InputError
from mage_pipeline.prompts import Situation

_MOST_INVALID = 10
"""So many invalid replies in a row forfeit a game that has no limit on turns."""


class _Side:
    """What a seat has done in this episode."""

    def __init__(self, seat: Seat, episode: int) -> None:
        self.seat, self.memory = seat, seat.memory.shown(episode)
        self.turns = self.invalid_in_a_row = 0
        self.steps: list[Step] = []
        self.scores: list[float] = []
        """Its score as it took each step."""
        self.episode: Episode | None = None


class Match:
    """It waits at each `turn` for a decision. All calls into the game are guarded, so a failure costs one trial."""

    def __init__(self, trial: Trial, episode: int) -> None:
        self.trial, self.episode, self.moves = trial, episode, list[Move]()
        self._sides = [_Side(seat, episode) for seat in trial.seats]
        self._guard, self._game_loop = Guard(trial.game.config.timeout), self._play()
        trial.game.prepare_data()  # It may take longer than a move is allowed to.
        self.turn = self._guard.call(next, self._game_loop)

    def apply(self, decision: Decision) -> None:
        if decision.step:  # It is kept even if the game has failed to read it.
            self.trial.place(decision.step, self.mover.seat, "play", len(self.mover.steps))
            self.mover.steps.append(decision.step)
        self.turn = self._guard.call(self._game_loop.send, decision)

    def _play(self) -> Generator[Turn | None, Decision, None]:
        trial = self.trial
        seed = episode_seed(trial.matchup.world_seed, self.episode if trial.game.redeal else 0)
        game = trial.game.start(seed, trial.matchup.opponent if len(self._sides) == 1 else None)
        while (seat := game.to_move()) is not None and not self._has_run_out(self._sides[seat]):
            self.mover = side = self._sides[seat]
            turn: Turn | None = self._new_turn(game, side)
            while turn:
                decision = yield turn
                if decision.step:
                    self._note_position(game, turn, decision.step)
                turn = decision.again
            side.turns += 1
            if decision.action is None:
                side.invalid_in_a_row += 1
            else:
                side.invalid_in_a_row = 0
                self.moves.append(Move(seat, _text(decision.action)))
                game.step(decision.action)
        self._end(game, out_of_turns=None if seat is None or self._is_truncated(game, seat) else seat)
        yield None

    def _new_turn(self, game: Environment, side: _Side) -> Turn:
        seat, actions = side.seat, tuple(map(_text, game.legal_actions()))
        observation = _text(game.observe(seat.number)) if seat.player.observes else ""
        situation = Situation(self.episode, side.memory, observation, actions, side.invalid_in_a_row > 0)
        seed, last = derive(seat.seed, self.episode, "play", side.turns), side.steps[-1] if side.steps else None
        return Turn(game, situation, self.trial.moves, seed, self._guard, seat.seed, last)

    def _note_position(self, game: Environment, turn: Turn, step: Step) -> None:
        has_own = type(game).anchor is not Environment.anchor
        # A player may have learned more than the game shows, and has then begun the anchor with that.
        step.anchor = (_text(game.anchor(step.seat)) if has_own else turn.situation.observation) + step.anchor
        step.forced = len(turn.situation.actions) == 1
        self.mover.scores.append(_score(game, step.seat))

    def _has_run_out(self, side: _Side) -> bool:
        if limit := self.trial.game.config.max_turns:
            return side.turns == limit
        if side.turns - side.invalid_in_a_row >= ENDLESS:
            raise InputError(f"env.max_turns: the game had not ended after {ENDLESS:,} turns. Give it a limit.")
        return side.invalid_in_a_row == _MOST_INVALID

    def _is_truncated(self, game: Environment, seat: int) -> bool:
        return game.truncates and sum(move.seat == seat for move in self.moves) == self._sides[seat].turns

    def _end(self, game: Environment, out_of_turns: int | None) -> None:
        rewards = [_score(game, seat) for seat in range(len(self._sides))]
        if out_of_turns is not None:
            rewards = [
                own + game.forfeit_reward * (1 if seat == out_of_turns else -1) for seat, own in enumerate(rewards)
            ]
        scale = self.trial.game.config.reward_scale or 1.0
        for side, reward in zip(self._sides, rewards, strict=True):
            # A step is paid what came in before the next, so a seat's steps add up to its reward.
            for step, (before, after) in zip(side.steps, pairwise([0.0, *side.scores[1:], reward]), strict=False):
                step.reward = scale * (after - before)
            if side.seat is self.trial.agent or side.seat.player.spec:
                side.episode = self._record(game, side.seat.number, rewards, out_of_turns)

    def _record(self, game: Environment, seat: int, rewards: Sequence[float], out_of_turns: int | None) -> Episode:
        if out_of_turns is None:
            recap, fact, metrics = game.recap(seat), game.fact(seat), read_metrics(game, seat)
            success = bool(game.succeeded(seat)) if game.has_success else None
        else:
            recap, fact, metrics = game.recap_unfinished(seat), game.fact(seat) if isinstance(game, Puzzle) else "", {}
            success = out_of_turns != seat if game.has_success else None
        matchup = self.trial.matchup
        other = self.trial.opponent if seat == self.trial.agent.number else self.trial.agent
        return Episode(
            *(matchup.group, matchup.trial, matchup.opponent, seat, self.episode),
            *(rewards[seat], success, _text(recap), _text(fact)),
            movers=[move.seat for move in self.moves],
            actions=[move.action for move in self.moves],
            other_reward=rewards[1 - seat] if len(rewards) == 2 else None,
            out_of_turns=out_of_turns,
            metrics=metrics or None,
            hidden={option: str(value) for option, value in other.player.hidden(other.seed).items()} or None,
        )

    @property
    def failure(self) -> Failure | None:
        if not self._guard.traceback:
            return None
        return Failure(self.episode, self.mover.seat.number if self._guard.by_player else None, self._guard.traceback)

    def finish(self) -> None:
        """Add the episode to its trial."""
        self.trial.failure = self.failure
        for side in self._sides:
            side.seat.add_steps(side.steps)
            if side.episode and not self.trial.failure:
                side.seat.add_episode(side.episode)
        self.trial.moves.append(self.moves)
        self._game_loop.close()


def _score(game: Environment, seat: int) -> float:
    if not isfinite(score := float(game.score(seat))):
        raise ValueError(f"the game's score is {score}.")
    return score


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"the game gave {value!r:.80} where a text belongs.")
    return value
