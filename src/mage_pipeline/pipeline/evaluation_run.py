"""The course of an evaluation in an output folder: which agent it is about, and publishing its results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mage_pipeline.config.params import Overrides, to_yaml
from mage_pipeline.core.types import Trial, finished
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.results import RESULTS, Result
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.heldout import unseen_by
from mage_pipeline.log import say
from mage_pipeline.pipeline.fingerprint import Fingerprint, fingerprint
from mage_pipeline.pipeline.records import log_traces
from mage_pipeline.pipeline.tracking import open_store, run_name, training_tags
from mage_pipeline.pipeline.workspace import RUN_RECORD, Workspace, open_stage
from mage_pipeline.report.findings import Findings, Row, by_game, write_findings
from mage_pipeline.report.metrics import evaluation_curve, evaluation_metrics, headline
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import FORMAT, claim, digest_of, replacing, write_json, write_text
from mage_pipeline.tables import STEPS, save_trials


class EvaluationRun:
    def __init__(self, experiment: Experiment, inputs: Fingerprint, workspace: Workspace, staged: bool) -> None:
        if not (checkpoint := Checkpoint(workspace.train / "checkpoint")).folder.exists():
            raise InputError(f"{workspace.train} holds no checkpoint. Train first, with the same output folder.")
        self._workspace, self._state, self._training = workspace, checkpoint.read_state(), workspace.training_record()
        self.agent = Weights(self._state.model, checkpoint)
        say(f"The trained agent is the checkpoint of iteration {self._state.iteration}.")
        self.experiment = unseen_by(checkpoint, experiment)
        self._inputs = inputs if self.experiment is experiment else fingerprint(self.experiment, "evaluate")
        self.key = self._inputs.key(self._state.model)
        self.folder = workspace.work / "evaluate" / self.key
        self.prepared = workspace.prepared_trials.absolute() if staged and self.experiment is experiment else None
        """Under DVC, the folder of the matchups that the `prepare` stage has fixed."""

    def publish(self, games: Sequence[Findings], played: Sequence[Sequence[Trial]]) -> None:
        """Write the results in each game, and the trained agent's trials."""
        trained = {"key": self._training["key"], "iteration": self._state.iteration}
        self._workspace.require_own("evaluate", recorded=False)  # A file may have been put there meanwhile.
        with replacing(self._workspace.evaluation) as draft:
            _write_results(draft, self._inputs, games, played, {"iteration": self._state.iteration})
            run_id = self._track(games, played, draft)
            write_json(draft / RUN_RECORD, {"format": FORMAT, "mlflow_run": run_id, "trained": trained})

    def _track(self, games: Sequence[Findings], trials: Sequence[Sequence[Trial]], folder: Path) -> str:
        """Log to an MLflow run under that of the training, unless the same evaluation has one. Returns its id."""
        settings = self.experiment.settings
        trained = training_tags(self._training["key"], self._training["checkpoints"]["checkpoint"])
        tags = {"mage.evaluation": digest_of(self.key, trained, *(findings.agents for findings in games))}
        with open_store(self._workspace.out, settings.tracking.experiment) as store:
            if earlier := store.find(tags):
                return earlier
            with store.track(run_name(settings, "evaluate"), tags, parent=store.find(trained)) as tracker:
                tracker.log_settings({"evaluate": settings.evaluate.model_dump()}, {})
                for findings, played in zip(games, trials, strict=True):
                    log_traces(tracker, findings.game, finished(played))
                    tracker.log_metrics(self._state.iteration, evaluation_metrics(findings))
                tracker.log_files("evaluation", [folder / "summary.json", folder / "controls.json"])
        return tracker.run_id


def require_untrained(workspace: Workspace) -> None:
    if workspace.train.exists():
        raise InputError(f"--out: {workspace.out} holds a trained run, which has its own evaluation. Name another.")
    workspace.require_own("evaluate")


def save_evaluation(
    workspace: Workspace, experiment: Experiment, games: Sequence[Findings], played: Sequence[Sequence[Trial]]
) -> None:
    """Write what the flow would, for a player that was not trained in this folder."""
    with claim(workspace.out):
        require_untrained(workspace)
        with replacing(workspace.evaluation) as draft:
            _write_results(draft, fingerprint(experiment, "evaluate"), games, played, {})
            write_json(draft / RUN_RECORD, {"format": FORMAT, "agent": games[0].label})


def _write_results(
    folder: Path, inputs: Fingerprint, games: Sequence[Findings], played: Sequence[Sequence[Trial]], more: Row
) -> None:
    results = [
        Result(**row, game=findings.game or None)
        for findings in games
        for row in findings.summary["results"] + findings.summary["by_seat"]
    ]
    write_findings(folder, games)
    write_text(folder / "params.yaml", to_yaml(inputs.params))
    write_json(folder / "metrics.json", {**more, **by_game(games, headline)})
    write_json(folder / "curve.json", evaluation_curve(games))
    RESULTS.write(folder / RESULTS.file, results)
    for findings, trials in zip(games, played, strict=True):
        save_trials(folder / "trials" / findings.game, trials, STEPS)


@contextmanager
def open_evaluation(params: str, out: str, overrides: Overrides, staged: bool) -> Iterator[EvaluationRun]:
    with open_stage("evaluate", params, out, overrides, staged) as (experiment, inputs, workspace):
        yield EvaluationRun(experiment, inputs, workspace, staged)
