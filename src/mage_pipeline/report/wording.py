"""Figures in words, and the tables that the terminal and the page both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mage_pipeline.evaluation.paper import follows_paper, papers_figures
from mage_pipeline.report.findings import SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row
from mage_pipeline.storage.rollouts import ALL


class Sheet(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}"  # Adding 0 turns -0 into 0.


def with_margin(row: Row, name: str) -> str:
    """A value with its margin. An interval can be lopsided, and the margin is its longer side."""
    return f"{signed(row[name])} ±{max(row[f'{name}_high'] - row[name], row[name] - row[f'{name}_low']):.2f}"


def with_range(row: Row, name: str) -> str:
    """A share with both ends of its interval."""
    return f"{row[name]:.2f} ({row[f'{name}_low']:.2f}-{row[f'{name}_high']:.2f})"


def reward_sheet(findings: Findings, split: str) -> Sheet:
    episodes = [f"episode {n + 1}" for n in range(findings.settings.evaluation_episodes)]
    lines, notes = [], []
    for label, agent, opponent, table in _lines(findings, split):
        rows, lead = findings.rows(agent, split, opponent, table), findings.rows(agent, split, opponent, "lead")
        cells = [label, *(with_margin(row, "reward") for row in rows), with_margin(rows[-1], "gain")]
        lines.append(cells + [with_margin(lead[-1], "difference") if lead else ""] * bool(findings.controls))
    if yardsticks := findings.yardsticks(split):
        exact = ", ".join(f"{YARDSTICK_LABELS[name]} {signed(value)}" for name, value in yardsticks.items())
        notes.append(f"Exact, for the last episode: {exact}.")
    notes += _caveats(findings, split)
    return Sheet([SPLIT_LABELS[split], *episodes, "gain", *["agent's lead"] * bool(findings.controls)], lines, notes)


def pass_sheet(findings: Findings, split: str) -> Sheet | None:
    """The table of Pass@k, with the paper's figures beside ours. None except under the paper's protocol."""
    if not follows_paper(findings.settings):
        return None
    paper, lines = papers_figures(findings.settings), []
    for label, agent, opponent, table in _lines(findings, split):
        rows = findings.rows(agent, split, opponent, table)
        theirs = f"{paper[split, opponent]:.3f}" if agent == "trained" and (split, opponent) in paper else ""
        lines.append([label, *(with_range(row, "pass_at_k") for row in rows), theirs])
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
        name: summary["exploitability"]
        for name, summary in findings.agents.items()
        if summary["exploitability"] is not None
    }
    # Memory plays no part in the first episode.
    figures = [
        f"{findings.label_of(name)} {value:.3f}"
        for name, value in known.items()
        if name not in ("no_memory", "swapped")
    ]
    return f"Exploitability in the first episode, where equilibrium has 0: {', '.join(figures)}." if figures else None


def _lines(findings: Findings, split: str) -> Iterator[tuple[str, str, str, str]]:
    """The split's mean for every agent, then the agent's own subgroups and opponents: label, agent, opponent, table."""
    if findings.rows("trained", split):
        yield from ((f"all, {findings.label_of(agent)}", agent, ALL, "results") for agent in findings.agents)
    for name, label in {"others": "the unmarked together", "apart": "those marked * together"}.items():
        if findings.rows("trained", split, name, "subgroups"):
            yield f"  {label}", "trained", name, "subgroups"
    for entry in findings.settings.population.pool(split):
        yield f"  {entry.name}{' *' * entry.apart}", "trained", entry.name, "results"


def _caveats(findings: Findings, split: str) -> Iterator[str]:
    """What the means leave out, and the games that did not end by their own rules."""
    pool, each_got = findings.settings.population.pool(split), findings.settings.evaluate.trials
    if unweighted := [entry.name for entry in pool if not entry.weight]:
        yield f"With a weight of 0, and so no part of 'all': {', '.join(unweighted)}."
    if "subgroups" not in findings.summary and any(entry.apart for entry in pool):
        yield "The release that made these results left those marked * out of 'all'. Evaluate again to include them."
    for agent in findings.agents:
        played = sum(findings.rows(agent, split, entry.name)[0]["trials"] for entry in pool)
        if dropped := each_got * len(pool) - played:
            label = findings.label_of(agent)
            yield f"Dropped, {label}: {dropped} of {dropped + played} trials failed, and are left out."
    if (rows := findings.rows("trained", split)) and (share := rows[-1].get("forfeit")):
        yield f"Forfeits: a player ran out of turns in {share:.1%} of the agent's last episodes."


def dropped_in_training(history: Sequence[Row]) -> str | None:
    shares = [row["failed_share"] for row in history if row.get("failed_share")]
    if not shares:
        return None
    share = sum(shares) / len(history)
    return f"Dropped: {share:.2%} of the training trials failed, in {len(shares)} iterations, and are left out."
