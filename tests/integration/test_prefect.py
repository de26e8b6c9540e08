"""What a Prefect user sees of a run."""

import errno
import time
from itertools import pairwise
from pathlib import Path

import pytest
from prefect import get_client, runtime, tags
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, LogFilter
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from support import SMALL, merged, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.core.rollout import Scheduler
from mage_pipeline.pipeline.launch import prefect_api
from mage_pipeline.training import state

pytestmark = pytest.mark.usefixtures("connected")
ONCE = merged(SMALL, trial={"episodes": 2}, train={"iterations": 1}, evaluate={"trials": 2})


def read_when(read, is_complete):
    """The server files tasks and logs in the background."""
    EventsWorker.drain_all(timeout=10)
    APILogWorker.drain_all(timeout=10)
    deadline = time.monotonic() + 120
    while not is_complete(found := read()):
        assert time.monotonic() < deadline, found
        time.sleep(0.2)
    return found


def test_a_run_shows_its_graph_retries_logs_progress_and_results(monkeypatch):
    hiccups, real = [OSError(errno.ESTALE, "Stale file handle")], state.sample_population

    def sample(*arguments):
        if hiccups:
            raise hiccups.pop()
        return real(*arguments)

    monkeypatch.setattr(state, "sample_population", sample)
    write_params(ONCE)
    ids = [flow(return_state=True).state_details.flow_run_id for flow in (train, evaluate)]
    with get_client(sync_client=True) as client:
        tasks = read_when(
            lambda: client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": ids[:1]})),
            lambda tasks: sum(task.state.is_completed() for task in tasks) == 8,
        )
        read_when(
            lambda: client.read_logs(LogFilter(flow_run_id={"any_": ids})),
            lambda logs: any("reward by episode" in log.message for log in logs),
        )
        artifacts = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": ids}))

    names = {task.id: task.name.removeprefix("iteration 1: ") for task in tasks}
    edges = {
        (names[source.id], names[task.id]) for task in tasks for own in task.task_inputs.values() for source in own
    }
    chain = ["sample the population", "play episode 0", "reflect before episode 1", "play episode 1", "assign credit"]
    assert edges >= {*pairwise([*chain, "update the policy", "record"])}
    assert {names[task.id]: task.run_count for task in tasks if task.run_count > 1} == {"sample the population": 2}
    shown = {artifact.key or artifact.type: artifact.data for artifact in artifacts}
    assert (shown["progress"], "all, after training" in shown["evaluation-heldout"]) == (100, True)


def test_tasks_inherit_a_users_tags_but_not_the_one_that_marks_the_flow_run(monkeypatch):
    seen, real = set(), Scheduler.play_out

    def play_out(*arguments):
        seen.add((len(runtime.flow_run.tags), *runtime.task_run.tags))
        return real(*arguments)

    monkeypatch.setattr(Scheduler, "play_out", play_out)
    write_params(ONCE)
    with tags("gpu"), prefect_api(Path("outputs"), ".prefect", meanwhile=lambda: None):
        train()
    assert seen == {(2, "gpu")}
