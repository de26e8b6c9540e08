"""The pictures of a run: how it learned, and how it adapts within a trial."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mage_pipeline.config.sections import TUNED
from mage_pipeline.envs.pools import SNAPSHOT
from mage_pipeline.evaluation.paper import follows_paper, papers_figures
from mage_pipeline.report.findings import SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row
from mage_pipeline.storage.files import replacing
from mage_pipeline.storage.rollouts import ALL
from mage_pipeline.training.metrics import by_learner, reward_by_episode

# Okabe and Ito's palette, which suits colour-blind readers.
_COLOURS = {
    "random": "#b0b0b0",
    "base": "#555555",
    "warmup": "#e69f00",
    "resumed": "#cc79a7",
    "no_memory": "#009e73",
    "swapped": "#d55e00",
    "trained": "#0072b2",
}
_DIAGNOSTICS = {
    "entropy": "Entropy",
    "kl": "KL to the base model",
    "grad_norm": "Gradient norm",
    "invalid_share": "Invalid replies",
}


def save_overview(path: Path, history: Sequence[Row], findings: Findings) -> None:
    splits = _counted_splits(findings)
    figure, (learning, *others) = _panels(1 + len(splits), shared=not follows_paper(findings.settings))
    _draw_learning(learning, history)
    _draw_splits(figure, others, findings)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130)


def adaptation(findings: Findings) -> Figure:
    figure, panels = _panels(len(_counted_splits(findings)), shared=True, width=4.6, height=3.8)
    _draw_splits(figure, panels, findings)
    return figure


def learning(history: Sequence[Row]) -> Figure:
    figure, (first, last) = _panels(2, shared=True, width=5.4)
    _draw_learning(first, history)
    episode = max(len(reward_by_episode(row)) for row in history) - 1
    for name in sorted({name for row in history for name in row}):
        opponent = name.removeprefix("reward/").removesuffix(f"/episode_{episode}")
        if name != f"reward/{opponent}/episode_{episode}" or opponent == ALL:
            continue
        style = {"label": opponent.replace("$", r"\$")}
        if opponent.startswith(SNAPSHOT):  # There may be hundreds, so they share a colour and a label.
            listed = "snapshots" in last.get_legend_handles_labels()[1]
            style = {"label": "_nolegend_" if listed else "snapshots", "color": _COLOURS["random"]}
        last.plot(*_series(history, name), linewidth=1)[0].set(**style)
    last.set(title="Last episode, by opponent", xlabel="iteration")
    last.legend(frameon=False, fontsize="small", ncols=1 + len(last.get_legend_handles_labels()[1]) // 7)
    return figure


def diagnostics(history: Sequence[Row]) -> Figure:
    figure, panels = _panels(len(_DIAGNOSTICS), width=2.7, height=2.2)
    for axes, (name, title) in zip(panels, _DIAGNOSTICS.items(), strict=True):
        axes.plot(*_series(history, name), ".-", color=_COLOURS["trained"], linewidth=1, markersize=2)
        axes.set(title=title, xlabel="iteration")
    return figure


def lineage(history: Sequence[Row]) -> Figure | None:
    """A population's figure: who copied whom, their scores and traits, and how differently they play."""
    if not (count := len(by_learner(history[0], "reward"))):
        return None
    traits = [name for name in TUNED if by_learner(history[0], name)]
    figure, (tree, scores, *others, spread) = _panels(3 + len(traits), width=2.7, height=2.6)
    colours = [f"C{number}" for number in range(count)]
    for row in history:
        iteration = row["iteration"]
        for number, colour in enumerate(colours):
            tree.plot([iteration - 1, iteration], [number, number], color=colour)
        for number, parent in enumerate(map(int, by_learner(row, "parent"))):
            if parent != number:
                tree.annotate("", (iteration, number), (iteration, parent), arrowprops={"arrowstyle": "->"})
                colours[number] = colours[parent]
    tree.set(title="Lineage, by founder", xlabel="iteration", ylabel="learner", yticks=range(count))
    for axes, name in zip([scores, *others], ["validation", *traits], strict=True):
        for number in range(count):
            axes.plot(*_series(history, f"learners/{number}/{name}"), ".-" if axes is scores else "-", label=number)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="iteration")
        if name == "learning_rate" and all(min(by_learner(row, name)) > 0 for row in history):
            axes.set_yscale("log")
    scores.legend(title="learner", frameon=False, fontsize="small")
    spread.plot(*_series(history, "learners/diversity"), ".-", color="black")
    spread.set(title="Episodes played differently", xlabel="iteration", ylim=(0, 1.02))
    return figure


def _panels(count: int, shared: bool = False, width: float = 3.6, height: float = 3.3) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count, height), layout="constrained")
    panels = list(figure.subplots(1, count, sharey=shared, squeeze=False)[0])
    for axes in panels:
        axes.grid(axis="y", color="#eeeeee")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _series(history: Sequence[Row], name: str) -> tuple[list[int], list[float]]:
    rows = [row for row in history if name in row]
    return [row["iteration"] for row in rows], [row[name] for row in rows]


def _counted_splits(findings: Findings) -> list[str]:
    return [split for split in findings.splits if findings.rows("trained", split)]


def _draw_learning(axes: Axes, history: Sequence[Row]) -> None:
    for label, episode, style in (("last episode", -1, "-"), ("first episode", 0, ":")):
        rewards = [reward_by_episode(row)[episode] for row in history]
        axes.plot([row["iteration"] for row in history], rewards, style, color=_COLOURS["trained"], label=label)
    axes.set(title="During training", xlabel="iteration", ylabel="reward")
    axes.legend(frameon=False, fontsize="small")


def _draw_splits(figure: Figure, panels: Sequence[Axes], findings: Findings) -> None:
    measure = "pass_at_k" if follows_paper(findings.settings) else "reward"
    for axes, split in zip(panels, _counted_splits(findings), strict=True):
        for agent in findings.agents:
            rows = findings.rows(agent, split)
            episodes = [row["episode"] + 1 for row in rows]
            mean, low, high = ([row[measure + end] for row in rows] for end in ("", "_low", "_high"))
            weight = 2.2 if agent == "trained" else 1.2
            axes.plot(
                episodes,
                mean,
                "o-",
                color=_COLOURS[agent],
                linewidth=weight,
                markersize=2 * weight,
                label=findings.label_of(agent),
            )
            axes.fill_between(episodes, low, high, color=_COLOURS[agent], alpha=0.15, linewidth=0)
        _draw_yardsticks(axes, findings, split)
        axes.set(title=SPLIT_LABELS[split], xlabel="episode of the trial")
    panels[0].set_ylabel("Pass@k" if measure == "pass_at_k" else "reward")
    entries = {label: line for axes in panels for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.set_figwidth(figure.get_figwidth() + 1.7)
    figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False, fontsize="small")


def _draw_yardsticks(axes: Axes, findings: Findings, split: str) -> None:
    styles = {"uniform": ":", "memoryless": "--", "adaptive": "*", "best_response": "-."}
    for label, style, value in (
        *((YARDSTICK_LABELS[name], styles[name], value) for name, value in findings.yardsticks(split).items()),
        ("the paper", "*", papers_figures(findings.settings).get((split, ALL))),
        ("can be won", "-.", findings.winnable(split)),
    ):
        if value is not None and style == "*":  # It holds for the last episode alone.
            axes.plot(findings.settings.evaluation_episodes, value, "k*", markersize=9, label=label)
        elif value is not None:
            axes.axhline(value, color="black", linestyle=style, linewidth=0.8, label=label)
