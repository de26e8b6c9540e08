"""Means with their uncertainty."""

from collections.abc import Iterable, Sequence
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

TAIL = 0.025
"""On each side of a 95% interval."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


class Estimate(NamedTuple):
    mean: float
    variance: float
    """Of the mean."""
    freedom: float

    def interval(self, tail: float = TAIL) -> Interval:
        """Student's."""
        margin = float(stdtrit(self.freedom, 1 - tail)) * sqrt(self.variance)
        return Interval(self.mean, self.mean - margin, self.mean + margin)


def mean_of(sample: ArrayLike) -> Estimate:
    values = np.asarray(sample, float)
    return Estimate(float(values.mean()), float(values.var(ddof=1)) / len(values), len(values) - 1)


def weighted_sum(terms: Iterable[tuple[float, Estimate]]) -> Estimate:
    """Of independent estimates, with Satterthwaite's degrees of freedom."""
    mean = variance = doubt = 0.0
    for weight, term in terms:
        mean += weight * term.mean
        variance += weight**2 * term.variance
        doubt += (weight**2 * term.variance) ** 2 / term.freedom
    return Estimate(mean, variance, variance**2 / doubt if doubt else inf)


def share_of(strata: Sequence[tuple[float, ArrayLike]]) -> Interval:
    """Wilson's interval, which keeps a width at 0 and 1, for a stratified sample's effective size."""
    estimate = weighted_sum((weight, mean_of(sample)) for weight, sample in strata)
    share = min(estimate.mean, 1.0)
    if estimate.variance:
        size = share * (1 - share) / estimate.variance
    else:
        size = 1 / sum(weight**2 / np.size(sample) for weight, sample in strata)
    pull = float(stdtrit(inf, 1 - TAIL)) ** 2 / size
    centre, margin = share + pull / 2, sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - margin) / (1 + pull), (centre + margin) / (1 + pull)
    return Interval(share, min(max(low, 0.0), share), max(min(high, 1.0), share))
