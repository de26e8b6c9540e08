"""Faults from outside. Each must end in one clear message, and a rerun in the unbroken run's result."""

import os
import select
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from random import Random
from statistics import median

import httpx
import psutil
import pytest
from mlflow import MlflowClient
from project import Project, iterations_run

from mage_pipeline.storage.files import read_json
from mage_pipeline.runtime.server import private_server

pytestmark = pytest.mark.slow
TRAIN = ("python", "-m", "flows.train")
ITERATIONS = 16


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prefect_url):
    project = Project(tmp_path_factory.mktemp("unbroken") / "project", prefect_url).create()
    project.run(*TRAIN)
    return project


@pytest.fixture
def project(tmp_path, prefect_url):
    project = Project(tmp_path / "project", prefect_url).create()
    yield project
    assert_nothing_runs_in(project.folder)


def processes_in(folder):
    everything = psutil.process_iter(["cwd"])
    return [each for each in everything if each.info["cwd"] == str(folder) and each.pid != os.getpid()]


def assert_nothing_runs_in(folder):
    deadline = time.monotonic() + 30
    while left := processes_in(folder):
        assert time.monotonic() < deadline, left
        time.sleep(0.2)


def failure_of(process, status=1):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output.strip().splitlines()[-1]


def flow_states(url, newest):
    query = {"sort": "START_TIME_DESC", "limit": newest}
    return [run["state_type"] for run in httpx.post(f"{url}/flow_runs/filter", json=query, trust_env=False).json()]


def assert_one_record(store, iterations=ITERATIONS):
    client = MlflowClient(store)
    [run] = client.search_runs([client.get_experiment_by_name("mage").experiment_id], "tags.`mage.key` LIKE '%'")
    assert run.info.status == "FINISHED"
    for name in run.data.metrics:
        steps = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, name))
        assert steps == (list(range(1, iterations + 1)) if name == "loss" else sorted({*steps}))


def test_after_ctrl_c_and_then_kill_9_no_flow_run_is_left_running(project, unbroken, prefect_url):
    with project.start_training(*TRAIN) as process:
        process.send_signal(signal.SIGINT)
        assert failure_of(process, 130).startswith("Interrupted. Finished work is kept")
    assert flow_states(prefect_url, 1) == ["CRASHED"]
    with project.start_training(*TRAIN) as process:
        process.kill()
    assert flow_states(prefect_url, 1) == ["RUNNING"]
    assert iterations_run(project.run(*TRAIN))[0] > 2
    assert flow_states(prefect_url, 3) == ["COMPLETED", "CRASHED", "CRASHED"]
    assert project.checkpoint == unbroken.checkpoint
    assert_one_record(f"sqlite:///{project.folder}/outputs/mlflow.db")


def test_a_second_run_on_the_folder_is_turned_away_and_the_first_goes_on(project, unbroken, prefect_url):
    with project.start_training(*TRAIN) as first:
        first.send_signal(signal.SIGSTOP)
        try:
            assert "another run is using outputs" in failure_of(project.start(*TRAIN))
            assert flow_states(prefect_url, 1) == ["RUNNING"]
        finally:
            first.send_signal(signal.SIGCONT)
        first.communicate(timeout=300)
    assert project.checkpoint == unbroken.checkpoint


def test_when_the_prefect_server_stops_a_private_one_can_finish_the_run(project, unbroken, tmp_path):
    with ExitStack() as server:
        project.env["PREFECT_API_URL"] = server.enter_context(private_server(tmp_path / "prefect"))
        project.env["PREFECT_CLIENT_MAX_RETRIES"] = "1"
        with project.start_training(*TRAIN) as process:
            process.send_signal(signal.SIGSTOP)
            server.close()
            process.send_signal(signal.SIGCONT)
            assert "the Prefect server does not answer" in failure_of(process)
    assert "the Prefect server does not answer" in failure_of(project.start(*TRAIN))

    del project.env["PREFECT_API_URL"]
    (project.folder / "outputs/.prefect").mkdir()
    (project.folder / "outputs/.prefect/prefect.db").write_text("What is left of an earlier database.")
    assert 1 not in iterations_run(project.run(*TRAIN))
    assert project.checkpoint == unbroken.checkpoint


def start_mlflow(folder, port):
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", f"{folder}/artifacts"]
    server = psutil.Popen(
        [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--workers",
            "1",
            *store,
        ],
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        cwd=folder,
        start_new_session=True,
    )
    while server.poll() is None:
        with suppress(httpx.TransportError):
            httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=120)
            return server
        time.sleep(0.5)
    pytest.fail("MLflow did not start.")


def stop(server):
    os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def test_when_the_mlflow_server_is_back_it_gets_each_step_once_and_no_password_was_shown(project, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.env |= {
        "MLFLOW_TRACKING_URI": f"http://me:not-for-logs@127.0.0.1:{port}",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    }
    with ExitStack() as running:
        running.callback(stop, start_mlflow(tmp_path, port))
        with project.start_training(*TRAIN) as process:
            running.close()
            message = failure_of(process)
        assert message.startswith("Error: MLflow failed")
        assert "not-for-logs" not in message
        running.callback(stop, start_mlflow(tmp_path, port))
        assert 1 not in iterations_run(project.run(*TRAIN))
    assert project.checkpoint == unbroken.checkpoint
    assert_one_record(f"sqlite:///{tmp_path}/mlflow.db")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"not-for-logs" in file.read_bytes()]


@pytest.mark.parametrize("server", ["shared", "private"])
def test_a_full_disk_stops_the_run_until_there_is_room(project, unbroken, server):
    if server == "private":
        del project.env["PREFECT_API_URL"]
    (project.folder / "outputs").mkdir()
    # The small disk exists only for processes that enter this one's mount namespace.
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    mount = "mount -t tmpfs -o size=64m small outputs && echo mounted && exec cat"
    with subprocess.Popen(
        ["unshare", "--mount", *as_root, "sh", "-c", mount] if shutil.which("unshare") else ["true"],
        cwd=project.folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("this system gives no mount namespace")
        user = ["--user", "--preserve-credentials"] if as_root else []
        enter = ["nsenter", f"--target={holder.pid}", "--mount", "--wd", *user]
        project.env["PREFECT_CLIENT_MAX_RETRIES"] = "1"
        with project.start_training(*enter, *TRAIN) as process:
            project.run(*enter, "sh", "-c", "cat /dev/zero > outputs/filler", status=1)
            assert failure_of(process).startswith("Error: the disk is full")
        project.run(*enter, "rm", "outputs/filler")
        assert 1 not in iterations_run(project.run(*enter, *TRAIN))
        state = project.run(*enter, "cat", "outputs/train/checkpoint/state.json")
    assert state == (unbroken.folder / "outputs/train/checkpoint/state.json").read_text()


@pytest.mark.parametrize("server", ["shared", "private"])
def test_a_file_size_limit_is_named(project, server):
    if server == "private":
        del project.env["PREFECT_API_URL"]
    limited = project.start("bash", "-c", f"ulimit -f 100 && exec {' '.join(TRAIN)}")
    assert "file-size limit of 100 KiB. Raise `ulimit -f`" in failure_of(limited)


def test_a_proxy_is_not_asked_for_the_server_on_loopback(project):
    project.edit(train={"iterations": 1})
    project.env = {name: value for name, value in project.env.items() if not name.lower().endswith("_proxy")}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        project.env["HTTP_PROXY"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        assert iterations_run(project.run(*TRAIN)) == [1]
        assert select.select([proxy], [], [], 0)[0] == []


@pytest.mark.soak
def test_twenty_kills_at_random_moments(tmp_path):
    """Each comes a random time after a line of the output, so that the short stages get their share."""
    reference, project, rng = Project(tmp_path / "reference").create(), Project(tmp_path / "killed").create(), Random(0)
    for each in (reference, project):
        each.edit(train={"iterations": 80}, evaluate={"trials": 128})
    reference.run("git", "init")
    reference.run("dvc", "repro", "evaluate")
    for phase, longest in (
        [("Running stage 'resolve'", 6)] * 2
        + [("Running stage 'train'", 20)] * 6
        + [("Iteration", 2)] * 7
        + [("Evaluating", 2)] * 4
        + [("Running stage 'report'", 1)]
    ):
        with project.start() as process:
            seen = ""
            while phase not in seen:
                seen += (line := process.stdout.readline())
                assert line, seen
            time.sleep(rng.uniform(0, longest))
            assert process.poll() is None
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        psutil.wait_procs(family, timeout=30)  # DVC takes a process that is not yet reaped for a live one.
        assert_nothing_runs_in(project.folder)
    project.run()
    assert project.checkpoint == reference.checkpoint
    summary = Path("outputs/evaluation/summary.json")
    assert read_json(project.folder / summary) == read_json(reference.folder / summary)
    assert_one_record(f"sqlite:///{project.folder}/outputs/mlflow.db", 80)
    with closing(sqlite3.connect(project.folder / "outputs/.prefect/prefect.db")) as prefect:
        assert {state for (state,) in prefect.execute("SELECT state_type FROM flow_run")} <= {"COMPLETED", "CRASHED"}


@pytest.mark.soak
def test_a_thousand_iterations_keep_memory_flat_and_checkpoints_bounded(project):
    del project.env["PREFECT_API_URL"]
    project.edit(train={"iterations": 1000})
    megabytes = {}
    with project.start(*TRAIN) as process:
        for line in process.stdout:
            for iteration in iterations_run(line):
                megabytes[iteration] = sum(each.memory_info().rss for each in processes_in(project.folder)) / 1e6
                assert len(list(project.folder.glob("outputs/.work/train/*/checkpoints/[0-9]*"))) <= 5
    assert process.returncode == 0
    early, late = (median(megabytes[each] for each in span) for span in (range(100, 200), range(900, 1000)))
    print(f"{early:.0f} MB in iterations 100 to 199, and {late:.0f} MB in 900 to 999")
    assert late < 1.05 * early
    assert len(list(project.folder.glob("league/inbox/rps/*"))) == 8
