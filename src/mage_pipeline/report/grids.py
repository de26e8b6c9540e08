"""The page's heat maps, and its table of every result."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple, Self

from mage_pipeline.config.sections import ALL
from mage_pipeline.report.findings import SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row
from mage_pipeline.report.wording import Sheet, figure, opponent_columns, signed, with_margin, with_range


class Cell(NamedTuple):
    text: str
    value: float
    """What the cell is sorted by."""
    hint: str = ""
    heat: float = 0.0
    """The strength of the cell's colour, from -1 to 1."""


class Grid(NamedTuple):
    header: Sequence[str]
    rows: Mapping[str, Sequence[Cell | None]]
    note: str = ""


class _Scale(NamedTuple):
    centre: float
    reach: float

    @classmethod
    def of(cls, rewards: Sequence[float]) -> Self:
        """Colours part at 0, or at the median where all rewards have one sign."""
        centre = median(rewards) if rewards and (min(rewards) >= 0 or max(rewards) <= 0) else 0.0
        return cls(centre, max((abs(reward - centre) for reward in rewards), default=0) or 1)

    def cell(self, row: Row, name: str = "reward", more: str = "") -> Cell:
        heat = max(-1, min(1, (row[name] - self.centre) / self.reach)) if name == "reward" else 0
        return Cell(signed(row[name]), round(row[name], 4), with_margin(row, name) + more, round(heat, 2))


def opponent_grid(findings: Findings, split: str) -> Grid:
    """A row for each opponent: the agent's rewards, its controls', and how it played."""
    scale = _Scale.of([row["reward"] for row in findings.summary["results"] if row["split"] == split])
    titles, rows = dict[str, str](), {}
    for entry in findings.settings.population.pool(split):
        columns = opponent_columns(findings, split, entry.name)
        cells = {title: scale.cell(row, name) for title, (row, name) in columns.items()}
        rows[entry.name + " *" * entry.apart] = cells = cells | _more_cells(findings, split, entry.name)
        titles |= dict.fromkeys(cells, "")
    return Grid(
        [SPLIT_LABELS[split], *titles],
        {name: [cells.get(title) for title in titles] for name, cells in rows.items()},
        f"Blue is a reward above {signed(scale.centre)}, and orange one below.",
    )


def _more_cells(findings: Findings, split: str, opponent: str) -> dict[str, Cell]:
    cells = {}
    for lead in findings.rows("no_memory", split, opponent, "lead")[-1:]:
        cells["owed to memory"] = _Scale(0, 1).cell(lead, "difference")
    known = [seat["best_response_by_opponent"].get(opponent) for seat in findings.solved_seats(split)]
    if known and None not in known:
        cells[YARDSTICK_LABELS["best_response"]] = Cell(signed(best := fmean(known)), round(best, 4))
    for row in findings.rows("trained", split, opponent, "behaviour")[-1:]:
        if actions := row["actions"]:
            action = max(actions, key=actions.get)
            cells["commonest action"] = Cell(f"{action:.30} {actions[action]:.0%}", round(actions[action], 4))
        cells |= {f"game: {name}": Cell(figure(value), value) for name, value in row["metrics"].items()}
    return cells


def payoff_grid(table: Row) -> Grid:
    names = [entrant["name"] for entrant in table["entrants"] if not entrant["retired"]]
    scale, cells = _Scale.of([row["reward"] for row in table["payoffs"]]), {}
    for row in table["payoffs"]:
        played = ((seat, value) for seat, value in enumerate(row["by_seat"]) if value is not None)
        seats = "".join(f", seat {seat} {signed(value)}" for seat, value in played)
        cells[row["player"], row["opponent"]] = scale.cell(row, more=seats)
    return Grid(["entrant", *names], {name: [cells.get((name, other)) for other in names] for name in names})


def detail_sheet(findings: Findings) -> Sheet:
    crowded = [split for split in findings.splits if findings.is_crowded(split)]
    rows = [
        row
        for row in (*findings.summary["results"], *findings.summary["by_seat"])
        if row["episode"] in findings.episodes and (row["opponent"] == ALL or row["split"] not in crowded)
    ]
    return Sheet(
        ["opponent", "split", "seat", "episode", "trials", "reward", "gain", "win", "draw", "loss", "Pass@k"],
        [
            [
                *(row["opponent"], row["split"], "all" if row["seat"] is None else str(row["seat"])),
                *(str(row["episode"] + 1), str(row["trials"]), with_margin(row, "reward"), with_margin(row, "gain")),
                *(with_range(row, name) for name in ("success", "draw", "loss", "pass_at_k")),
            ]
            for row in sorted(rows, key=lambda row: findings.splits.index(row["split"]))
        ],
        ["For each opponent of a large pool, these are in results.parquet."] * bool(crowded),
    )
