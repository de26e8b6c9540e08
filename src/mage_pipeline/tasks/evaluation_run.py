"""The bookkeeping around evaluation: which agents to compare, and publishing their results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.results import as_summary
from mage_pipeline.experiment import ALL, Experiment
from mage_pipeline.files import FORMAT, replacing, write_json
from mage_pipeline.fingerprint import Fingerprint
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.report.metrics import evaluation_metrics, headline
from mage_pipeline.report.progress import say
from mage_pipeline.report.text import AGENT_LABELS, print_results
from mage_pipeline.tables import EPISODES, RESULTS, STEPS, Result
from mage_pipeline.tasks.playing import rows
from mage_pipeline.tasks.run import Ref, Run
from mage_pipeline.tracking import track
from mage_pipeline.workspace import RUN_RECORD, Workspace, open_stage


class EvaluationRun(Run):
    evaluating = True

    def __init__(self, experiment: Experiment, inputs: Fingerprint, workspace: Workspace, staged: bool) -> None:
        if not (workspace.train / "checkpoint").exists():
            raise InputError(f"{workspace.train} holds no checkpoint. Train first, with the same output folder.")
        self.workspace, self.state = workspace, CheckpointState.read(workspace.train / "checkpoint")
        self.training = workspace.training_record()
        key = inputs.key(self.state.model)
        super().__init__(experiment, self.state.model, key, workspace.work / "evaluate" / key)
        self.episodes = experiment.evaluation_episodes
        self.prepared = self.refer(workspace.prepared_trials) if staged else None

    def agents(self) -> Iterator[tuple[str, Ref | None]]:
        """The controls, and then the trained agent."""
        train = self.workspace.train
        folders: dict[str, Path | None] = {"base": None, "warmup": train / "start", "trained": train / "checkpoint"}
        if not self.training["warmed_up"]:
            del folders["warmup"]
        for name, folder in folders.items():
            say(f"Evaluating the agent {AGENT_LABELS[name]}.")
            yield name, self.refer(folder) if folder else None

    def publish(self, scores: Mapping[str, Ref], played: Sequence[Ref]) -> None:
        """`played` are the trained agent's trials."""
        results = {agent: list(rows(self, RESULTS, [ref])) for agent, ref in scores.items()}
        settings, apart, published = self.experiment.settings, self.experiment.set_apart, self.workspace.evaluation
        with track(self.workspace.out, settings.tracking.experiment, self.training["key"]) as tracker:
            with replacing(published) as draft:
                self._write_results(draft, results)
                EPISODES.write(draft / "trials" / EPISODES.file, rows(self, EPISODES, played))
                STEPS.write(draft / "trials" / STEPS.file, rows(self, STEPS, played))
                write_json(draft / RUN_RECORD, {"format": FORMAT, "mlflow_run": tracker.run_id, "apart": apart})
            tracker.log_settings({}, {"evaluate": settings.evaluate.model_dump()})
            for agent, each in results.items():
                tracker.log_metrics(self.state.iteration, evaluation_metrics(agent, each))
            tracker.log_files("evaluation", [published / "summary.json", published / "controls.json"])
        if self.prepared is None:  # Under DVC, the report stage shows them.
            print_results({agent: as_summary(each)["results"] for agent, each in results.items()}, apart)

    @staticmethod
    def _write_results(folder: Path, results: Mapping[str, list[Result]]) -> None:
        RESULTS.write(folder / RESULTS.file, results["trained"])
        write_json(folder / "summary.json", as_summary(results["trained"]))
        controls = {agent: as_summary(each) for agent, each in results.items() if agent != "trained"}
        write_json(folder / "controls.json", controls)
        write_json(folder / "metrics.json", headline(results["trained"]))
        curve: dict[int, dict[str, float]] = {}
        for agent, each in results.items():
            for row in each:
                if row.opponent == ALL:
                    curve.setdefault(row.episode, {"episode": row.episode})[f"{row.split}_{agent}"] = row.reward
        write_json(folder / "curve.json", list(curve.values()))


@contextmanager
def open_evaluation(params: str, out: str, staged: bool) -> Iterator[EvaluationRun]:
    """`staged`: as a DVC stage, which plays the trials that the `prepare` stage fixed."""
    with (
        open_stage("evaluate", params, out, staged) as (experiment, inputs, workspace),
        EvaluationRun(experiment, inputs, workspace, staged).connected() as run,
    ):
        yield run
