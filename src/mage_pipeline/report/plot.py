"""The pictures of a run: how it learned, and how it adapts within a trial."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator, MaxNLocator

from mage_pipeline.config.sections import ALL, SNAPSHOT, TUNED
from mage_pipeline.log import printable
from mage_pipeline.report.findings import SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row, follows_paper, papers_figures
from mage_pipeline.storage.files import replacing
from mage_pipeline.training.metrics import QUARTILES, VALIDATION_REWARD, by_learner, reward_by_episode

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
    "action_entropy": "Entropy of actions",
    "policy_kl": "KL of an update",
    "idle_group_share": "Groups that teach nothing",
    "grad_norm": "Gradient norm",
    "invalid_share": "Invalid replies",
}
_YARDSTICK_STYLES = {
    "uniform": ":",
    "best_member": (0, (8, 3)),
    "memoryless": "--",
    "adaptive": "*",
    "best_response": "-.",
}
_MOST_PANELS, _MOST_LINES = 16, 5


def save_overview(path: Path, history: Sequence[Row], games: Sequence[Findings]) -> None:
    count = sum(len(_counted_splits(findings)) for findings in games)
    shared = len(games) == 1 and not follows_paper(games[0].settings)
    figure, (learning, *others) = _panels(1 + count, shared=shared, across=4)
    _draw_learning(learning, history)
    _draw_splits(figure, others, games)
    with replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=130)


def adaptation(findings: Findings) -> Figure:
    figure, panels = _panels(len(_counted_splits(findings)), shared=True, width=4.6, height=3.8)
    _draw_splits(figure, panels, [findings])
    return figure


def distribution(findings: Findings, split: str) -> Figure:
    """A histogram of a large pool's opponents, by the reward against each."""
    figure, (axes,) = _panels(1, width=9.2, height=2.8)
    agents = [name for name in ("trained", "no_memory", "warmup", "base") if name in findings.agents][:2]
    rewards = {agent: list(findings.last_rewards(agent, split).values()) for agent in agents}
    bins = np.histogram_bin_edges(list(rewards.values()), min(40, len(rewards["trained"]) // 2)).tolist()
    for agent, own in rewards.items():
        kind: Literal["bar", "step"] = "bar" if agent == "trained" else "step"
        axes.hist(own, bins, histtype=kind, rwidth=0.9, color=_COLOURS[agent], label=findings.label_of(agent))
    reward = "reward" if findings.has_one_episode else "reward in the last episode"
    axes.set(title=SPLIT_LABELS[split], xlabel=reward, ylabel="opponents")
    axes.xaxis.set_major_locator(AutoLocator())
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.legend(frameon=False, fontsize="small")
    return figure


def hidden_values(findings: Findings) -> Figure | None:
    """A row for each option that a family drew, with the reward, the actions and the game's metrics against it."""
    if not (options := findings.summary.get("hidden", [])[:_MOST_PANELS]):
        return None
    every_row = [row for option in options for row in option["values"]]
    metrics = [*dict.fromkeys(name for row in every_row for name in row["metrics"])][:2]
    shares = sum((Counter(row["actions"]) for row in every_row), Counter[str]())
    actions, across = sorted(action for action, _ in shares.most_common(_MOST_LINES)), 2 + len(metrics)
    figure, panels = _panels(across * len(options), width=3.3, height=2.2, across=across)
    for number, option in enumerate(options):
        rows = option["values"]
        episodes = dict.fromkeys([1, len(rows[0]["rewards"])])
        curves = [
            ("reward", {f"episode {n}": [row["rewards"][n - 1] for row in rows] for n in episodes}),
            ("share of moves", {action: [row["actions"].get(action, 0) for row in rows] for action in actions}),
            *((name, {"": [row["metrics"].get(name, np.nan) for row in rows]}) for name in metrics),
        ]
        places, is_named = [row["value"] for row in rows], isinstance(rows[0]["value"], str)
        for axes, (title, lines) in zip(panels[number * across :], curves, strict=False):
            for label, values in lines.items():
                axes.plot(
                    range(len(rows)) if is_named else places, values, "o" if is_named else "o-", label=_plain(label)
                )
            if is_named:
                axes.set_xticks(range(len(rows)), [*map(_plain, places)], rotation=20, ha="right")
                axes.margins(x=0.3)
            else:
                axes.xaxis.set_major_locator(AutoLocator())
            axes.set(xlabel=f"{_plain(option['opponent'])}: {_plain(option['option'])}", ylabel=_plain(title))
            if axes.get_legend_handles_labels()[1]:
                axes.legend(frameon=False, fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _plain(text: str) -> str:
    """A user's text as a short label, which matplotlib will not take for a formula."""
    return printable(" ".join(text.split()))[:24].replace("$", r"\$")


def learning(history: Sequence[Row]) -> Figure:
    figure, (first, last) = _panels(2, shared=True, width=5.4)
    _draw_learning(first, history)
    episode = max(len(reward_by_episode(row)) for row in history) - 1
    for name in sorted({name for row in history for name in row}):
        opponent = name.removeprefix("reward/").removesuffix(f"/episode_{episode}")
        if name != f"reward/{opponent}/episode_{episode}" or opponent == ALL:
            continue
        style = {"label": opponent.replace("$", r"\$")}
        if opponent.rpartition("/")[2].startswith(SNAPSHOT):
            # There may be hundreds, so they share a colour and a label.
            listed = "snapshots" in last.get_legend_handles_labels()[1]
            style = {"label": "_nolegend_" if listed else "snapshots", "color": _COLOURS["random"]}
        last.plot(*_series(history, name), linewidth=1)[0].set(**style)
    _draw_quartiles(last, history)
    last.set(title="Last episode, by opponent" if episode else "By opponent", xlabel="iteration")
    last.legend(frameon=False, fontsize="small", ncols=1 + len(last.get_legend_handles_labels()[1]) // 7)
    return figure


def behaviour(history: Sequence[Row]) -> Figure | None:
    """A panel for each of the game's metrics and for each action, with a line for each episode."""
    lines: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in dict.fromkeys(name for row in reversed(history) for name in row):
        if found := re.fullmatch(r"(actions|game)/(.*)/episode_(\d+)", name, re.DOTALL):
            lines[found[1], found[2]][int(found[3])] = name
    if not (shown := sorted(lines, key=lambda key: key[0] != "game")[:_MOST_PANELS]):
        return None
    episodes = sorted({episode for key in shown for episode in lines[key]})
    colours = dict(zip(episodes, colormaps["Blues"](np.linspace(0.9, 0.35, len(episodes)))[::-1], strict=True))
    figure, panels = _panels(len(shown), width=2.7, height=2.2, across=4)
    for axes, (kind, subject) in zip(panels, shown, strict=True):
        for episode, name in sorted(lines[kind, subject].items()):
            axes.plot(*_series(history, name), ".-", color=colours[episode], linewidth=1, markersize=2)
        axes.set_title(printable(f"Plays {subject}" if kind == "actions" else subject)[:28], parse_math=False)
        axes.set(xlabel="iteration", ylim=(-0.02, 1.02) if kind == "actions" else None)
    if len(episodes) > 1:
        handles = [Line2D([], [], color=colour, label=f"episode {n + 1}") for n, colour in colours.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
        figure.set_figheight(figure.get_figheight() + 0.3)
    return figure


def diagnostics(history: Sequence[Row]) -> Figure:
    figure, panels = _panels(len(_DIAGNOSTICS), width=2.7, height=2.2)
    for axes, (name, title) in zip(panels, _DIAGNOSTICS.items(), strict=True):
        axes.plot(*_series(history, name), ".-", color=_COLOURS["trained"], linewidth=1, markersize=2)
        axes.set(title=title, xlabel="iteration")
    return figure


def lineage(history: Sequence[Row]) -> Figure | None:
    """A population's figure: who copied whom, their scores and settings, and how differently they play."""
    if not (count := len(by_learner(history[0], "reward"))):
        return None
    tuned = [name for name in TUNED if by_learner(history[0], name)]
    figure, (tree, scores, *others, spread) = _panels(3 + len(tuned), width=2.7, height=2.6)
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
    for axes, name in zip([scores, *others], ["validation", *tuned], strict=True):
        for number in range(count):
            axes.plot(*_series(history, f"learners/{number}/{name}"), ".-" if axes is scores else "-", label=number)
        axes.set(title=name.replace("_", " ").capitalize(), xlabel="iteration")
        if name == "learning_rate" and all(min(by_learner(row, name)) > 0 for row in history):
            axes.set_yscale("log")
    scores.legend(title="learner", frameon=False, fontsize="small")
    spread.plot(*_series(history, "learners/diversity"), ".-", color="black")
    spread.set(title="Episodes played differently", xlabel="iteration", ylim=(0, 1.02))
    return figure


def _panels(
    count: int, shared: bool = False, width: float = 3.6, height: float = 3.3, across: int | None = None
) -> tuple[Figure, list[Axes]]:
    columns = min(count, across or count)
    figure = Figure(figsize=(width * columns, height * ceil(count / columns)), layout="constrained")
    panels = list(figure.subplots(ceil(count / columns), columns, sharey=shared, squeeze=False).flat)
    while len(panels) > count:
        panels.pop().remove()
    for axes in panels:
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _series(history: Sequence[Row], name: str) -> tuple[list[int], list[float]]:
    rows = [row for row in history if name in row]
    return [row["iteration"] for row in rows], [row[name] for row in rows]


def _counted_splits(findings: Findings) -> list[str]:
    return [split for split in findings.splits if findings.rows("trained", split)]


def _draw_learning(axes: Axes, history: Sequence[Row]) -> None:
    has_several = any(len(reward_by_episode(row)) > 1 for row in history)
    ends = [("last episode", -1, "-"), ("first episode", 0, ":")] if has_several else [("all opponents", 0, "-")]
    for label, episode, style in ends:
        rewards = [reward_by_episode(row)[episode] for row in history]
        axes.plot([row["iteration"] for row in history], rewards, style, color=_COLOURS["trained"], label=label)
    if (validation := _series(history, VALIDATION_REWARD))[0]:
        axes.plot(*validation, ".-", color="black", linewidth=1, label="validation")
    axes.set(title="During training", xlabel="iteration", ylabel="reward")
    axes.legend(frameon=False, fontsize="small")


def _draw_quartiles(axes: Axes, history: Sequence[Row]) -> None:
    iterations, median = _series(history, "opponents/median")
    if iterations:
        worst, lower, _, upper, best = (_series(history, f"opponents/{name}")[1] for name in QUARTILES)
        for label, low, high, alpha in (("worst to best", worst, best, 0.12), ("middle half", lower, upper, 0.3)):
            axes.fill_between(iterations, low, high, color=_COLOURS["trained"], alpha=alpha, linewidth=0, label=label)
        axes.plot(iterations, median, color=_COLOURS["trained"], label="median")


def _draw_splits(figure: Figure, panels: Sequence[Axes], games: Sequence[Findings]) -> None:
    splits = ((findings, place, split) for findings in games for place, split in enumerate(_counted_splits(findings)))
    for axes, (findings, place, split) in zip(panels, splits, strict=True):
        measure = "pass_at_k" if follows_paper(findings.settings) else "reward"
        (_draw_points if findings.has_one_episode else _draw_curves)(axes, findings, split, measure)
        _draw_yardsticks(axes, findings, split)
        axes.set_title(f"{findings.game}\n{SPLIT_LABELS[split]}".strip())
        axes.set_ylabel("" if place else "Pass@k" if measure == "pass_at_k" else "reward")
    entries = {label: line for axes in panels for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if entries:
        figure.set_figwidth(figure.get_figwidth() + 1.7)
        figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False, fontsize="small")


def _draw_curves(axes: Axes, findings: Findings, split: str, measure: str) -> None:
    for agent in findings.agents:
        rows, colour, weight = findings.rows(agent, split), _COLOURS[agent], 2.2 if agent == "trained" else 1.2
        episodes, style = [row["episode"] + 1 for row in rows], "o-" if len(rows) <= 20 else "-"
        mean, low, high = ([row[measure + end] for row in rows] for end in ("", "_low", "_high"))
        label = findings.label_of(agent)
        axes.plot(episodes, mean, style, color=colour, linewidth=weight, markersize=2 * weight, label=label)
        axes.fill_between(episodes, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel("episode of the trial")


def _draw_points(axes: Axes, findings: Findings, split: str, measure: str) -> None:
    """With one episode there is no curve, so the agents stand side by side."""
    for place, agent in enumerate(findings.agents):
        mean, low, high = (findings.rows(agent, split)[0][measure + end] for end in ("", "_low", "_high"))
        axes.errorbar(place, mean, [[mean - low], [high - mean]], fmt="o", color=_COLOURS[agent], capsize=4)
    labels = [findings.label_of(agent).replace(" ", "\n") for agent in findings.agents]
    axes.set_xticks(range(len(labels)), labels)
    axes.set_xlim(-0.5, len(labels) - 0.5)


def _draw_yardsticks(axes: Axes, findings: Findings, split: str) -> None:
    exact = findings.yardsticks(split).items()
    last = len(findings.agents) - 1 if findings.has_one_episode else findings.settings.evaluation_episodes
    for label, style, value in (
        *((YARDSTICK_LABELS[name], _YARDSTICK_STYLES[name], value) for name, value in exact),
        ("the paper", "*", papers_figures(findings.settings).get((split, ALL))),
        ("can be won", "-.", findings.winnable(split)),
    ):
        if value is not None and style == "*":  # It holds for the last episode alone.
            axes.plot(last, value, "k*", markersize=9, label=label)
        elif value is not None:
            axes.axhline(value, color="black", linestyle=style, linewidth=0.8, label=label)
