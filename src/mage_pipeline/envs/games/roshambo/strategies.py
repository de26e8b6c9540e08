"""Strategies drawn at random. A throw is 0, 1 or 2, and each is beaten by the next.

A strategy yields its odds for each throw in turn. Between two throws, the caller adds to the lists `own` and `other`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import exp, inf
from random import Random

Odds = Sequence[float]
Strategy = Iterator[Odds]
EVEN = (1 / 3, 1 / 3, 1 / 3)
SURE = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


def best_reply(odds: Odds, rng: Random) -> int:
    """The throw that gains most against those odds. Ties are broken at random."""
    gains = [odds[2] - odds[1], odds[0] - odds[2], odds[1] - odds[0]]
    best = max(gains)
    return gains.index(best) if gains.count(best) == 1 else rng.choice([n for n in range(3) if gains[n] == best])


def habit(rng: Random, own: list[int], other: list[int]) -> Strategy:
    """Odds that depend on the last throws or on the place in a cycle. They may be drawn anew now and then."""
    spread, change = rng.choice([0.02, 0.1, 0.3, 1, 3]), rng.choice([0, 0, 0, 0.01, 0.04])
    # Counted from a last throw, one row says such things as "after a loss, move on by one".
    origin = rng.choice([None, None, own, own, other])
    period = rng.choice([1] * 12 + [2, 2, 3, 4, 5, 6, 8, 12])
    depths = rng.choice([(0, 0), (1, 0), (0, 1), (1, 1), (1, 1), (2, 0), (0, 2)]) if period == 1 else (0, 0)
    table: dict[Hashable, list[float]] = defaultdict(lambda: _dirichlet(rng, spread))
    while True:
        base, now = origin[-1] if origin else 0, len(own)
        recent = own[max(now - depths[0], 0) :] + other[max(now - depths[1], 0) :]
        row = table[now % period, *[(throw - base) % 3 for throw in recent]]
        yield row[-base:] + row[:-base]
        if rng.random() < change:
            table.clear()


def predictor(rng: Random, own: list[int], other: list[int]) -> Strategy:
    """Follows one way of guessing. It mostly answers the guess, and sometimes thinks a step or two further."""
    shift, noise = rng.choice([0, 0, 0, 0, 0, 0, 1, 2]), rng.choice([0, 0, 0, 0.2, 0.5])
    for throw in _advice(rng, own, other, about_itself=rng.random() < 0.2):
        yield [noise / 3 + (1 - noise) * chance for chance in SURE[(throw + shift) % 3]]


def ensemble(rng: Random, own: list[int], other: list[int], size: int = 0) -> Strategy:
    """Scores several ways of guessing, each with its two second guesses, and follows the best so far."""
    advisers = [_advice(rng, own, other, about_itself=n % 3 == 2) for n in range(size or rng.choice([1, 2, 3, 6, 9]))]
    decay, caution = rng.choice([0.8, 0.9, 0.97, 0.99, 1]), rng.choice([-inf, -inf, 0, 3])
    shifts, scores = rng.choice([(0,), (0, 1, 2), (0, 1, 2)]), [0.0] * 3 * len(advisers)
    for advice in zip(*advisers, strict=True):
        throws = [(throw + shift) % 3 for throw in advice for shift in shifts]
        scores = scores[: len(throws)]
        yield SURE[throws[scores.index(best)]] if (best := max(scores)) > caution else EVEN
        gains = [payoff(throw, other[-1]) for throw in range(3)]
        scores = [decay * score + gains[throw] for score, throw in zip(scores, throws, strict=True)]


def regression(rng: Random, own: list[int], other: list[int]) -> Strategy:
    """Fits a softmax regression of the other's throw on the last few, and answers its forecast."""
    depth, rate = rng.choice([1, 2, 3, 5]), rng.choice([0.02, 0.05, 0.2])
    weights: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * 3)
    while True:
        rows = [weights[()]]
        for back in range(1, min(depth, len(own)) + 1):
            mine, theirs = own[-back], other[-back]
            rows += [weights[back, mine, None], weights[back, None, theirs], weights[back, mine, theirs]]
        forecast = [exp(sum(column)) for column in zip(*rows, strict=True)]
        yield SURE[best_reply(forecast, rng)]
        errors = [happened - chance / sum(forecast) for happened, chance in zip(SURE[other[-1]], forecast, strict=True)]
        for row in rows:
            row[:] = [weight + rate * error for weight, error in zip(row, errors, strict=True)]


def payoff(throw: int, against: int) -> int:
    return (throw - against + 1) % 3 - 1


def _advice(rng: Random, own: list[int], other: list[int], about_itself: bool) -> Iterator[int]:
    """The best replies to guesses of the other's throw. One way to guess is to expect a reply to one's own habits."""
    guess: Callable[..., Strategy] = rng.choice([_count, _count, _match])
    watched = rng.choice([[own], [other], [own, other]])
    for odds in guess(rng, watched, own if about_itself else other):
        yield (best_reply(odds, rng) + about_itself) % 3


def _count(rng: Random, watched: Sequence[list[int]], target: list[int]) -> Strategy:
    """How often each throw has followed the last few that were watched. With none, that is its plain frequency."""
    order, decay = rng.choice([0, 0, 1, 1, 1, 2, 2, 3]), rng.choice([0.7, 0.9, 0.98, 1, 1])
    counts: dict[int, list[float]] = defaultdict(lambda: [0.0] * 3)
    context, contexts = 0, 3 ** (order * len(watched))
    while True:
        yield (row := counts[context])
        row[:] = row[0] * decay, row[1] * decay, row[2] * decay
        row[target[-1]] += 1
        for throws in watched:
            context = (3 * context + throws[-1]) % contexts


def _match(rng: Random, watched: Sequence[list[int]], target: list[int]) -> Strategy:
    """What came next when the longest run of the last throws was last seen."""
    longest, history, length = rng.choice([1, 2, 4, 20]), "", 0
    while True:
        while length and (start := history.rfind(history[-length:], 0, -1)) < 0:
            length -= 1
        yield SURE[target[start + length]] if length else EVEN
        history += str(3 * watched[0][-1] + watched[-1][-1])
        length = min(length + 1, longest)


def _dirichlet(rng: Random, spread: float) -> list[float]:
    weights = [rng.gammavariate(spread, 1) + 1e-100 for _ in range(3)]
    return [weight / sum(weights) for weight in weights]
