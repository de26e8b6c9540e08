"""The README's figure: runs of the dilemma against the Axelrod library, by episode, with the exact yardsticks."""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.report.findings import Findings, read_findings

_AGENTS = {"trained": ("the agent", "#0072b2"), "no_memory": ("with its memory removed", "#009e73")}
_YARDSTICKS = {
    "best_response": "ceiling: each opponent known",
    "memoryless": "best possible without memory",
    "best_member": "the best of those strategies",
}


def draw(runs: list[Findings]) -> Figure:
    """A line is the mean of the runs, and a dot is one of them."""
    exact = runs[0].yardsticks("heldout")
    if not exact.keys() >= _YARDSTICKS.keys() or not all(run.agents.keys() >= _AGENTS.keys() for run in runs):
        raise InputError("the figure needs runs with a memory that were evaluated against the Axelrod library.")
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes, episodes = figure.subplots(), np.arange(runs[0].settings.evaluation_episodes) + 1
    labels = []
    for key, label in _YARDSTICKS.items():
        axes.axhline(exact[key], color="#555555", linestyle="--", linewidth=0.8)
        labels.append((exact[key], label, "#555555"))
    for agent, (label, colour) in _AGENTS.items():
        rewards = np.array([[row["reward"] for row in run.rows(agent, "heldout")] for run in runs])
        axes.plot(episodes, rewards.mean(0), color=colour, linewidth=2.2)
        axes.plot(episodes, rewards.T, "o", color=colour, markersize=4, alpha=0.6)
        labels.append((rewards[:, -1].mean(), label, colour))
    height, line = -np.inf, np.ptp(axes.get_ylim()) / 20
    for value, label, colour in sorted(labels):
        height = max(value, height + line)  # Labels of close values must not cover each other.
        axes.text(
            1.01, height, f"{value:.2f}  {label}", color=colour, va="center", transform=axes.get_yaxis_transform()
        )
    axes.set_title(f"Against {len(runs[0].opponents('heldout'))} strategies that it never met", loc="left")
    axes.set(xlabel="game against the same opponent", ylabel="points per round", xticks=episodes)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(outputs: list[Path], picture: Path = Path("docs/axelrod.png")) -> None:
    with exit_on_error():
        draw([read_findings(folder / "evaluation")[0] for folder in outputs]).savefig(picture, dpi=130)


if __name__ == "__main__":
    typer.run(main)
