"""Results as tables in the terminal."""

from collections.abc import Sequence
from fractions import Fraction

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mage_pipeline.log import printable
from mage_pipeline.report.findings import YARDSTICK_LABELS, Findings, Row, all_have, yardstick_label
from mage_pipeline.report.wording import (
    EXTREMES,
    Sheet,
    behaviour_sheet,
    collapse_warning,
    exploitability_note,
    extremes_sheet,
    pass_sheet,
    reward_sheet,
    signed,
)
from mage_pipeline.training.metrics import FEW_OPPONENTS


def print_sheet(sheet: Sheet) -> None:
    table = Table(*(Column(Text(printable(title))) for title in sheet.header), box=box.SIMPLE_HEAD)
    for row in sheet.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1000, highlight=False).print(table)  # Wide enough that no figure is cut.
    for note in sheet.notes:
        print(printable(f"  {note}"))


def print_findings(findings: Findings) -> None:
    how = "" if findings.has_one_episode else " The gain is from the first episode to the last."
    if findings.controls:
        when = "" if findings.has_one_episode else " in the last episode,"
        how += f" The lead is{when} on the same trials."
    print(f"\n  Reward{findings.where}, with 95% intervals.{how}")
    for make in (reward_sheet, extremes_sheet, pass_sheet, behaviour_sheet):
        for split in findings.splits:
            if sheet := make(findings, split):
                print_sheet(sheet)
    if note := exploitability_note(findings):
        print(f"\n  {note}")
    if warning := collapse_warning(findings):
        print(printable(f"\n  Warning: {warning}"))
    print()


def print_bounds(bounds: Row) -> None:
    seats, episodes = bounds["seats"], bounds["episodes"]
    rows = [
        [yardstick_label(name, seats), *(_exact(seat[name]) for seat in seats)]
        for name in YARDSTICK_LABELS
        if all_have(seats, name)
    ]
    rows += _by_opponent([seat["best_response_by_opponent"] for seat in seats])
    if all_have(seats, "uniform_pass_at_k"):
        rows.append([f"Pass@{episodes} of uniform play", *(_exact(seat["uniform_pass_at_k"][-1]) for seat in seats)])
    if all_have(seats, "winnable"):
        rows.append(["share of deals that can be won", *(_exact(seat["winnable"]) for seat in seats)])
    print_sheet(Sheet([f"Reward in episode {episodes}", *(f"seat {seat['seat']}" for seat in seats)], rows))


def _by_opponent(seats: Sequence[Row]) -> list[list[str]]:
    """A line for each opponent, or in a large pool, for the highest and the lowest."""
    lines = {name: [f"  {name}", *(_exact(seat[name]) for seat in seats)] for name in seats[0]}
    if len(lines) <= FEW_OPPONENTS:
        return list(lines.values())
    ranked = [lines[name] for name in sorted(lines, key=lambda name: -sum(seat[name] for seat in seats))]
    return [*ranked[:EXTREMES], [f"  ({len(lines) - 2 * EXTREMES} more, which --json lists)"], *ranked[-EXTREMES:]]


def _exact(value: float) -> str:
    fraction = Fraction(value).limit_denominator(10_000)
    return f"{signed(value, 4)}  {fraction if abs(fraction - value) < 1e-13 else ''}"
