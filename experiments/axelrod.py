"""The README's figure: runs of the dilemma against the Axelrod library, by episode, with the exact yardsticks."""

from pathlib import Path

import numpy as np
import typer
from matplotlib.figure import Figure

from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.report.findings import Findings, read_findings

_LINES = {
    ("reflection", "trained"): ("the agent, with its own notes", "#0072b2"),
    ("reflection", "swapped"): ("with notes on another opponent", "#d55e00"),
    ("history", "trained"): ("an agent that sees all earlier games", "#009e73"),
}
"""By the runs' kind of memory, and the agent or control."""
_YARDSTICKS = {
    "best_response": "ceiling: each opponent known",
    "memoryless": "best possible without memory",
    "best_member": "the best of those strategies",
}


def draw(runs: list[Findings]) -> Figure:
    """A line is the mean of the runs, and a dot is one of them."""
    exact, with_notes = runs[0].yardsticks("heldout"), [run for run in runs if run.settings.trial.reflects]
    if not exact.keys() >= _YARDSTICKS.keys() or not all("swapped" in run.agents for run in with_notes):
        raise InputError("the figure needs runs with a memory that were evaluated against the Axelrod library.")
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes, episodes = figure.subplots(), np.arange(runs[0].settings.evaluation_episodes) + 1
    labels = []
    for key, label in _YARDSTICKS.items():
        axes.axhline(exact[key], color="#555555", linestyle="--", linewidth=0.8)
        labels.append((exact[key], label, "#555555"))
    for (memory, agent), (label, colour) in _LINES.items():
        if alike := [run for run in runs if run.settings.trial.memory == memory]:
            rewards = np.array([[row["reward"] for row in run.rows(agent, "heldout")] for run in alike])
            axes.plot(episodes, rewards.mean(0), color=colour, linewidth=2.2)
            axes.plot(episodes, rewards.T, "o", color=colour, markersize=4, alpha=0.6)
            labels.append((rewards[:, -1].mean(), label, colour))
    if (trained := runs[0].settings.trial.episodes) < len(episodes):
        axes.axvspan(trained + 0.5, len(episodes) + 0.3, color="#f2f2f2", zorder=0)
        axes.text(trained + 0.7, 0.8, "longer than in training", color="#555555", transform=axes.get_xaxis_transform())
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
