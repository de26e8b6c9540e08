"""Figures in words, and the tables that the terminal and the page both show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mage_pipeline.config import OpponentConfig
from mage_pipeline.config.sections import ALL
from mage_pipeline.errors import listing
from mage_pipeline.report.findings import SPLIT_LABELS, Findings, Row, follows_paper, papers_figures, yardstick_label
from mage_pipeline.training.metrics import quartiles

EXTREMES = 5
"""So many of a large pool's best opponents are listed, and as many of its worst."""


class Sheet(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]


def signed(value: float, digits: int = 2) -> str:
    return f"{round(value, digits) + 0.0:+.{digits}f}"  # Adding 0 turns -0 into 0.


def figure(value: float) -> str:
    """A number of unknown size."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")


def marked(entry: OpponentConfig) -> str:
    return f"{entry.name} *" if entry.apart else entry.name


def with_margin(row: Row, name: str) -> str:
    """A value with its margin. An interval can be lopsided, and the margin is its longer side."""
    return f"{signed(row[name])} ±{max(row[f'{name}_high'] - row[name], row[name] - row[f'{name}_low']):.2f}"


def with_range(row: Row, name: str) -> str:
    """A share with both ends of its interval. It is empty if the game has no such share."""
    if row[name] is None:
        return ""
    return f"{row[name]:.2f} ({row[f'{name}_low']:.2f}-{row[f'{name}_high']:.2f})"


def reward_sheet(findings: Findings, split: str, by_opponent: bool = True) -> Sheet:
    lines, notes = [], []
    for label, agent, opponent, table in _lines(findings, split, by_opponent):
        rows, lead = findings.rows(agent, split, opponent, table), findings.rows(agent, split, opponent, "lead")
        cells = [label, *(with_margin(*cell) for cell in _reward_columns(findings, rows).values())]
        if findings.controls:
            cells.append(with_margin(lead[-1], "difference") if lead else "")
        lines.append(cells)
    if yardsticks := findings.yardsticks(split):
        seats = findings.solved_seats(split)
        exact = ", ".join(f"{yardstick_label(name, seats)} {signed(value)}" for name, value in yardsticks.items())
        notes.append(f"Exact: {exact}." if findings.has_one_episode else f"Exact, for the last episode: {exact}.")
    notes += _caveats(findings, split)
    titles = _reward_columns(findings, findings.rows("trained", split, findings.opponents(split)[0]))
    header = [SPLIT_LABELS[split], *titles]
    return Sheet([*header, "agent's lead"] if findings.controls else header, lines, notes)


def _reward_columns(findings: Findings, rows: Sequence[Row]) -> dict[str, tuple[Row, str]]:
    """By each column's title, the row and the name of the figure that it shows."""
    if findings.has_one_episode:
        return {"reward": (rows[0], "reward")}
    return {f"episode {n + 1}": (rows[n], "reward") for n in findings.episodes} | {"gain": (rows[-1], "gain")}


def opponent_columns(findings: Findings, split: str, opponent: str) -> dict[str, tuple[Row, str]]:
    """The agent's rewards against one opponent, and the last episode of the controls that are nearest to it."""
    controls = (name for name in ("warmup", "no_memory", "swapped") if name in findings.controls)
    return _reward_columns(findings, findings.rows("trained", split, opponent)) | {
        findings.label_of(name): (findings.rows(name, split, opponent)[-1], "reward") for name in controls
    }


def extremes_sheet(findings: Findings, split: str) -> Sheet | None:
    """The opponents of a large pool against which the agent does best and worst."""
    if not findings.is_crowded(split):
        return None
    rewards = findings.last_rewards("trained", split)
    places = [*range(EXTREMES), *range(len(rewards) - EXTREMES, len(rewards))]
    names, lines = list(rewards), []
    for place in places:
        columns = opponent_columns(findings, split, names[place])
        lines.append([f"{place + 1}. {names[place]}", *(with_margin(*cell) for cell in columns.values())])
    spread = ", ".join(f"{name.replace('_', ' ')} {signed(v)}" for name, v in quartiles([*rewards.values()]).items())
    when = "" if findings.has_one_episode else ", in the last episode"
    notes = [f"Over the {len(names)} opponents{when}: {spread}."]
    if "no_memory" in findings.controls:
        leads = [findings.rows("no_memory", split, name, "lead")[-1:] for name in names]
        helps = sum(lead["difference_low"] > 0 for own in leads for lead in own)
        harms = sum(lead["difference_high"] < 0 for own in leads for lead in own)
        notes.append(f"Memory helps against {helps} of them and harms against {harms}, by their 95% intervals.")
    return Sheet([f"{SPLIT_LABELS[split]}, best and worst", *columns], lines, notes)


def behaviour_sheet(findings: Findings, split: str, controls: bool = False) -> Sheet | None:
    """The shares of the agent's actions and the game's metrics by episode. With `controls`, also their last episode."""
    own = [row for row in findings.rows("trained", split, table="behaviour") if row["episode"] in findings.episodes]
    columns = {findings.label if findings.has_one_episode else f"episode {row['episode'] + 1}": row for row in own}
    if controls:
        for name in findings.controls:
            columns |= {findings.label_of(name): row for row in findings.rows(name, split, table="behaviour")[-1:]}
    shares, metrics = ([row[part] for row in columns.values()] for part in ("actions", "metrics"))
    lines = [
        [f"plays {action:.40}", *(f"{named[action]:.0%}" if action in named else "" for named in shares)]
        for action in sorted({action for named in shares for action in named})
    ]
    for name in dict.fromkeys(name for named in metrics for name in named):
        lines.append([name, *(figure(named[name]) if name in named else "" for named in metrics)])
    return Sheet([f"Play against {SPLIT_LABELS[split].lower()}", *columns], lines) if lines else None


def notes_sheet(findings: Findings, split: str) -> Sheet | None:
    """The commonest notes, each with the episodes on either side of it."""
    if not (notes := findings.summary.get("notes", {}).get(split)):
        return None

    def shares(named: Row) -> str:
        return ", ".join(f"{name:.80} ({named[name]:.0%})" for name in sorted(named, key=lambda key: -named[key])[:3])

    def play(row: Row) -> str:
        metrics = (f"{name} {figure(value)}" for name, value in row["metrics"].items())
        return "; ".join(filter(None, [shares(row["actions"]), *metrics]))

    lines = [
        [
            *(f"{row['note']:.300}", f"{row['share']:.0%}", shares(row["opponents"]), shares(row["facts"])),
            *(play(row["before"]), signed(row["before"]["reward"]), play(row["after"]), signed(row["after"]["reward"])),
        ]
        for row in notes["commonest"]
    ]
    remarks = [f"Of {notes['written']:,} notes, {notes['distinct']:,} differ."]
    if notes["true_share"] is not None:
        remarks.append(f"{notes['true_share']:.0%} hold the fact of the episode before them, word for word.")
    header = [
        "share",
        "written about",
        "the game's facts",
        "play before",
        "reward before",
        "play after",
        "reward after",
    ]
    return Sheet([f"Notes on {SPLIT_LABELS[split].lower()}", *header], lines, remarks)


def pass_sheet(findings: Findings, split: str) -> Sheet | None:
    """The table of Pass@k, with the paper's figures beside ours. None except under the paper's protocol."""
    if not follows_paper(findings.settings):
        return None
    paper, lines = papers_figures(findings.settings), []
    for label, agent, opponent, table in _lines(findings, split):
        rows = findings.rows(agent, split, opponent, table)
        theirs = f"{paper[split, opponent]:.3f}" if agent == "trained" and (split, opponent) in paper else ""
        lines.append([label, *(with_range(rows[n], "pass_at_k") for n in findings.episodes), theirs])
    ceiling = findings.winnable(split)
    notes = [] if ceiling is None else [f"Exact: {ceiling:.3f} of the deals can be won at all."]
    passes = [f"Pass@{n + 1}" for n in findings.episodes]
    return Sheet([SPLIT_LABELS[split], *passes, "the paper"], lines, notes)


def headlines(findings: Findings) -> dict[str, str]:
    """The agent's last episode in each split, and how much of it comes from memory."""
    figures = {}
    for split in findings.splits:
        if rows := findings.rows("trained", split):
            label = SPLIT_LABELS[split] if findings.has_one_episode else f"{SPLIT_LABELS[split]}, last episode"
            figures[label] = with_margin(rows[-1], "reward")
    for split in findings.splits:
        if leads := findings.rows("no_memory", split, table="lead"):
            figures[f"Owed to memory, against {SPLIT_LABELS[split].lower()}"] = with_margin(leads[-1], "difference")
    return figures


def collapse_warning(findings: Findings) -> str | None:
    if not (habit := findings.summary.get("collapse")):
        return None
    share, action = habit["share"], habit["action"][:80]
    return f"The agent's policy has collapsed onto one action: {share:.0%} of its choices were {action!r}."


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


def _lines(findings: Findings, split: str, by_opponent: bool = True) -> Iterator[tuple[str, str, str, str]]:
    """The split's mean for every agent, then the agent's own subgroups and opponents: label, agent, opponent, table."""
    if findings.rows("trained", split):
        yield from ((f"all, {findings.label_of(agent)}", agent, ALL, "results") for agent in findings.agents)
    for name, label in {"others": "the unmarked together", "apart": "those marked * together"}.items():
        if findings.rows("trained", split, name, "subgroups"):
            yield f"  {label}", "trained", name, "subgroups"
    if by_opponent and not findings.is_crowded(split):
        for entry in findings.settings.population.pool(split):
            yield f"  {marked(entry)}", "trained", entry.name, "results"


def _caveats(findings: Findings, split: str) -> Iterator[str]:
    """What the means leave out, and the games that did not end by their own rules."""
    pool, each_got = findings.settings.population.pool(split), findings.settings.evaluate.trials
    if unweighted := [entry.name for entry in pool if not entry.weight]:
        names = listing(unweighted, 10)
        yield f"With a weight of 0, and so no part of 'all': {names}."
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


def standings(table: Row) -> Sheet:
    rows = []
    for entrant in table["entrants"]:
        marks = {
            "champion": entrant["name"] == table["champion"],
            "anchor": entrant["name"] == table["anchor"],
            "opponent": entrant.get("opponent"),
            "retired": entrant["retired"],
            "broken": entrant["broken"],
        }
        rating = "" if entrant["rating"] is None else with_margin(entrant, "rating")
        rows.append([entrant["name"], entrant["kind"], rating, ", ".join(mark for mark in marks if marks[mark])])
    return Sheet(["entrant", "kind", "rating", "status"], rows)


def verdicts(table: Row) -> Sheet:
    rows = [
        [
            verdict["challenger"],
            verdict["incumbent"],
            verdict["date"],
            with_margin(verdict, "lead"),
            "yes" if verdict["promoted"] else "no",
        ]
        for verdict in reversed(table["verdicts"])
    ]
    return Sheet(["challenger", "incumbent", "date", "lead", "promoted"], rows)


def warnings_of(table: Row) -> list[str]:
    warnings = [
        f"{entrant['name']} is broken: {entrant['broken']}" for entrant in table["entrants"] if entrant["broken"]
    ]
    if dropped := sum(table["trials"] - payoff.get("deals", table["trials"]) for payoff in table["payoffs"]) // 2:
        warnings.append(f"Dropped: {dropped} deals failed, and are left out of their matches.")
    if worse := table["regression"]:
        lead = with_margin(worse, "lead")
        warnings.insert(0, f"Regression: the newest checkpoint, {worse['name']}, rates {lead} against the champion.")
    return warnings
