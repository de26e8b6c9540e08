"""The report: one HTML file that needs no network, and in which whatever a model wrote stays text."""

import hashlib
import io
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from mage_pipeline.errors import InputError
from mage_pipeline.report import grids, plot, wording
from mage_pipeline.report.findings import Findings, Row, read_findings
from mage_pipeline.report.trials import Selection, select_trials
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
    sheets = [make(findings, split) for make in (wording.reward_sheet, wording.pass_sheet) for split in findings.splits]
    return {
        "settings": findings.settings,
        "where": f" in {findings.game}" * bool(findings.game),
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
        "details": grids.detail_sheet(findings),
    }


def _pool(findings: Findings, split: str) -> dict[str, Any]:
    return {
        "picture": findings.is_crowded(split) and _picture(plot.distribution(findings, split)),
        "extremes": wording.extremes_sheet(findings, split),
        "grid": grids.opponent_grid(findings, split),
    }


def _league(table: Row) -> dict[str, Any]:
    return {
        **table,
        "warnings": wording.warnings_of(table),
        "standings": wording.standings(table),
        "payoffs": grids.payoff_grid(table),
        "verdicts": wording.verdicts(table),
    }


def _picture(figure: Figure) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "mage"}):  # The same run gives the same bytes.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
