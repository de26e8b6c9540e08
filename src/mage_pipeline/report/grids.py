"""The page's heat maps, and its table of every result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mage_pipeline.report.findings import SPLIT_LABELS, Findings, Row
from mage_pipeline.report.wording import Sheet, signed, with_margin, with_range


class Cell(NamedTuple):
    text: str
    hint: str
    heat: float
    """The strength of the cell's colour, from -1 to 1."""


class Grid(NamedTuple):
    header: Sequence[str]
    rows: Mapping[str, Sequence[Cell | None]]


def opponent_grid(findings: Findings, split: str) -> Grid:
    scale = _scale(findings.summary["results"])
    return Grid(
        [SPLIT_LABELS[split], *(f"episode {n + 1}" for n in range(findings.settings.evaluation_episodes))],
        {
            name: [_cell(row, scale) for row in findings.rows("trained", split, name)]
            for name in findings.opponents(split)
        },
    )


def payoff_grid(table: Row) -> Grid:
    names = [entrant["name"] for entrant in table["entrants"] if not entrant["retired"]]
    scale, cells = _scale(table["payoffs"]), {}
    for row in table["payoffs"]:
        seats = "".join(f", seat {seat} {signed(value)}" for seat, value in enumerate(row["by_seat"]))
        cells[row["player"], row["opponent"]] = _cell(row, scale, seats)
    return Grid(["", *names], {name: [cells.get((name, other)) for other in names] for name in names})


def detail_sheet(findings: Findings) -> Sheet:
    rows = sorted(
        (*findings.summary["results"], *findings.summary["by_seat"]),
        key=lambda row: findings.splits.index(row["split"]),
    )
    return Sheet(
        ["opponent", "split", "seat", "episode", "trials", "reward", "gain", "win", "draw", "loss", "Pass@k"],
        [
            [
                *(row["opponent"], row["split"], "all" if row["seat"] is None else str(row["seat"])),
                *(str(row["episode"] + 1), str(row["trials"]), with_margin(row, "reward"), with_margin(row, "gain")),
                *(with_range(row, name) for name in ("success", "draw", "loss", "pass_at_k")),
            ]
            for row in rows
        ],
    )


def _scale(rows: Iterable[Row]) -> float:
    return float(max((abs(row["reward"]) for row in rows), default=0) or 1)


def _cell(row: Row, scale: float, more: str = "") -> Cell:
    return Cell(signed(row["reward"]), with_margin(row, "reward") + more, round(row["reward"] / scale, 3))
