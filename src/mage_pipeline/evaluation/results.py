"""Results by opponent, seat and episode, and paired differences between agents, with 95% intervals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.config import Settings
from mage_pipeline.evaluation.intervals import Estimate, mean_of, share_of, weighted_sum
from mage_pipeline.files import FORMAT
from mage_pipeline.pools import ALL
from mage_pipeline.tables import Difference, Episode, Result, Split

Values = NDArray[Any]


class Subset(NamedTuple):
    """The trials behind a row of results."""

    split: Split
    opponent: str
    seat: int | None
    strata: Sequence[tuple[float, NDArray[np.intp]]]
    """The weight and the trials of each opponent in each seat."""

    def mean(self, by_trial: Values) -> Estimate:
        return weighted_sum((weight, mean_of(by_trial[trials])) for weight, trials in self.strata)


class Outcomes:
    """An agent's trials, in an order that is the same for every agent that played them."""

    def __init__(self, settings: Settings, episodes: Iterable[Episode]) -> None:
        self.settings, length = settings, settings.evaluation_episodes
        by_trial: dict[tuple[str, int], list[Episode]] = defaultdict(list)
        for episode in sorted(episodes, key=lambda episode: (episode.opponent, episode.trial, episode.episode)):
            by_trial[episode.opponent, episode.trial].append(episode)
        # A trial that has stopped keeps its last result. Dropping it would leave only the hard ones in later episodes.
        trials = [trial + trial[-1:] * (length - len(trial)) for trial in by_trial.values()]
        self.rewards = np.array([[episode.reward for episode in trial] for trial in trials], float).T
        """[episode, trial]"""
        self.wins = np.array([[episode.success for episode in trial] for trial in trials]).T
        self._trials = dict(by_trial)
        self._opponents = np.array([trial[0].opponent for trial in trials])
        self._seats = np.array([trial[0].seat for trial in trials])

    def subsets(self, seat: int | None = None) -> Iterator[Subset]:
        """Each split's `all`, and then its opponents. One trial gives no interval, and so no subset."""
        for split in get_args(Split):
            pool = self.settings.population.pool(split)
            counted = {each.name: each.weight for each in pool if each.counts}
            for name, weights in {ALL: counted, **{each.name: {each.name: 1.0} for each in pool}}.items():
                strata = [
                    (weight / sum(weights.values()) * share, trials)
                    for opponent, weight in weights.items()
                    for share, trials in self._by_seat(opponent, seat)
                ]
                if strata and all(len(trials) > 1 for _, trials in strata):
                    yield Subset(split, name, seat, strata)

    def _by_seat(self, opponent: str, only: int | None) -> list[tuple[float, NDArray[np.intp]]]:
        met = np.flatnonzero((self._opponents == opponent) & (only is None or self._seats == only))
        parts = [met[self._seats[met] == seat] for seat in np.unique(self._seats[met])]
        return [(len(part) / len(met), part) for part in parts] if min(map(len, parts), default=0) > 1 else [(1.0, met)]

    def results(self) -> list[Result]:
        seats = [None, *np.unique(self._seats).tolist()]
        subsets = [subset for seat in seats for subset in self.subsets(seat)]
        return [self._result(subset, episode) for subset in subsets for episode in range(len(self.rewards))]

    def _result(self, subset: Subset, episode: int) -> Result:
        reward, won = self.rewards[episode], self.wins[episode]
        events = {
            "success": won,
            "draw": ~won & (reward == 0),
            "loss": ~won & (reward != 0),
            "pass_at_k": self.wins[: episode + 1].any(0),
        }
        figures: dict[str, Any] = subset.mean(reward).interval().named("reward")
        figures |= subset.mean(reward - self.rewards[0]).interval().named("gain")
        for name, happened in events.items():
            figures |= share_of([(weight, happened[trials]) for weight, trials in subset.strata]).named(name)
        count = sum(len(trials) for _, trials in subset.strata)
        return Result(subset.split, subset.opponent, episode, count, seat=subset.seat, **figures)

    def lead_over(self, other: "Outcomes") -> list[Difference]:
        own, other = in_common([self, other])
        return [
            Difference(subset.split, subset.opponent, episode, *subset.mean(lead).interval())
            for subset in own.subsets()
            for episode, lead in enumerate(own.rewards - other.rewards)
        ]


def in_common(agents: Sequence[Outcomes]) -> list[Outcomes]:
    """Without the trials that failed for any of them."""
    shared = set.intersection(*({*each._trials} for each in agents))
    return [
        each
        if len(each._trials) == len(shared)
        else Outcomes(each.settings, chain.from_iterable(each._trials[key] for key in shared))
        for each in agents
    ]


def as_summary(results: Sequence[Result], **extras: Any) -> dict[str, Any]:
    """What summary.json holds."""
    return {
        "format": FORMAT,
        "results": [vars(result) for result in results if result.seat is None],
        "by_seat": [vars(result) for result in results if result.seat is not None],
        **extras,
    }
