"""An evaluation's figures for MLflow and DVC."""

from mage_pipeline.report.findings import Findings


def evaluation_metrics(findings: Findings) -> dict[str, float]:
    metrics = {}
    for agent, summary in findings.agents.items():
        for row in summary["results"]:
            metrics[f"evaluation/{agent}/{row['split']}/{row['opponent']}/episode_{row['episode']}"] = row["reward"]
        if summary["exploitability"] is not None:
            metrics[f"evaluation/{agent}/exploitability"] = summary["exploitability"]
    return metrics


def evaluation_curve(findings: Findings) -> list[dict[str, float]]:
    """Each agent's reward by episode, for `dvc plots show`."""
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
