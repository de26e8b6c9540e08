"""How an agent plays: how often it takes each action, and the game's own metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from typing import NamedTuple

from mage_pipeline.core.types import Episode, Step
from mage_pipeline.envs.base import MOST_METRICS

COLLAPSED = 0.98
"""A policy that gives one action this share of its choices has collapsed."""
_LEAST_CHOICES = 50
_FEW_ACTIONS = 9
_COMMON = 0.05


class Behaviour(NamedTuple):
    actions: dict[str, float]
    """Each action's share of the agent's moves. Where there are many actions, the rare ones are left out."""
    metrics: dict[str, float]
    """The mean of each metric, over the episodes that have it."""


class Habit(NamedTuple):
    action: str
    share: float


class _Tally(NamedTuple):
    moves: dict[str, float]
    sums: dict[str, float]
    reports: dict[str, float]
    """How many episodes went into each metric's sum."""


class Tallies:
    """The agent's moves and the game's metrics, gathered once for each opponent and episode."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        grouped: dict[tuple[str, int], list[Episode]] = defaultdict(list)
        for episode in episodes:
            grouped[episode.opponent, episode.episode].append(episode)
        self._tallies: dict[str, dict[int, _Tally]] = defaultdict(dict)
        for (opponent, number), own in grouped.items():
            self._tallies[opponent][number] = _tally(own)

    def by_episode(self, weights: Mapping[str, float]) -> dict[int, Behaviour]:
        """The behaviour against those opponents. Each episode counts as much as its opponent's weight."""
        totals: dict[int, _Tally] = defaultdict(lambda: _Tally({}, {}, {}))
        for opponent, weight in weights.items():
            for number, tally in self._tallies[opponent].items():
                for total, part in zip(totals[number], tally, strict=True):
                    total.update({name: total.get(name, 0) + weight * value for name, value in part.items()})
        shares = {number: _shares(total.moves) for number, total in totals.items()}
        actions = _worth_naming(list(shares.values()))
        metrics = [*dict.fromkeys(name for total in totals.values() for name in total.sums)][:MOST_METRICS]
        return {
            number: Behaviour(
                {action: shares[number].get(action, 0.0) for action in actions if total.moves},
                {name: total.sums[name] / total.reports[name] for name in metrics if name in total.sums},
            )
            for number, total in sorted(totals.items())
        }


def behaviour_in(episodes: Sequence[Episode]) -> Behaviour:
    """The behaviour in these episodes together."""
    moves, sums, reports = _tally(episodes)
    shares = _shares(moves)
    return Behaviour(
        {action: shares[action] for action in _worth_naming([shares])},
        {name: sums[name] / reports[name] for name in [*sums][:MOST_METRICS]},
    )


def _tally(episodes: Sequence[Episode]) -> _Tally:
    own_moves = (compress(own.actions, [seat == own.seat for seat in own.movers]) for own in episodes)
    values = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.metrics or {}).items():
            values[name].append(value)
    return _Tally(
        dict(Counter(chain.from_iterable(own_moves))),
        {name: sum(own) for name, own in values.items()},
        {name: len(own) for name, own in values.items()},
    )


def strongest_habit(steps: Iterable[Step]) -> Habit | None:
    """The action that was chosen most often where there was a choice. None if there were too few choices to tell."""
    chosen = Counter(
        step.answer for step in steps if step.phase == "play" and step.answer is not None and not step.forced
    )
    if chosen.total() < _LEAST_CHOICES:
        return None
    [(action, count)] = chosen.most_common(1)
    return Habit(action, count / chosen.total())


def _shares(counts: Mapping[str, float]) -> dict[str, float]:
    total = sum(counts.values())
    return {action: count / total for action, count in counts.items()}


def _worth_naming(shares: Sequence[Mapping[str, float]]) -> list[str]:
    """All of a few actions. Of many, only the common ones, or free text would bring new names in every batch."""
    overall: dict[str, float] = defaultdict(float)
    for own in shares:
        for action, share in own.items():
            overall[action] += share / len(shares)
    ranked = sorted(overall, key=lambda action: (-overall[action], action))
    return sorted(a for a in ranked[:_FEW_ACTIONS] if len(ranked) <= _FEW_ACTIONS or overall[a] >= _COMMON)
