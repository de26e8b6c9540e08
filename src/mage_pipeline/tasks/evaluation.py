"""The tasks of evaluation."""

import re
from collections.abc import Sequence
from typing import Any

from prefect import task
from prefect.artifacts import create_table_artifact

from mage_pipeline.config.games import prefix
from mage_pipeline.evaluation import controls
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.evaluate import Summary
from mage_pipeline.evaluation.exploitability import exploitability
from mage_pipeline.evaluation.results import score
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.wording import behaviour_sheet, extremes_sheet, reward_sheet
from mage_pipeline.rollout.lineup import Contestant, load_player
from mage_pipeline.rollout.matchups import evaluation_matchups
from mage_pipeline.runtime.evaluation_run import EvaluationRun
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.tasks.caching import CACHED, CACHED_FOLDER, UNCACHED, RolloutsRef, Shards, load, store
from mage_pipeline.tasks.run import Run


@task(task_run_name="draw the matchups", **CACHED_FOLDER)
def draw_matchups(run: Run) -> RolloutsRef:
    return store(run, Rollouts(evaluation_matchups(run.experiment)))


@task(task_run_name="{control}: lend memories", **CACHED_FOLDER)
def lend_memories(run: Run, control: str, played: Shards) -> RolloutsRef:
    return store(run, controls.lend_memories(run.experiment, control, load(played)))


@task(task_run_name="{label}: score", **CACHED)
def score_trials(run: Run, label: str, rollouts: Shards, trained: Shards) -> Summary:
    return score(run.experiment.settings, load(rollouts), load(trained))


@task(task_run_name="{label}: measure exploitability", **CACHED)
def measure_exploitability(run: Run, label: str, agent: Contestant) -> float | None:
    return exploitability(run.experiment, load_player(run.experiment, run.engine, agent))


@task(task_run_name="compute the exact yardsticks", **CACHED)
def compute_bounds(run: Run) -> dict[str, Any]:
    return Yardsticks(run.experiment).where_known()


@task(task_run_name="publish the results", **UNCACHED)
def publish_results(evaluation: EvaluationRun, games: Sequence[tuple[Findings, Shards]]) -> None:
    evaluation.publish([findings for findings, _ in games], (load(played) for _, played in games))
    for findings, split in [(game, split) for game, _ in games for split in game.splits]:
        for ending, make in (("", reward_sheet), ("-opponents", extremes_sheet), ("-play", behaviour_sheet)):
            if sheet := make(findings, split):
                key = re.sub("[^a-z0-9]", "-", f"evaluation-{prefix(findings.game)}{split}{ending}".lower())
                create_table_artifact(sheet.records(), key=key, description=" ".join(sheet.notes))
