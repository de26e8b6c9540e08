"""Results as tables in the terminal."""

from fractions import Fraction

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mage_pipeline.log import printable
from mage_pipeline.report.findings import YARDSTICK_LABELS, Findings, Row
from mage_pipeline.report.wording import Sheet, exploitability_note, pass_sheet, reward_sheet, signed


def print_sheet(sheet: Sheet) -> None:
    table = Table(*(Column(Text(printable(title))) for title in sheet.header), box=box.SIMPLE_HEAD)
    for row in sheet.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=1000, highlight=False).print(table)  # Wide enough that no figure is cut.
    for note in sheet.notes:
        print(printable(f"  {note}"))


def print_findings(findings: Findings) -> None:
    lead = " The lead is in the last episode, on the same trials." * bool(findings.controls)
    print(f"\n  Reward, with 95% intervals. The gain is from the first episode to the last.{lead}")
    for make in (reward_sheet, pass_sheet):
        for split in findings.splits:
            if sheet := make(findings, split):
                print_sheet(sheet)
    if note := exploitability_note(findings):
        print(f"\n  {note}")
    print()


def print_bounds(bounds: Row) -> None:
    seats = bounds["seats"]
    rows = [[label, *(_exact(seat[name]) for seat in seats)] for name, label in YARDSTICK_LABELS.items()]
    for name in seats[0]["best_response_by_opponent"]:
        rows.append([f"  {name}", *(_exact(seat["best_response_by_opponent"][name]) for seat in seats)])
    rows.append(
        [f"Pass@{bounds['episodes']} of uniform play", *(_exact(seat["uniform_pass_at_k"][-1]) for seat in seats)]
    )
    rows.append(["share of deals that can be won", *(_exact(seat["winnable"]) for seat in seats)])
    print_sheet(Sheet([f"Reward in episode {bounds['episodes']}", *(f"seat {seat['seat']}" for seat in seats)], rows))


def _exact(value: float) -> str:
    fraction = Fraction(value).limit_denominator(10_000)
    return f"{signed(value, 4)}  {fraction if abs(fraction - value) < 1e-13 else ''}"
