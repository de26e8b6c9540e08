"""Results by what was hidden: how the agent fared and played, against each value that a family drew."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from mage_pipeline.core.types import Episode
from mage_pipeline.evaluation.behaviour import behaviour_in

_BINS = 8
"""An option that took more numbers than this is cut into as many parts, of about equally many trials."""

_Trial = Sequence[Episode]


def by_hidden_values(trials: Iterable[_Trial]) -> list[dict[str, Any]]:
    """An entry for each drawn option of each family, with a row for each of its values."""
    options: dict[tuple[str, str], list[tuple[str, _Trial]]] = defaultdict(list)
    for trial in trials:
        for option, value in (trial[0].hidden or {}).items():
            options[trial[0].opponent, option].append((value, trial))
    return [
        {"opponent": opponent, "option": option, "values": [*_rows(drawn)]}
        for (opponent, option), drawn in options.items()
    ]


def _rows(drawn: Sequence[tuple[str, _Trial]]) -> Iterator[dict[str, Any]]:
    texts = pd.Series([value for value, _ in drawn])
    numbers = pd.to_numeric(texts, errors="coerce")
    values = numbers if np.isfinite(numbers).all() else texts
    if values is numbers and numbers.nunique() > _BINS:
        values = numbers.groupby(pd.qcut(numbers, _BINS, labels=False, duplicates="drop")).transform("mean")
    groups: dict[float | str, list[_Trial]] = defaultdict(list)
    for value, (_, trial) in zip(values.tolist(), drawn, strict=True):
        groups[value].append(trial)
    for value, trials in sorted(groups.items()):
        rewards = [fmean(episode.reward for episode in same) for same in zip(*trials, strict=True)]
        play = behaviour_in([trial[-1] for trial in trials])
        yield {"value": value, "trials": len(trials), "rewards": rewards, **play._asdict()}
