"""The small DVC stages around the two flows. Every project's dvc.yaml calls them, so their names must stay."""

import os
import sys
from pathlib import Path

from mage_pipeline.errors import InputError, exit_on_error
from mage_pipeline.experiment import Experiment, load_experiment
from mage_pipeline.files import read_json, write_json
from mage_pipeline.fingerprint import fingerprint
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.models.source import pin_model
from mage_pipeline.process import take_over
from mage_pipeline.tracking import DATABASE, describe_store, relocate_artifacts
from mage_pipeline.workspace import RUN_RECORD, Workspace

_PARAMS = "params.yaml"
_STAGES = ("pin", "train", "evaluate", "report")
_PAGE, _LEAGUE = "report.html", "league.json"


def resolve(workspace: Workspace) -> None:
    """Freeze each stage's inputs. Later stages read these and never params.yaml, which may be edited meanwhile."""
    experiment = load_experiment(_PARAMS)
    workspace.protect_inputs(experiment)
    workspace.require_own("train", "evaluate", "report", recorded=False)  # DVC would delete what is there.
    for stage in _STAGES:
        workspace.write_resolved(stage, fingerprint(experiment, stage))
    write_json(workspace.resolved("report") / _LEAGUE, Ledger(experiment).read_table())
    workspace.adopt_published(experiment.settings.env.timeout)
    relocate(workspace)


def relocate(workspace: Workspace) -> None:
    relocate_artifacts(workspace.out / DATABASE)


def pin(workspace: Workspace) -> None:
    workspace.write_pinned_model(pin_model(_frozen(workspace, "pin").settings.model))


def prepare(workspace: Workspace) -> None:
    # Imported late here and below: `resolve` runs every time, and must stay quick.
    from mage_pipeline.population.sampling import evaluation_matchups
    from mage_pipeline.tables import MATCHUPS

    experiment = _frozen(workspace, "evaluate")
    MATCHUPS.write(workspace.prepared_trials / MATCHUPS.file, evaluation_matchups(experiment))
    write_json(experiment.prepared / "current.json", {"folder": experiment.prepare_data().name})


def report(workspace: Workspace) -> None:
    from mage_pipeline.report.findings import Findings
    from mage_pipeline.report.page import read_history, write_report
    from mage_pipeline.report.plot import save_overview

    table = read_json(workspace.resolved("report") / _LEAGUE)
    write_report(workspace.report / _PAGE, workspace.train, workspace.evaluation, table)
    save_overview(workspace.report / "reward.png", read_history(workspace.train), Findings.read(workspace.evaluation))
    if "MAGE_MAKE_PID" not in os.environ:  # `make run` shows the results last, after DVC's own lines.
        show(workspace)


def show(workspace: Workspace) -> None:
    from mage_pipeline.report.findings import Findings
    from mage_pipeline.report.text import print_findings

    record = read_json(workspace.evaluation / RUN_RECORD)
    print_findings(Findings.read(workspace.evaluation))
    print(f"  Report   {workspace.report / _PAGE}")
    print(f"  Adapter  {workspace.train / 'checkpoint'}")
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
        {each.__name__: each for each in (resolve, relocate, pin, prepare, report, show)}[sys.argv[1]](
            Workspace(Path("outputs"))
        )
