"""Figures in words, and the tables that the terminal and the page both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mage_pipeline.evaluation.paper import follows_paper, papers_figures
from mage_pipeline.pools import ALL
from mage_pipeline.report.findings import SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row


class Sheet(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}"  # Adding 0 turns -0 into 0.


def with_margin(row: Row, name: str) -> str:
    return f"{signed(row[name])} ±{row[f'{name}_high'] - row[name]:.2f}"


def with_range(row: Row, name: str) -> str:
    """For a share, whose interval is lopsided."""
    return f"{row[name]:.2f} ({row[f'{name}_low']:.2f}-{row[f'{name}_high']:.2f})"


def reward_sheet(findings: Findings, split: str) -> Sheet:
    episodes = [f"episode {n + 1}" for n in range(findings.settings.evaluation_episodes)]
    lines, notes = [], []
    for label, agent, opponent in _lines(findings, split):
        rows, lead = findings.rows(agent, split, opponent), findings.rows(agent, split, opponent, "lead")
        cells = [label, *(with_margin(row, "reward") for row in rows), with_margin(rows[-1], "gain")]
        lines.append(cells + [with_margin(lead[-1], "difference") if lead else ""] * bool(findings.controls))
    if yardsticks := findings.yardsticks(split):
        exact = ", ".join(f"{YARDSTICK_LABELS[name]} {signed(value)}" for name, value in yardsticks.items())
        notes.append(f"Exact, for the last episode: {exact}.")
    if {*findings.opponents(split)} & {*findings.settings.population.set_apart}:
        notes.append("* Reported apart, and not part of 'all'.")
    return Sheet([SPLIT_LABELS[split], *episodes, "gain", *["agent's lead"] * bool(findings.controls)], lines, notes)


def pass_sheet(findings: Findings, split: str) -> Sheet | None:
    """Under the paper's protocol, its measure, with its own figures beside ours."""
    if not follows_paper(findings.settings):
        return None
    paper, lines = papers_figures(findings.settings), []
    for label, agent, opponent in _lines(findings, split):
        theirs = f"{paper[split, opponent]:.3f}" if agent == "trained" and (split, opponent) in paper else ""
        lines.append([label, *(with_range(row, "pass_at_k") for row in findings.rows(agent, split, opponent)), theirs])
    ceiling = findings.winnable(split)
    notes = [] if ceiling is None else [f"Exact: {ceiling:.3f} of the deals can be won at all."]
    passes = [f"Pass@{n + 1}" for n in range(findings.settings.evaluation_episodes)]
    return Sheet([SPLIT_LABELS[split], *passes, "the paper"], lines, notes)


def headlines(findings: Findings) -> dict[str, str]:
    """The agent's last episode in each split, and how much of it comes from memory."""
    figures = {}
    for split in findings.splits:
        if rows := findings.rows("trained", split):
            figures[f"{SPLIT_LABELS[split]}, last episode"] = with_margin(rows[-1], "reward")
    if "no_memory" in findings.controls and (leads := findings.rows("no_memory", "train", table="lead")):
        lead = leads[-1]
        figures["Owed to memory, against training opponents"] = with_margin(lead, "difference")
    return figures


def exploitability_note(findings: Findings) -> str | None:
    known = {
        name: each["exploitability"] for name, each in findings.agents.items() if each["exploitability"] is not None
    }
    # Memory plays no part in the first episode.
    figures = [
        f"{findings.label_of(name)} {value:.3f}"
        for name, value in known.items()
        if name not in ("no_memory", "swapped")
    ]
    return f"Exploitability in the first episode, where equilibrium has 0: {', '.join(figures)}." if figures else None


def _lines(findings: Findings, split: str) -> Iterator[tuple[str, str, str]]:
    """The split's mean for every agent, then each opponent for the agent itself: label, agent and opponent."""
    if findings.rows("trained", split):
        yield from ((f"all, {findings.label_of(agent)}", agent, ALL) for agent in findings.agents)
    for name in findings.opponents(split):
        yield f"  {name}{' *' * (name in findings.settings.population.set_apart)}", "trained", name
