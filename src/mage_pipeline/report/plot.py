"""The picture of a run: how it learned, and how it adapts within a trial."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mage_pipeline.experiment import ALL
from mage_pipeline.files import replacing
from mage_pipeline.report.text import AGENT_LABELS, SPLIT_LABELS, Rows

_COLOURS = {"base": "#8c8c8c", "warmup": "#e69f00", "trained": "#0072b2"}


def draw_run(path: Path, curve: Rows, agents: Mapping[str, Rows]) -> None:
    splits = list(dict.fromkeys(row["split"] for row in agents["trained"] if row["opponent"] == ALL))
    figure = Figure(figsize=(3.6 * (1 + len(splits)), 3.2), layout="constrained")
    learning, *others = panels = figure.subplots(1, 1 + len(splits), sharey=True)
    for axes in panels:
        axes.axhline(0, color="#dddddd", linewidth=1, zorder=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)

    for name, style in (("last_episode", "-"), ("first_episode", ":")):
        points = [row["iteration"] for row in curve], [row[name] for row in curve]
        learning.plot(*points, style, color=_COLOURS["trained"], label=name.replace("_", " "))
    learning.set(title="During training", xlabel="iteration", ylabel="reward")
    learning.legend(frameon=False)
    for axes, split in zip(others, splits, strict=True):
        _draw_split(axes, split, agents)
    others[0].legend(frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130)


def _draw_split(axes: Axes, split: str, agents: Mapping[str, Rows]) -> None:
    for agent, results in agents.items():
        rows = [row for row in results if row["split"] == split and row["opponent"] == ALL]
        episodes = [row["episode"] + 1 for row in rows]
        reward, low, high = ([row[name] for row in rows] for name in ("reward", "reward_low", "reward_high"))
        axes.plot(episodes, reward, "o-", color=_COLOURS[agent], label=AGENT_LABELS[agent])
        axes.fill_between(episodes, low, high, color=_COLOURS[agent], alpha=0.2, linewidth=0)
    axes.set(title=SPLIT_LABELS[split], xlabel="episode of the trial")
