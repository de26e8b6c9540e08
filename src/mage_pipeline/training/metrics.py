"""The metrics of a training iteration. docs/pipeline.md explains each."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from statistics import fmean

from mage_pipeline.config import Settings
from mage_pipeline.envs.guard import HUNG
from mage_pipeline.storage.rollouts import ALL, Rollouts, whole_trials

TIME_LIMIT = "timed_out_after"
"""The metric of an iteration in which trials timed out: the `env.timeout` that they had."""


def rollout_metrics(settings: Settings, rollouts: Rollouts) -> dict[str, float]:
    """The metrics of rollouts that have their advantages."""
    episodes, steps = rollouts.without_failed().episodes, rollouts.advantages
    rewards: dict[str, list[float]] = defaultdict(list)
    for trial in whole_trials(episodes, settings.trial.episodes).values():
        for (number, episode), opponent in product(enumerate(trial), (ALL, trial[0].opponent)):
            rewards[f"reward/{opponent}/episode_{number}"].append(episode.reward)
    counts = {
        "invalid_share": sum(step.status == "illegal" for step in steps),
        "cut_off_share": sum(step.status == "cut_off" for step in steps),
        "overflow_share": sum(step.status == "overflow" for step in steps),
        "trimmed_share": sum(step.trimmed > 0 for step in steps),
        "zero_advantage_share": sum(step.advantage == 0 for step in steps),
    }
    timed_out = any(failure.traceback.endswith(HUNG) for failure in rollouts.failures)
    return {
        **{name: fmean(values) for name, values in sorted(rewards.items())},
        **{name: count / max(len(steps), 1) for name, count in counts.items()},
        "forfeit_share": sum(episode.out_of_turns is not None for episode in episodes) / max(len(episodes), 1),
        "failed_share": len(rollouts.failures) / len(rollouts.matchups),
        "tokens/prompt": sum(len(step.prompt_ids) for step in steps),
        "tokens/sampled": sum(len(step.reply_ids) for step in steps),
        **({TIME_LIMIT: settings.env.timeout} if timed_out else {}),
    }


def reward_by_episode(metrics: Mapping[str, float]) -> list[float]:
    return _numbered(metrics, f"reward/{ALL}/episode_{{}}")


def by_learner(metrics: Mapping[str, float], name: str) -> list[float]:
    return _numbered(metrics, f"learners/{{}}/{name}")


def _numbered(metrics: Mapping[str, float], pattern: str) -> list[float]:
    values: list[float] = []
    while (name := pattern.format(len(values))) in metrics:
        values.append(metrics[name])
    return values
