"""How an agent plays: how often it takes each action, and the game's own metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mage_pipeline.envs.base import MOST_METRICS
from mage_pipeline.storage.tables import Episode, Step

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


def behaviour_by_episode(
    episodes: Sequence[Episode], weights: Mapping[str, float] | None = None
) -> dict[int, Behaviour]:
    """With `weights`, an episode counts as much as its opponent's weight."""
    moves: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    values: dict[int, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        weight, counts = weights[episode.opponent] if weights else 1.0, moves[episode.episode]
        for seat, action in zip(episode.movers, episode.actions, strict=True):
            if seat == episode.seat:
                counts[action] += weight
        for name, value in (episode.metrics or {}).items():
            values[episode.episode][name].append((weight, value))
    shares = {number: _shares(counts) for number, counts in sorted(moves.items())}
    actions = _worth_naming(list(shares.values()))
    metrics = [*dict.fromkeys(name for named in values.values() for name in named)][:MOST_METRICS]
    return {
        number: Behaviour(
            {action: own.get(action, 0.0) for action in actions if own},
            {name: _weighted_mean(values[number][name]) for name in metrics if name in values[number]},
        )
        for number, own in shares.items()
    }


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


def _weighted_mean(pairs: Sequence[tuple[float, float]]) -> float:
    return sum(weight * value for weight, value in pairs) / sum(weight for weight, _ in pairs)
