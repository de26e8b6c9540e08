"""The RoShamBo benchmark's three figures (Lanctot et al., 2023), from summary.json or from `eval --json`."""

from pathlib import Path
from typing import Any

import typer

from mage_pipeline.envs.games.roshambo import BOTS, LONGEST
from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.report.text import print_sheet
from mage_pipeline.report.wording import Sheet
from mage_pipeline.storage.files import read_record

HEADER = ["player", "population return", "exploitability", "aggregate", "worst bot", "matches per bot"]


def figures(file: Path) -> list[str]:
    """Scores are per 1,000 throws, in the first match of each trial."""
    results: list[dict[str, Any]] = read_record(file).get("results", [])
    rows = [row for row in results if row["episode"] == 0 and row["opponent"] in BOTS]
    if len(rows) != len(BOTS):
        raise InputError(f"{file} has results against {len(rows)} bots, and the benchmark has {len(BOTS)}.")
    worst = min(rows, key=lambda row: row["reward"])
    population, exploitability = LONGEST * sum(row["reward"] for row in rows) / len(rows), -LONGEST * worst["reward"]
    scores = (f"{score:.1f}" for score in (population, exploitability, population - exploitability))
    return [str(file), *scores, worst["opponent"], str(min(row["trials"] for row in rows))]


def main(summaries: list[Path]) -> None:
    with exit_on_error():
        print_sheet(Sheet(HEADER, [figures(file) for file in summaries]))


if __name__ == "__main__":
    typer.run(main)
