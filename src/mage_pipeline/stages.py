"""The small DVC stages around the two flows. Every project's dvc.yaml calls them, so their names must stay."""

import os
import shlex
import sys
from pathlib import Path

from mage_pipeline.config.installation import SHIPPED
from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.experiment.trials import evaluation_matchups
from mage_pipeline.league.entrants import league_games
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.models.source import pin_model
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.pipeline.tracking import DATABASE, describe_store, relocate_artifacts
from mage_pipeline.pipeline.workspace import RUN_RECORD, Workspace
from mage_pipeline.process import take_over
from mage_pipeline.storage.files import copy_file, read_json, read_text, write_json
from mage_pipeline.tables import MATCHUPS

_PARAMS, _PIPELINE = "params.yaml", Path("dvc.yaml")
_STAGES = ("pin", "train", "evaluate", "report")
_PAGE, _LEAGUE = "report.html", "league.json"


def resolve(workspace: Workspace) -> None:
    """Freeze each stage's inputs. Later stages read these and never params.yaml, which may be edited meanwhile."""
    if _PIPELINE.is_file() and "outputs/watched" in read_text(_PIPELINE):
        command = shlex.join(["cp", str(SHIPPED / _PIPELINE), str(_PIPELINE)])
        raise InputError(f"{_PIPELINE} is from an earlier release, and would miss some edits. Replace it: {command}")
    experiment = load_experiment(_PARAMS)
    inputs = {stage: fingerprint(experiment, stage) for stage in _STAGES}
    workspace.protect_inputs(experiment)
    workspace.require_own("train", "evaluate", "report", recorded=False)
    for stage in _STAGES:
        workspace.write_resolved(stage, inputs[stage])
    if shown := experiment.settings.warmup.demonstrations:  # DVC keeps this copy with each version of the run.
        copy_file(shown, workspace.resolved("train") / "demonstrations.jsonl")
    ledgers = [*map(Ledger, league_games(experiment))]
    write_json(workspace.resolved("report") / _LEAGUE, [*filter(None, map(Ledger.read_table, ledgers))])
    workspace.adopt_published()
    relocate(workspace)


def relocate(workspace: Workspace) -> None:
    relocate_artifacts(workspace.out / DATABASE)


def pin(workspace: Workspace) -> None:
    workspace.write_pinned_model(pin_model(_frozen(workspace, "pin").settings.model))


def prepare(workspace: Workspace) -> None:
    experiment = _frozen(workspace, "evaluate")
    for setup in experiment.games:
        setup.game.prepare_data()
        MATCHUPS.save(workspace.prepared_trials / setup.label, evaluation_matchups(setup))
    folders = {setup.label or "folder": setup.game.prepare_data().name for setup in experiment.trained_games}
    write_json(experiment.games[0].game.data_root / "current.json", folders)


def report(workspace: Workspace) -> None:
    # These are imported late, here and below, so that `resolve` stays quick.
    from mage_pipeline.report.findings import read_findings
    from mage_pipeline.report.page import read_history, write_report
    from mage_pipeline.report.plot import save_overview

    tables = read_json(workspace.resolved("report") / _LEAGUE)
    write_report(workspace.report / _PAGE, workspace.train, workspace.evaluation, tables)
    save_overview(workspace.report / "reward.png", read_history(workspace.train), read_findings(workspace.evaluation))
    if "MAGE_MAKE_PID" not in os.environ:  # `make run` shows the results last, after DVC's own lines.
        show(workspace)


def show(workspace: Workspace) -> None:
    from mage_pipeline.report.findings import read_findings
    from mage_pipeline.report.text import print_findings

    record = read_json(workspace.evaluation / RUN_RECORD)
    for findings in read_findings(workspace.evaluation):
        print_findings(findings)
    print(f"  Report   {workspace.report / _PAGE}")
    print(f"  Adapter  {workspace.train / 'checkpoint'}, of iteration {record['trained']['iteration']}")
    print(f"  MLflow   run {record['mlflow_run']}, {describe_store(workspace.out)}")
    if not _is_current(workspace):
        print(
            "\nThe settings or their files were edited during this run. These results are for the old ones: run again."
        )


def _frozen(workspace: Workspace, stage: str) -> Experiment:
    experiment = load_experiment(workspace.resolved(stage) / _PARAMS)
    workspace.confirm_resolved(stage, fingerprint(experiment, stage))
    return experiment


def _is_current(workspace: Workspace) -> bool:
    try:
        experiment = load_experiment(_PARAMS)
        return all(workspace.is_resolved(stage, fingerprint(experiment, stage)) for stage in _STAGES)
    except InputError:
        return False


if __name__ == "__main__":
    take_over()
    with exit_on_error():
        stages = {stage.__name__: stage for stage in (resolve, relocate, pin, prepare, report, show)}
        stages[sys.argv[1]](Workspace(Path("outputs")))
