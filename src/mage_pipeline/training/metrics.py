"""The metrics of a training iteration. docs/pipeline.md explains each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np

from mage_pipeline.config import Settings
from mage_pipeline.config.games import label_of, prefix, split_games
from mage_pipeline.envs.guard import HUNG
from mage_pipeline.rollout.behaviour import Tallies
from mage_pipeline.storage.rollouts import ALL, Rollouts, whole_trials
from mage_pipeline.storage.tables import Episode

TIME_LIMIT = "timed_out_after"
"""The metric of an iteration in which trials timed out: the `env.timeout` that they had."""
VALIDATION_REWARD = "validation/reward"
BEST_REWARD, BEST_ITERATION = "validation/best_reward", "validation/best_iteration"
FEW_OPPONENTS = 20
"""A larger pool is logged and shown as a distribution, and not opponent by opponent."""
QUARTILES = ("worst", "lower_quartile", "median", "upper_quartile", "best")
_MOST_EPISODES = 10


def rollout_metrics(settings: Settings, rollouts: Rollouts) -> dict[str, float]:
    """The metrics of rollouts that have their advantages."""
    episodes, steps = rollouts.without_failed().episodes, rollouts.advantages
    counts = {
        "invalid_share": sum(step.status == "illegal" for step in steps),
        "cut_off_share": sum(step.status == "cut_off" for step in steps),
        "overflow_share": sum(step.status == "overflow" for step in steps),
        "trimmed_share": sum(step.trimmed > 0 for step in steps),
        "zero_advantage_share": sum(step.advantage == 0 for step in steps),
    }
    timed_out = any(failure.traceback.endswith(HUNG) for failure in rollouts.failures)
    return {
        **_episode_metrics(settings, episodes),
        **{name: count / max(len(steps), 1) for name, count in counts.items()},
        "forfeit_share": sum(episode.out_of_turns is not None for episode in episodes) / max(len(episodes), 1),
        "failed_share": len(rollouts.failures) / len(rollouts.matchups),
        "tokens/prompt": sum(len(step.prompt_ids) for step in steps),
        "tokens/sampled": sum(len(step.reply_ids) for step in steps),
        **({TIME_LIMIT: settings.env.timeout} if timed_out else {}),
    }


def in_common_units(settings: Settings, episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Training episodes whose rewards can be averaged. Those of several games are multiplied by each one's scale."""
    if not settings.games:
        return episodes
    scales = {label: game.reward_scale or 1 for label, game in settings.games.items()}
    return [replace(row, reward=row.reward * scales[label_of(settings, row.opponent)]) for row in episodes]


def _episode_metrics(settings: Settings, episodes: Sequence[Episode]) -> dict[str, float]:
    if not settings.games:
        return _reward_metrics(settings, episodes) | _behaviour_metrics(settings, episodes)
    overall = _reward_metrics(settings, in_common_units(settings, episodes))
    metrics = {name: value for name, value in overall.items() if name.startswith(f"reward/{ALL}/")}
    for label, part in split_games(settings).items():
        own = (row for row in episodes if label_of(settings, row.opponent) == label)
        plain = [replace(row, opponent=row.opponent.removeprefix(prefix(label))) for row in own]
        metrics |= {name.replace("/", f"/{label}/", 1): value for name, value in _episode_metrics(part, plain).items()}
    return metrics


def _reward_metrics(settings: Settings, episodes: Sequence[Episode]) -> dict[str, float]:
    rewards: dict[tuple[str, int], list[float]] = defaultdict(list)
    for trial in whole_trials(episodes, settings.trial.episodes).values():
        for (number, episode), opponent in product(enumerate(trial), (ALL, trial[0].opponent)):
            rewards[opponent, number].append(episode.reward)
    means, metrics = {key: fmean(values) for key, values in sorted(rewards.items())}, {}
    if len(settings.population.pool("train")) > FEW_OPPONENTS:
        last = [mean for (name, number), mean in means.items() if name != ALL and number == settings.trial.episodes - 1]
        metrics = {f"opponents/{name}": value for name, value in quartiles(last).items()}
        means = {key: mean for key, mean in means.items() if key[0] == ALL}
    return {f"reward/{opponent}/episode_{number}": mean for (opponent, number), mean in means.items()} | metrics


def _behaviour_metrics(settings: Settings, episodes: Sequence[Episode]) -> dict[str, float]:
    shown = shown_episodes(settings.trial.episodes)
    tallies = Tallies(episode for episode in episodes if episode.episode in shown)
    by_episode = tallies.by_episode({episode.opponent: 1 for episode in episodes})
    return {
        name: value
        for number, behaviour in by_episode.items()
        for name, value in name_behaviour(number, *behaviour).items()
    }


def name_behaviour(episode: int, actions: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        **{f"actions/{action}/episode_{episode}": share for action, share in actions.items()},
        **{f"game/{name}/episode_{episode}": value for name, value in metrics.items()},
    }


def shown_episodes(count: int) -> list[int]:
    """The episodes that tables and metrics cover: all of a short trial, and of a long one a few at even steps."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, _MOST_EPISODES)).tolist()]


def quartiles(rewards: Sequence[float]) -> dict[str, float]:
    return dict(zip(QUARTILES, np.quantile(rewards, np.linspace(0, 1, 5)).tolist(), strict=True)) if rewards else {}


def reward_by_episode(metrics: Mapping[str, float], game: str = "") -> list[float]:
    return _numbered(metrics, f"reward/{prefix(game)}{ALL}/episode_{{}}")


def by_learner(metrics: Mapping[str, float], name: str) -> list[float]:
    return _numbered(metrics, f"learners/{{}}/{name}")


def _numbered(metrics: Mapping[str, float], pattern: str) -> list[float]:
    values: list[float] = []
    while (name := pattern.format(len(values))) in metrics:
        values.append(metrics[name])
    return values
