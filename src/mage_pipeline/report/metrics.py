"""The metrics of a training iteration and of an evaluation. docs/pipeline.md explains each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean

from mage_pipeline.evaluation.results import whole_trials
from mage_pipeline.pools import ALL
from mage_pipeline.report.findings import Findings
from mage_pipeline.tables import CreditedStep, Episode


def rollout_metrics(episodes: Sequence[Episode], steps: Sequence[CreditedStep], length: int) -> dict[str, float]:
    """`length`: the episodes of a trial that does not stop early."""
    rewards: dict[str, list[float]] = defaultdict(list)
    for trial in whole_trials(episodes, length).values():
        for (number, episode), opponent in product(enumerate(trial), (ALL, trial[0].opponent)):
            rewards[f"reward/{opponent}/episode_{number}"].append(episode.reward)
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
        "forfeit_share": sum(each.out_of_turns is not None for each in episodes) / max(len(episodes), 1),
        "tokens/prompt": sum(len(step.prompt_ids) for step in steps),
        "tokens/sampled": sum(len(step.reply_ids) for step in steps),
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


def evaluation_metrics(findings: Findings) -> dict[str, float]:
    metrics = {}
    for agent, summary in findings.agents.items():
        for row in summary["results"]:
            metrics[f"evaluation/{agent}/{row['split']}/{row['opponent']}/episode_{row['episode']}"] = row["reward"]
        if summary["exploitability"] is not None:
            metrics[f"evaluation/{agent}/exploitability"] = summary["exploitability"]
    return metrics


def evaluation_curve(findings: Findings) -> list[dict[str, float]]:
    """For `dvc plots show`."""
    lines = {f"{split}_{agent}": findings.rows(agent, split) for agent in findings.agents for split in findings.splits}
    return [
        {"episode": episode} | {name: rows[episode]["reward"] for name, rows in lines.items() if rows}
        for episode in range(findings.settings.evaluation_episodes)
    ]


def headline(findings: Findings) -> dict[str, dict[str, float]]:
    """The few numbers that `dvc metrics show` should print."""
    return {
        split: {"first_episode": rows[0]["reward"], "last_episode": rows[-1]["reward"]}
        for split in findings.splits
        if (rows := findings.rows("trained", split))
    }
