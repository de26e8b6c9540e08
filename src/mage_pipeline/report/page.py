"""The report: one HTML file that needs no network, and in which whatever a model wrote stays text."""

import hashlib
import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple, Self

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mage_pipeline.config.sections import ALL
from mage_pipeline.errors import InputError
from mage_pipeline.report import plot, wording
from mage_pipeline.report.diagnosis import verdict
from mage_pipeline.report.findings import AGENT_LABELS, SPLIT_LABELS, YARDSTICK_LABELS, Findings, Row, read_findings
from mage_pipeline.report.trials import Selection, select_trials
from mage_pipeline.report.wording import Sheet, figure, marked, opponent_columns, signed, with_margin, with_range
from mage_pipeline.storage.files import read_json, read_text, write_text
from mage_pipeline.storage.ownership import require_own_file

_USUAL = Selection()
_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def read_history(train: Path) -> list[Row]:
    """Each iteration's metrics."""
    return [read_json(folder / "metrics.json") | {"iteration": int(folder.name)} for folder in _rollouts(train)]


def write_report(
    path: Path,
    train: Path | None = None,
    evaluation: Path | None = None,
    leagues: Sequence[Row] = (),
    trials: Selection = _USUAL,
) -> None:
    """Write the page, with a section for each part that is given."""
    script = read_text(Path(__file__).with_name("page.js"))
    history = read_history(train) if train else []
    page = _JINJA.get_template("page.html.j2").render(
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        verdict=history and verdict(history),
        evaluations=[*map(_evaluation, read_findings(evaluation))] if evaluation else [],
        learning=history and [_picture(plot.learning(history)), _picture(plot.diagnostics(history))],
        behaviour=(figure := plot.behaviour(history)) and _picture(figure),
        dropped=wording.dropped_in_training(history),
        lineage=history and (figure := plot.lineage(history)) and _picture(figure),
        leagues=[*map(_league, leagues)],
        trials=select_trials(evaluation and evaluation / "trials", _rollouts(train) if train else [], history, trials),
        params=train and read_text(train / "params.yaml"),
    )
    try:
        require_own_page(path)
        write_text(path, page)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from None


def require_own_page(path: Path) -> None:
    require_own_file(path, lambda file: b"<title>MAGE report</title>" in file.read_bytes()[:1000])


def _rollouts(train: Path) -> list[Path]:
    return sorted((train / "rollouts").glob("[0-9]*"))


def _evaluation(findings: Findings) -> dict[str, Any]:
    makers = partial(wording.reward_sheet, by_opponent=False), wording.pass_sheet
    sheets = [make(findings, split) for make in makers for split in findings.splits]
    return {
        "settings": findings.settings,
        "player": findings.settings.model.name if findings.label == AGENT_LABELS["trained"] else findings.label,
        "where": findings.where,
        "has_one_episode": findings.has_one_episode,
        "collapse": wording.collapse_warning(findings),
        "headlines": wording.headlines(findings),
        "picture": _picture(plot.adaptation(findings)),
        "sheets": [sheet for sheet in sheets if sheet],
        "exploitability": wording.exploitability_note(findings),
        "pools": [_pool(findings, split) for split in findings.splits],
        "behaviour": [
            sheet for split in findings.splits if (sheet := wording.behaviour_sheet(findings, split, controls=True))
        ],
        "notes": [sheet for split in findings.splits if (sheet := wording.notes_sheet(findings, split))],
        "hidden": (drawn := plot.hidden_values(findings)) and _picture(drawn),
        "details": detail_sheet(findings),
    }


def _pool(findings: Findings, split: str) -> dict[str, Any]:
    return {
        "picture": findings.is_crowded(split) and _picture(plot.distribution(findings, split)),
        "extremes": wording.extremes_sheet(findings, split),
        "grid": opponent_grid(findings, split),
    }


def _league(table: Row) -> dict[str, Any]:
    return {
        **table,
        "warnings": wording.warnings_of(table),
        "standings": wording.standings(table),
        "payoffs": payoff_grid(table),
        "verdicts": wording.verdicts(table),
    }


def _picture(figure: Figure) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "mage"}):  # The same run gives the same bytes.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"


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
        rows[marked(entry)] = cells = cells | _more_cells(findings, split, entry.name)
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
                *(str(row["episode"] + 1), str(row["trials"])),
                # Those of all seats together stand higher on the page.
                *("" if row["seat"] is None else with_margin(row, name) for name in ("reward", "gain")),
                *(with_range(row, name) for name in ("success", "draw", "loss", "pass_at_k")),
            ]
            for row in sorted(rows, key=lambda row: findings.splits.index(row["split"]))
        ],
        ["For each opponent of a large pool, these are in results.parquet."] if crowded else [],
    )
