"""One game in progress, and what each seat keeps of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mage_pipeline.envs import Move
from mage_pipeline.experiment import Experiment
from mage_pipeline.prompts import Memory, Situation
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.trial import Trial
from mage_pipeline.seeds import derive, episode_seed
from mage_pipeline.tables import Episode, Matchup, Reply, Step


@dataclass
class Seat:
    player: Player
    seed: int
    memory: tuple[Memory, ...] = ()
    turns: int = 0
    replies: list[tuple[Reply, str, float]] = field(default_factory=list)
    """Each with what the seat saw, and its score, before it."""


def play_out(matches: Sequence["Match"], players: Sequence[Player]) -> None:
    """Each player takes all of its waiting turns as one batch."""
    while matches := [match for match in matches if match.mover is not None]:
        for player in players:
            if waiting := [match for match in matches if match.mover is player]:
                for match, decision in zip(waiting, player.act([match.turn() for match in waiting]), strict=True):
                    match.apply(decision)


class Match:
    """The next episode of a trial. `own` sits in the trial's seat."""

    def __init__(self, experiment: Experiment, trial: Trial, own: Seat, other: Seat) -> None:
        self.settings, self.number = experiment.settings, len(trial.episodes)
        self.game = experiment.new_game(
            episode_seed(trial.matchup.world_seed, self.number if self.settings.trial.redeal else 0)
        )
        self.earlier = [list(map(Move, past.movers, past.actions)) for past in trial.episodes]
        self.seats = [own if seat == trial.matchup.seat else other for seat in range(self.game.seats)]
        self.moves: list[Move] = []
        self.retry = False
        self._advance()

    def _advance(self) -> None:
        self.to_move = self.game.to_move()
        self.out_of_turns = self.to_move is not None and self.seats[self.to_move].turns == self.settings.env.max_turns
        self.mover = None if self.to_move is None or self.out_of_turns else self.seats[self.to_move].player

    def turn(self) -> Turn:
        assert self.to_move is not None
        seat = self.seats[self.to_move]
        situation = Situation(
            episode=self.number,
            memory=seat.memory,
            observation=self.game.observe(self.to_move),
            actions=tuple(self.game.legal_actions()),
            retry=self.retry,
        )
        return Turn(self.game, situation, self.earlier, derive(seat.seed, self.number, "play", seat.turns))

    def apply(self, decision: Decision) -> None:
        assert self.to_move is not None
        seat = self.seats[self.to_move]
        if decision.reply:
            seat.replies.append((decision.reply, self.game.observe(self.to_move), self.game.score(self.to_move)))
        seat.turns += 1
        self.retry = decision.action is None
        if decision.action is not None:
            self.moves.append(Move(self.to_move, decision.action))
            self.game.step(decision.action)
        self._advance()

    def _final_score(self, seat: int) -> float:
        score = float(self.game.score(seat))
        if self.out_of_turns:
            score += self.game.forfeit_reward * (1 if self.to_move == seat else -1)
        return score

    def steps(self, matchup: Matchup) -> list[Step]:
        """Each is paid what came in before the next one, so that together they hold the episode's reward."""
        replies, scale = self.seats[matchup.seat].replies, self.settings.env.reward_scale or 1.0
        marks = [0.0, *(score for _, _, score in replies[1:]), self._final_score(matchup.seat)]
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
        game, seat = self.game, matchup.seat
        return Episode(
            **matchup.place,
            episode=self.number,
            reward=self._final_score(seat),
            success=self.to_move != seat if self.out_of_turns else bool(game.succeeded(seat)),
            recap=game.recap_unfinished(seat) if self.out_of_turns else game.recap(seat),
            fact="" if self.out_of_turns else game.fact(seat),
            movers=[move.seat for move in self.moves],
            actions=[move.action for move in self.moves],
        )
