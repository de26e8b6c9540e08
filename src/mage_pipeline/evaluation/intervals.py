"""Means with their uncertainty."""

from collections.abc import Iterable
from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

TAIL = 0.025
"""The probability on each side of a 95% interval."""
_IMAGINED = float(ndtri(1 - TAIL)) ** 2 / 2
"""Agresti and Coull's number of imagined trials at each end of the range: about 2."""

Span = tuple[float, float]
"""The least and the most that one trial is thought able to give."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def within(self, span: Span) -> "Interval":
        return Interval(*(min(max(value, span[0]), span[1]) for value in self))


class Estimate(NamedTuple):
    mean: float
    variance: float
    """The variance of the mean."""
    freedom: float
    shift: float = 0.0
    """The distance from the mean to the centre of its interval."""

    def interval(self, tail: float = TAIL) -> Interval:
        """Student's interval, widened if need be to include the mean itself."""
        centre, margin = self.mean + self.shift, float(stdtrit(self.freedom, 1 - tail)) * sqrt(self.variance)
        return Interval(self.mean, min(centre - margin, self.mean), max(centre + margin, self.mean))

    def hedged(self, trials: float, span: Span) -> "Estimate":
        """The estimate as if a few more trials had come out at each end of the span.

        An agent that nearly always wins may show no loss at all, and its sample's variance then says nothing of them.
        """
        size = trials + 2 * _IMAGINED
        centre = (trials * self.mean + _IMAGINED * sum(span)) / size
        squares = trials * ((trials - 1) * self.variance + (self.mean - centre) ** 2)
        squares += _IMAGINED * sum((end - centre) ** 2 for end in span)
        return Estimate(self.mean, squares / size**2, self.freedom + 2 * _IMAGINED, centre - self.mean)


def span_of(rewards: ArrayLike) -> Span:
    """The range that was seen. Where all are equal, any of them might have been a loss or a win of that size."""
    low, high = float(np.min(rewards)), float(np.max(rewards))
    return (low, high) if low < high else (-max(abs(low), 1.0), max(abs(low), 1.0))


def span_of_difference(*spans: Span) -> Span:
    width = max(high for _, high in spans) - min(low for low, _ in spans)
    return -width, width


def mean_of(sample: ArrayLike) -> Estimate:
    return means_of(np.asarray(sample)[None])[0]


def means_of(samples: ArrayLike) -> list[Estimate]:
    """The mean of each row."""
    rows = np.ascontiguousarray(samples, float)
    size = rows.shape[1]
    means, variances = rows.mean(1).tolist(), rows.var(1, ddof=1).tolist()
    return [Estimate(mean, variance / size, size - 1) for mean, variance in zip(means, variances, strict=True)]


def weighted_sum(terms: Iterable[tuple[float, Estimate]]) -> Estimate:
    """A weighted sum of independent estimates, with Satterthwaite's degrees of freedom."""
    mean = variance = doubt = shift = 0.0
    for weight, term in terms:
        mean += weight * term.mean
        shift += weight * term.shift
        variance += weight**2 * term.variance
        doubt += (weight**2 * term.variance) ** 2 / term.freedom
    return Estimate(mean, variance, variance**2 / doubt if doubt else inf, shift)
