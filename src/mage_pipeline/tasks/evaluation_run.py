"""The bookkeeping around evaluation: which agents to compare, and publishing their results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.controls import can_play_at_random, memory_controls
from mage_pipeline.evaluation.past import earlier_selves, unseen_by
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import FORMAT, digest_of, read_json, replacing, write_json, write_text
from mage_pipeline.fingerprint import Fingerprint, fingerprint
from mage_pipeline.models.checkpoint import CheckpointState
from mage_pipeline.params import Overrides, to_yaml
from mage_pipeline.report.findings import AGENT_LABELS, Findings
from mage_pipeline.report.metrics import evaluation_curve, evaluation_metrics, headline
from mage_pipeline.report.progress import say
from mage_pipeline.report.text import print_findings
from mage_pipeline.tables import DIFFERENCES, EPISODES, FAILURES, RESULTS, STEPS, Result
from mage_pipeline.tasks.playing import forget_failures, kept_rows, rows
from mage_pipeline.tasks.run import Agent, Ref, Run
from mage_pipeline.tracking import open_store, training_tags
from mage_pipeline.workspace import RUN_RECORD, Workspace, open_stage


class EvaluationRun(Run):
    evaluating = True

    def __init__(self, experiment: Experiment, inputs: Fingerprint, workspace: Workspace, staged: bool) -> None:
        if not (workspace.train / "checkpoint").exists():
            raise InputError(f"{workspace.train} holds no checkpoint. Train first, with the same output folder.")
        self.workspace, self.state = workspace, CheckpointState.read(workspace.train / "checkpoint")
        unseen = unseen_by(workspace.train / "checkpoint", experiment)
        self.staged, self.training = staged, workspace.training_record()
        self.inputs = inputs if unseen is experiment else fingerprint(unseen, "evaluate")
        key = self.inputs.key(self.state.model)
        super().__init__(unseen, self.state.model, key, workspace.work / "evaluate" / key)
        self.episodes = experiment.settings.evaluation_episodes
        self.prepared = self.refer(workspace.prepared_trials) if staged and unseen is experiment else None

        self.agents: dict[str, Agent] = {"random": "random"} if can_play_at_random(experiment) else {}
        for name, folder in earlier_selves(workspace.train / "checkpoint").items():
            self.agents[name] = self.refer(folder) if folder else "base"
        self.agents["trained"] = self.refer(workspace.train / "checkpoint")
        self.memory_controls = dict.fromkeys(memory_controls(experiment), self.agents["trained"])

    @staticmethod
    def announce(agents: Mapping[str, Agent]) -> Iterator[tuple[str, Agent]]:
        for name, agent in agents.items():
            say(f"Evaluating: {AGENT_LABELS[name]}.")
            yield name, agent

    def publish(
        self, scores: Mapping[str, Ref], exploits: Mapping[str, Ref], bounds: Ref, played: Sequence[Ref]
    ) -> None:
        """`played` are the trained agent's trials."""
        controls = {name: self._summarise(scores[name], exploits[name]) for name in scores}
        summary = controls.pop("trained")
        del summary["lead"]
        settings, published = self.experiment.settings, self.workspace.evaluation
        findings = Findings(settings, summary, controls, read_json(self.path(bounds) / "bounds.json")["splits"])
        trained = {"key": self.training["key"], "iteration": self.state.iteration}
        self.workspace.require_own("evaluate", recorded=False)  # A file may have been put there meanwhile.
        with replacing(published) as draft:
            findings.write(draft)
            write_text(draft / "params.yaml", to_yaml(self.inputs.params))
            write_json(draft / "metrics.json", headline(findings))
            write_json(draft / "curve.json", evaluation_curve(findings))
            RESULTS.write(draft / RESULTS.file, (Result(**row) for row in summary["results"] + summary["by_seat"]))
            EPISODES.write(draft / "trials" / EPISODES.file, kept_rows(self, EPISODES, played))
            STEPS.write(draft / "trials" / STEPS.file, kept_rows(self, STEPS, played))
            if failures := list(rows(self, FAILURES, played)):
                FAILURES.write(draft / "trials" / FAILURES.file, failures)
            run_id = self._track(findings, draft)
            write_json(draft / RUN_RECORD, {"format": FORMAT, "mlflow_run": run_id, "trained": trained})
        if not self.staged:  # Under DVC, the report stage shows them.
            print_findings(findings)

    def _track(self, findings: Findings, folder: Path) -> str:
        """In a run of its own, under that of the training. A repeat of the same evaluation adds none."""
        settings = self.experiment.settings
        trained = training_tags(self.training["key"], self.training["checkpoints"]["checkpoint"])
        tags = {"mage.evaluation": digest_of(self.key, trained, findings.agents)}
        with open_store(self.workspace.out, settings.tracking.experiment) as store:
            if earlier := store.find(tags):
                return earlier
            with store.track(tags, parent=store.find(trained)) as tracker:
                tracker.log_settings({"evaluate": settings.evaluate.model_dump()}, {})
                tracker.log_metrics(self.state.iteration, evaluation_metrics(findings))
                tracker.log_files("evaluation", [folder / "summary.json", folder / "controls.json"])
        return tracker.run_id

    def _summarise(self, scores: Ref, exploit: Ref) -> dict[str, Any]:
        return dict(read_json(self.path(scores) / "summary.json")) | {
            "exploitability": read_json(self.path(exploit) / "exploitability.json"),
            "lead": [vars(row) for row in rows(self, DIFFERENCES, [scores])],
        }


@contextmanager
def open_evaluation(params: str, out: str, overrides: Overrides, staged: bool) -> Iterator[EvaluationRun]:
    """`staged`: as a DVC stage, which plays the trials that the `prepare` stage fixed."""
    with (
        open_stage("evaluate", params, out, overrides, staged) as (experiment, inputs, workspace),
        EvaluationRun(experiment, inputs, workspace, staged).connected() as run,
    ):
        forget_failures(run)
        yield run
