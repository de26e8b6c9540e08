"""The tasks of evaluation, besides those of a batch."""

import re
from collections.abc import Sequence
from typing import Any

from prefect import task
from prefect.artifacts import create_table_artifact

from mage_pipeline.config.games import prefix
from mage_pipeline.core.types import Matchup, Trial
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.evaluate import Evaluation, Memories, Summary
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.results import score
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.trials import PlayerRef, load_player
from mage_pipeline.log import say
from mage_pipeline.pipeline.evaluation_run import EvaluationRun
from mage_pipeline.report.findings import AGENT_LABELS, Findings
from mage_pipeline.report.wording import behaviour_sheet, extremes_sheet, reward_sheet
from mage_pipeline.tasks.batch import Batch
from mage_pipeline.tasks.run import CACHED, UNCACHED, Run, Saved


class CachedEvaluation(Evaluation):
    def __init__(self, run: Run, setup: GameSetup, matchups: Sequence[Matchup]) -> None:
        super().__init__(setup, run.engine, matchups)
        self._run, self._batches = run, dict[str, Batch]()

    def play(self, name: str, agent: PlayerRef, memories: Memories) -> list[Trial]:
        game, label = self.setup.label, self.setup.game.prefix + name
        say(f"Evaluating in {game}: {AGENT_LABELS[name]}." if game else f"Evaluating: {AGENT_LABELS[name]}.")
        batch = Batch(self._run, label, agent, self.matchups, evaluating=True, game=game, memories=memories)
        self._batches[name] = batch.play()
        return batch.trials

    def score(self, name: str, trials: Sequence[Trial], trained: Sequence[Trial]) -> Summary:
        reference = self._batches["trained"]
        batch = reference if name == "trained" else self._batches.pop(name)
        return dict(score_trials(self._run, self.setup.label, batch, reference, [*batch.saved, *reference.saved]))

    def exploitability(self, name: str, agent: PlayerRef) -> float | None:
        return measure_exploitability(self._run, self.setup.label, name, agent)


@task(task_run_name="{batch.label}: score", **CACHED)
def score_trials(run: Run, game: str, batch: Batch, trained: Batch, after: Sequence[Saved]) -> Summary:
    return score(run.experiment.setup(game).settings, batch.trials, trained.trials)


@task(task_run_name="{label}: measure exploitability", **CACHED)
def measure_exploitability(run: Run, game: str, label: str, agent: PlayerRef) -> float | None:
    setup = run.experiment.setup(game)
    return exploitability(setup, *(load_player(setup, engine, agent) for engine in run.workers.engines))


@task(task_run_name="compute the exact yardsticks", **CACHED)
def compute_bounds(run: Run, game: str) -> dict[str, Any]:
    return Yardsticks(run.experiment.setup(game)).where_known()


@task(task_run_name="publish the results", **UNCACHED)
def publish_results(evaluation: EvaluationRun, games: Sequence[tuple[Findings, Sequence[Trial]]]) -> None:
    evaluation.publish([findings for findings, _ in games], [trials for _, trials in games])
    for findings, split in [(game, split) for game, _ in games for split in game.splits]:
        for ending, make in (("", reward_sheet), ("-opponents", extremes_sheet), ("-play", behaviour_sheet)):
            if sheet := make(findings, split):
                key = re.sub("[^a-z0-9]", "-", f"evaluation-{prefix(findings.game)}{split}{ending}".lower())
                create_table_artifact(sheet.records(), key=key, description=" ".join(sheet.notes))
