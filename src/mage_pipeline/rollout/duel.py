"""Trials between two players who both remember and reflect. Every episode is played, whoever wins."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from mage_pipeline.config import TrialConfig
from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.match import Match, Seat, play_out
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.reflection import reflect
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.seeds import derive
from mage_pipeline.tables import Episode, Matchup, Step


class Side:
    """A player with its view of the trials. All that it is asked runs inside `guard`."""

    def __init__(
        self,
        player: Player,
        settings: TrialConfig,
        matchups: Sequence[Matchup],
        guard: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.player, self.trials, self.guard = player, Trials(matchups), guard
        self.settings = settings.model_copy(update={"stop_on_success": False})

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        with self.guard():
            yield from self.player.act(turns)

    def reflect(self) -> list[Step]:
        with self.guard():
            notes = reflect(self.settings, self.player, self.trials) if self.settings.reflects else []
        self.trials.record(steps=notes)
        return notes

    def seats(self) -> list[Seat]:
        return [
            Seat(self, each.matchup.policy_seed, each.memory(self.settings))
            for each in self.trials.ongoing(self.settings)
        ]

    def record(self, matches: Sequence[Match]) -> list[Episode]:
        ongoing = self.trials.ongoing(self.settings)
        episodes = [match.episode(trial.matchup) for match, trial in zip(matches, ongoing, strict=True)]
        self.trials.record(episodes)
        return episodes


class Duel(NamedTuple):
    experiment: Experiment
    first: Side
    second: Side

    def play(self) -> list[list[Episode]]:
        """The next episode of every trial, as each side that has a seat saw it."""
        first, second = self.first, self.second
        seatings = zip(first.trials.ongoing(first.settings), first.seats(), second.seats(), strict=True)
        starting = (Match(self.experiment, *seating) for seating in seatings)
        matches = play_out(starting, [first, second], first.trials, self.experiment.settings.env)
        second.trials.record(failures=first.trials.failures)
        return [side.record(matches) for side in (first, second)[: self.experiment.game.seats]]


def from_the_other_seat(matchups: Sequence[Matchup]) -> list[Matchup]:
    return [replace(each, seat=1 - each.seat, policy_seed=derive(each.policy_seed, "other")) for each in matchups]
