"""Results by opponent, seat and episode, and paired differences between agents, with 95% intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.config import Settings
from mage_pipeline.config.sections import ALL
from mage_pipeline.core.types import Episode, Split, Trial, episodes_of, steps_of
from mage_pipeline.evaluation.behaviour import COLLAPSED, Tallies, strongest_habit
from mage_pipeline.evaluation.hidden import by_hidden_values
from mage_pipeline.evaluation.intervals import Estimate, Span, means_of, span_of, span_of_difference, weighted_sum
from mage_pipeline.evaluation.notes import describe_notes
from mage_pipeline.storage.files import FORMAT
from mage_pipeline.storage.parquet import Count, Share, Table

Values = NDArray[Any]
SUBGROUPS = {"others": False, "apart": True}
"""The two subgroups of a split, each with the value of `apart` that its opponents have."""
_SHARE = (0.0, 1.0)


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


RESULTS = Table("results", Result, ["split", "opponent", "episode", "seat", "game"])


class Subset(NamedTuple):
    """The trials behind a row of results."""

    split: Split
    opponent: str
    seat: int | None
    strata: Sequence[tuple[float, list[int]]]
    """The weight and the trials of each opponent in each seat."""

    def mean(self, by_trial: Values, span: Span) -> Estimate:
        return self.means(by_trial[None], [span])[0]

    def means(self, table: Values, spans: Sequence[Span]) -> list[Estimate]:
        """The mean of each row of a [figure, trial] table. A call to NumPy for each figure would take much longer."""
        weights = [weight for weight, _ in self.strata]
        size = 1 / sum(weight**2 / len(trials) for weight, trials in self.strata)
        by_figure = zip(*(means_of(table[:, trials]) for _, trials in self.strata), strict=True)
        return [
            weighted_sum(zip(weights, parts, strict=True)).hedged(size, span)
            for parts, span in zip(by_figure, spans, strict=True)
        ]


class Outcomes:
    """An agent's trials, in an order that is the same for every agent that played them."""

    def __init__(self, settings: Settings, episodes: Iterable[Episode]) -> None:
        self.settings, self._trials = settings, whole_trials(episodes, settings.evaluation_episodes)
        trials = list(self._trials.values())
        played = list(chain.from_iterable(trials))

        def table(values: list[Any]) -> Values:
            return np.reshape(values, (len(trials), -1)).T

        self.rewards = table([float(episode.reward) for episode in played])
        """The rewards as [episode, trial]."""
        self.wins = table([bool(episode.success) for episode in played])
        self._has_success = any(episode.success is not None for episode in played)
        self._draws = table([episode.drawn for episode in played])
        self._forfeits = table([episode.out_of_turns is not None for episode in played])
        # What the opponents earned also shows how far the game's rewards reach.
        others = [episode.other_reward for episode in played if episode.other_reward is not None]
        self.span = span_of(np.concatenate([self.rewards.ravel(), others, settings.env.reward_range or ()]))
        self._seats = sorted({trial[0].seat for trial in trials})
        self._by_opponent: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (first, *_) in enumerate(trials):
            self._by_opponent[first.opponent][first.seat].append(index)

    def subsets(self, seat: int | None = None) -> Iterator[Subset]:
        """Each split's `all`, and then its opponents."""
        for split in get_args(Split):
            pool = self.settings.population.pool(split)
            yield from self._subset(split, ALL, {entry.name: entry.weight for entry in pool}, seat)
            for entry in pool:
                yield from self._subset(split, entry.name, {entry.name: 1.0}, seat)

    def subgroups(self) -> Iterator[Subset]:
        """For each split that sets some opponents apart: the others together, and then those."""
        for split in get_args(Split):
            pool = self.settings.population.pool(split)
            if len({entry.apart for entry in pool}) < 2:
                continue
            for name, apart in SUBGROUPS.items():
                weights = {entry.name: entry.weight for entry in pool if entry.apart == apart}
                yield from self._subset(split, name, weights)

    def _subset(self, split: Split, name: str, weights: dict[str, float], seat: int | None = None) -> Iterator[Subset]:
        """Yields the subset of those opponents' trials, unless there are too few for an interval."""
        total = sum(weights.values())
        strata = [
            (weight / total * share, trials)
            for opponent, weight in weights.items()
            if weight
            for share, trials in self._by_seat(opponent, seat)
        ]
        if strata and all(len(trials) > 1 for _, trials in strata):
            yield Subset(split, name, seat, strata)

    def _by_seat(self, opponent: str, only: int | None) -> list[tuple[float, list[int]]]:
        parts = [part for seat, part in sorted(self._by_opponent[opponent].items()) if only in (None, seat)]
        met = sorted(chain.from_iterable(parts))
        return [(len(part) / len(met), part) for part in parts] if min(map(len, parts), default=0) > 1 else [(1.0, met)]

    def results(self) -> list[Result]:
        return self._results(subset for seat in (None, *self._seats) for subset in self.subsets(seat))

    def summary(self) -> dict[str, Any]:
        """What summary.json holds of these trials."""
        results = self.results()
        return {
            "format": FORMAT,
            "results": [_row(result) for result in results if result.seat is None],
            "by_seat": [_row(result) for result in results if result.seat is not None],
            "subgroups": [_row(result) for result in self._results(self.subgroups())],
        }

    def _results(self, subsets: Iterable[Subset]) -> list[Result]:
        episodes = len(self.rewards)
        shares = {
            "success": self.wins,
            "draw": self._draws,
            "loss": ~self.wins & ~self._draws,
            "pass_at_k": np.logical_or.accumulate(self.wins),
        }
        shares = shares if self._has_success else {}
        table = np.concatenate([self.rewards, self.rewards - self.rewards[0], self._forfeits, *shares.values()])
        spans = [self.span] * episodes + [(0, 0)] + [span_of_difference(self.span)] * (episodes - 1)
        spans += [_SHARE] * (len(table) - len(spans))
        results = []
        for subset in subsets:
            means, count = subset.means(table, spans), sum(len(trials) for _, trials in subset.strata)
            for episode in range(episodes):
                reward, gain, forfeit, *others = means[episode::episodes]
                figures: dict[str, Any] = reward.interval().named("reward") | gain.interval().named("gain")
                for name, share in zip(shares, others, strict=True):
                    figures |= share.interval().within(_SHARE).named(name)
                figures |= {"split": subset.split, "opponent": subset.opponent, "seat": subset.seat}
                results.append(Result(episode=episode, trials=count, forfeit=min(forfeit.mean, 1.0), **figures))
        return results

    def lead_over(self, other: "Outcomes") -> list[dict[str, Any]]:
        """This agent's reward less the other's on the same trials, by split, opponent and episode."""
        own, other = in_common([self, other])
        leads, span = own.rewards - other.rewards, span_of_difference(own.span, other.span)
        return [
            {"split": subset.split, "opponent": subset.opponent, "episode": episode}
            | lead.interval().named("difference")
            for subset in own.subsets()
            for episode, lead in enumerate(subset.means(leads, [span] * len(leads)))
        ]


def whole_trials(episodes: Iterable[Episode], length: int) -> dict[tuple[str, int], list[Episode]]:
    """`length` episodes for each opponent and trial.

    A trial that has stopped keeps its last result. Dropping it would leave only the hard ones in later episodes.
    """
    by_trial: dict[tuple[str, int], list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: (episode.opponent, episode.trial, episode.episode)):
        by_trial[episode.opponent, episode.trial].append(episode)
    return {key: trial + trial[-1:] * (length - len(trial)) for key, trial in by_trial.items()}


def _row(result: Result) -> dict[str, Any]:
    """A summary is of one game, so its rows need not name it."""
    return {name: value for name, value in vars(result).items() if name != "game"}


def score(settings: Settings, trials: Sequence[Trial], reference: Sequence[Trial]) -> dict[str, Any]:
    """The summary of an agent's trials, with the `lead` that the reference agent has over it."""
    own, other = (Outcomes(settings, episodes_of(batch)) for batch in (trials, reference))
    habit = strongest_habit(steps_of(trials))
    by_split = {split: [trial for trial in trials if trial.matchup.split == split] for split in get_args(Split)}
    return own.summary() | {
        "notes": {split: notes for split, played in by_split.items() if (notes := describe_notes(played))},
        "behaviour": list(_behaviour(settings, episodes_of(trials))),
        "hidden": by_hidden_values(whole_trials(episodes_of(trials), settings.evaluation_episodes).values()),
        "tokens": sum(
            step.billed_tokens or len(step.prompt_ids) + step.reply_tokens for t in trials for step in t.agent.steps
        ),
        "collapse": habit._asdict() if habit and habit.share >= COLLAPSED else None,
        "lead": other.lead_over(own),
    }


def _behaviour(settings: Settings, episodes: Sequence[Episode]) -> Iterator[dict[str, Any]]:
    """Actions and the game's metrics by split, opponent and episode. `all` weighs the opponents as the pool does."""
    tallies, trials = Tallies(episodes), Counter(episode.opponent for episode in episodes if episode.episode == 0)
    for split in get_args(Split):
        pool = [entry for entry in settings.population.pool(split) if trials[entry.name]]
        groups = {ALL: {entry.name: entry.weight / trials[entry.name] for entry in pool if entry.weight}}
        for opponent, weights in (groups | {entry.name: {entry.name: 1} for entry in pool}).items():
            for number, behaviour in tallies.by_episode(weights).items():
                yield {"split": split, "opponent": opponent, "episode": number, **behaviour._asdict()}


def in_common(agents: Sequence[Outcomes]) -> list[Outcomes]:
    """The agents' outcomes without the trials that failed for any of them."""
    shared = set.intersection(*({*agent._trials} for agent in agents))
    return [
        agent
        if len(agent._trials) == len(shared)
        else Outcomes(agent.settings, chain.from_iterable(agent._trials[key] for key in shared))
        for agent in agents
    ]
