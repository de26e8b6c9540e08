"""The two phases of the trial loop as tasks, which training and evaluation share."""

from prefect import task

from mage_pipeline.rollout.lineup import Contestant, load_panel
from mage_pipeline.rollout.records import TrialRecords
from mage_pipeline.rollout.trials import Panel
from mage_pipeline.tasks.caching import CACHED_FOLDER, RolloutsRef, load, store
from mage_pipeline.tasks.run import Run

_records = TrialRecords()
"""The next task need not read the earlier episodes again."""


@task(task_run_name="{label}: play episode {episode}", **CACHED_FOLDER)
def play_episode(
    run: Run, agent: Contestant, evaluating: bool, rollouts: RolloutsRef, episode: int, label: str
) -> RolloutsRef:
    return store(run, _panel(run, agent, evaluating).play_episode(load([rollouts]), episode), [rollouts])


@task(task_run_name="{label}: reflect before episode {episode}", **CACHED_FOLDER)
def synthesize_reflections(
    run: Run, agent: Contestant, evaluating: bool, rollouts: RolloutsRef, episode: int, label: str
) -> RolloutsRef:
    return store(run, _panel(run, agent, evaluating).reflect(load([rollouts]), episode), [rollouts])


def _panel(run: Run, agent: Contestant, evaluating: bool) -> Panel:
    return load_panel(run.experiment, run.engine, agent, evaluating, run.shard, _records)
