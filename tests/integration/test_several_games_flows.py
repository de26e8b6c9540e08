"""A run of several games, through DVC's stages and the flows."""

from pathlib import Path

import pytest
from support import SMALL, command, write_params

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline import stages
from mage_pipeline.evaluation.results import RESULTS
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.report.findings import read_findings
from mage_pipeline.storage.files import read_json
from mage_pipeline.tables import EPISODES

pytestmark = pytest.mark.usefixtures("connected")


def test_results_the_report_and_the_league_keep_the_games_apart():
    only_random = {"train": [{"name": "random"}], "heldout": []}
    games = {"rps": {"population": only_random}, "Poker": {"name": "kuhn_poker", "population": only_random}}
    games |= {"doors": {"heldout": True}}
    write_params(SMALL, games=games, train={"iterations": 2}, evaluate={"trials": 8}, league={"trials": 8})
    for stage in (stages.resolve, stages.pin, stages.prepare):
        stage(out := Workspace("outputs"))
    for flow in (train, evaluate):
        flow(f"outputs/resolved/{flow.name}/params.yaml", staged=True)
    league()
    stages.resolve(out)
    stages.report(out)

    evaluation = Path("outputs/evaluation")
    found = {findings.game: findings for findings in read_findings(evaluation)}
    assert {label: findings.splits for label, findings in found.items()} == {
        "rps": ["train"],
        "Poker": ["train"],
        "doors": ["heldout"],
    }
    assert found["Poker"].summary["exploitability"] > 0
    assert found["doors"].yardsticks("heldout")["adaptive"] == pytest.approx(1)
    assert {row.game for row in RESULTS.read(evaluation / RESULTS.file)} == {*games}
    assert [*read_json(evaluation / "metrics.json")["games"]] == [*games]
    assert all(row.recap.startswith("I have the") for row in EPISODES.read(evaluation / "trials/Poker" / EPISODES.file))
    for ledger, title in {"rps": "Rock", "kuhn_poker": "Poker"}.items():
        [entrant] = Path("league", ledger, "entrants").iterdir()
        assert read_json(entrant / "state.json")["manner"]["texts"]["title"].startswith(title)

    page = Path("outputs/report/report.html").read_text()
    for heading in ("Does it adapt in Poker?", "By opponent in doors", "League: rps", "League: kuhn_poker"):
        assert heading in page
    assert '"source":"evaluation in doors"' in page
    assert "Runs in doors" in command("compare", "outputs")
    evaluate()  # It knows the folders as its own.
