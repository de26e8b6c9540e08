"""The metrics of a training iteration and of an evaluation. docs/pipeline.md explains each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from mage_pipeline.experiment import ALL
from mage_pipeline.tables import CreditedStep, Episode, Result


def rollout_metrics(episodes: Sequence[Episode], steps: Sequence[CreditedStep]) -> dict[str, float]:
    rewards: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for opponent in (ALL, episode.opponent):
            rewards[f"reward/{opponent}/episode_{episode.episode}"].append(episode.reward)
    counts = {
        "invalid_share": sum(step.status == "illegal" for step in steps),
        "cut_off_share": sum(step.status == "cut_off" for step in steps),
        "overflow_share": sum(step.status == "overflow" for step in steps),
        "trimmed_share": sum(step.trimmed > 0 for step in steps),
        "zero_advantage_share": sum(step.advantage == 0 for step in steps),
    }
    return {
        **{name: fmean(values) for name, values in sorted(rewards.items())},
        **{name: count / max(len(steps), 1) for name, count in counts.items()},
        "tokens/prompt": sum(len(step.prompt_ids) for step in steps),
        "tokens/sampled": sum(len(step.reply_ids) for step in steps),
    }


def reward_by_episode(metrics: dict[str, float]) -> list[float]:
    rewards: list[float] = []
    while (name := f"reward/{ALL}/episode_{len(rewards)}") in metrics:
        rewards.append(metrics[name])
    return rewards


def evaluation_metrics(agent: str, results: Iterable[Result]) -> dict[str, float]:
    return {f"evaluation/{agent}/{row.split}/{row.opponent}/episode_{row.episode}": row.reward for row in results}


def headline(results: Iterable[Result]) -> dict[str, dict[str, float]]:
    """The few numbers that `dvc metrics show` should print."""
    splits: dict[str, dict[str, float]] = {}
    for row in results:
        if row.opponent == ALL:
            splits.setdefault(row.split, {"first_episode": row.reward})["last_episode"] = row.reward
    return splits
