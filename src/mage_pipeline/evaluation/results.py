"""Reward by opponent and episode, with 95% intervals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mage_pipeline.experiment import ALL, Experiment
from mage_pipeline.files import FORMAT
from mage_pipeline.tables import Episode, Result, Split

_Trial = list[Episode]


def summarise(experiment: Experiment, episodes: Iterable[Episode]) -> list[Result]:
    trials: dict[str, dict[int, _Trial]] = defaultdict(lambda: defaultdict(list))
    for episode in sorted(episodes, key=lambda episode: episode.episode):
        trials[episode.opponent][episode.trial].append(episode)

    results: list[Result] = []
    length = experiment.evaluation_episodes
    for split in ("train", "heldout"):
        pool = experiment.pool(split)
        if counted := [opponent for opponent in pool if opponent.name not in experiment.set_apart]:
            strata = [(opponent.weight, list(trials[opponent.name].values())) for opponent in counted]
            results += _by_episode(split, ALL, strata, length)
        for opponent in pool:
            results += _by_episode(split, opponent.name, [(1.0, list(trials[opponent.name].values()))], length)
    return results


def as_summary(results: Iterable[Result]) -> dict[str, Any]:
    """What summary.json holds."""
    return {"format": FORMAT, "results": [vars(result) for result in results]}


def _by_episode(split: Split, name: str, strata: Sequence[tuple[float, list[_Trial]]], length: int) -> Iterator[Result]:
    """The weighted mean over opponents, with Student's interval for a stratified sample."""
    weights = np.array([weight for weight, _ in strata]) / sum(weight for weight, _ in strata)
    counts = np.array([len(trials) for _, trials in strata])
    for episode in range(length):
        outcomes = [np.array([_outcome(trial[: episode + 1]) for trial in trials]) for _, trials in strata]
        reward, success, passed = np.average([each.mean(0) for each in outcomes], axis=0, weights=weights).tolist()
        variance = sum(weights**2 * [each[:, 0].var(ddof=1) for each in outcomes] / counts)
        margin = float(stdtrit(sum(counts - 1), 0.975) * np.sqrt(variance))
        yield Result(
            split=split,
            opponent=name,
            episode=episode,
            trials=int(counts.sum()),
            reward=reward,
            reward_low=reward - margin,
            reward_high=reward + margin,
            success=min(success, 1.0),
            pass_at_k=min(passed, 1.0),
        )


def _outcome(so_far: _Trial) -> tuple[float, bool, bool]:
    """A trial that has stopped keeps its last result. Dropping it would leave only the hard ones in later episodes."""
    return so_far[-1].reward, so_far[-1].success, any(episode.success for episode in so_far)
