"""One episode of every trial, with each player's turns taken as a batch."""

from collections.abc import Sequence
from dataclasses import replace

from mage_pipeline.envs import Move
from mage_pipeline.experiment import Experiment
from mage_pipeline.prompts import Situation
from mage_pipeline.rollout.chat_player import seat_opponent
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.seeds import derive, episode_seed
from mage_pipeline.tables import Episode, Step


def play_episode(experiment: Experiment, agent: Player, trials: Trials) -> tuple[list[Episode], list[Step]]:
    """The next episode of each trial that goes on, and the steps of the agent if it is a model."""
    ongoing = trials.ongoing(experiment.settings.trial)
    names = dict.fromkeys(trial.matchup.opponent for trial in ongoing)
    opponents = {name: seat_opponent(experiment, name, experiment.opponents[name]) for name in names}
    matches = [_Match(experiment, trial, agent, opponents[trial.matchup.opponent]) for trial in ongoing]
    live = matches
    while live := [match for match in live if match.mover is not None]:
        # Opponents go first, so that the agent's turns in both seats make one batch.
        for player in [*opponents.values(), agent]:
            if waiting := [match for match in live if match.mover is player]:
                for match, decision in zip(waiting, player.act([match.turn() for match in waiting]), strict=True):
                    match.apply(decision)
    return [match.episode() for match in matches], [step for match in matches for step in match.steps()]


class _Match:
    """One trial's game in progress."""

    def __init__(self, experiment: Experiment, trial: Trial, agent: Player, opponent: Player) -> None:
        self.settings, self.matchup, self.number = experiment.settings, trial.matchup, len(trial.episodes)
        self.game = experiment.new_game(
            episode_seed(self.matchup.world_seed, self.number if self.settings.trial.redeal else 0)
        )
        self.memory = trial.memory(self.settings.trial, before=self.number)
        self.earlier = [list(map(Move, past.movers, past.actions)) for past in trial.episodes]
        self.players = [agent if seat == self.matchup.seat else opponent for seat in range(self.game.seats)]
        self.turns = [0] * self.game.seats
        self.moves: list[Move] = []
        self.retry = False
        self._steps: list[Step] = []
        self._scores: list[float] = []
        """The agent's score before each of its steps."""
        self._advance()

    def _advance(self) -> None:
        self.seat = self.game.to_move()
        self.out_of_turns = self.seat is not None and self.turns[self.seat] == self.settings.env.max_turns
        self.mover = None if self.seat is None or self.out_of_turns else self.players[self.seat]

    def turn(self) -> Turn:
        assert self.seat is not None
        is_agent = self.seat == self.matchup.seat
        situation = Situation(
            episode=self.number,
            memory=self.memory if is_agent else (),
            observation=self.game.observe(self.seat),
            actions=tuple(self.game.legal_actions()),
            retry=self.retry,
        )
        # The opponent draws from the world's seed, which the whole group shares.
        origin = self.matchup.policy_seed if is_agent else self.matchup.world_seed
        return Turn(self.game, situation, self.earlier, derive(origin, self.number, "play", self.turns[self.seat]))

    def apply(self, decision: Decision) -> None:
        assert self.seat is not None
        if decision.reply and self.seat == self.matchup.seat:
            self._scores.append(self.game.score(self.seat))
            self._steps.append(
                Step(
                    **vars(decision.reply),
                    **self.matchup.place,
                    episode=self.number,
                    turn=self.turns[self.seat],
                    phase="play",
                    anchor=self.game.observe(self.seat),
                    reward=0.0,
                )
            )
        self.turns[self.seat] += 1
        self.retry = decision.action is None
        if decision.action is not None:
            self.moves.append(Move(self.seat, decision.action))
            self.game.step(decision.action)
        self._advance()

    def _final_score(self) -> float:
        score = float(self.game.score(self.matchup.seat))
        if self.out_of_turns:
            score += self.game.forfeit_reward * (1 if self.seat == self.matchup.seat else -1)
        return score

    def steps(self) -> Sequence[Step]:
        """Each is paid what came in before the next one, so that together they hold the episode's reward."""
        marks, scale = [0.0, *self._scores[1:], self._final_score()], self.settings.env.reward_scale or 1.0
        return [replace(step, reward=scale * (marks[n + 1] - marks[n])) for n, step in enumerate(self._steps)]

    def episode(self) -> Episode:
        game, seat = self.game, self.matchup.seat
        return Episode(
            **self.matchup.place,
            episode=self.number,
            reward=self._final_score(),
            success=self.seat != seat if self.out_of_turns else bool(game.succeeded(seat)),
            recap=game.recap_unfinished(seat) if self.out_of_turns else game.recap(seat),
            fact="" if self.out_of_turns else game.fact(seat),
            movers=[move.seat for move in self.moves],
            actions=[move.action for move in self.moves],
        )
