"""An evaluation's figures for MLflow and DVC."""

from collections.abc import Sequence

from mage_pipeline.config.games import prefix
from mage_pipeline.config.sections import ALL
from mage_pipeline.report.findings import Findings, Row
from mage_pipeline.training.metrics import name_behaviour, quartiles


def evaluation_metrics(findings: Findings) -> dict[str, float]:
    metrics, start = dict[str, float](), f"evaluation/{prefix(findings.game)}"
    for agent, summary in findings.agents.items():
        for split in findings.splits:
            own = _split_metrics(findings, agent, split)
            metrics |= {f"{start}{agent}/{split}/{name}": value for name, value in own.items()}
        if summary["exploitability"] is not None:
            metrics[f"{start}{agent}/exploitability"] = summary["exploitability"]
    return metrics


def _split_metrics(findings: Findings, agent: str, split: str) -> dict[str, float]:
    is_crowded = findings.is_crowded(split)
    metrics = {
        f"{opponent}/episode_{row['episode']}": row["reward"]
        for opponent in [ALL, *([] if is_crowded else findings.opponents(split))]
        for row in findings.rows(agent, split, opponent)
    }
    if is_crowded:
        spread = quartiles([*findings.last_rewards(agent, split).values()])
        metrics |= {f"opponents/{name}": value for name, value in spread.items()}
    for row in findings.rows(agent, split, table="behaviour"):
        if row["episode"] in findings.episodes:
            metrics |= name_behaviour(row["episode"], row["actions"], row["metrics"])
    return metrics


def evaluation_curve(games: Sequence[Findings]) -> list[dict[str, float]]:
    """Each agent's reward by episode, for `dvc plots show`. Its plot is of the first game, whose keys have no label."""
    lines = {
        f"{'' if findings is games[0] else prefix(findings.game)}{split}_{agent}": findings.rows(agent, split)
        for findings in games
        for agent in findings.agents
        for split in findings.splits
    }
    return [
        {"episode": episode} | {name: rows[episode]["reward"] for name, rows in lines.items() if rows}
        for episode in range(games[0].settings.evaluation_episodes)
    ]


def headline(findings: Findings) -> dict[str, dict[str, float]]:
    """The few numbers that `dvc metrics show` should print."""
    figures = {}
    for split in findings.splits:
        if rows := findings.rows("trained", split):
            figures[split] = {"first_episode": rows[0]["reward"]} | _with_interval("last_episode", rows[-1], "reward")
            figures[split] |= _with_interval("gain", rows[-1], "gain")
            for lead in findings.rows("no_memory", split, table="lead")[-1:]:
                figures[split] |= _with_interval("memory_lead", lead, "difference")
    return figures


def _with_interval(name: str, row: Row, field: str) -> dict[str, float]:
    return {name + end: row[field + end] for end in ("", "_low", "_high")}
