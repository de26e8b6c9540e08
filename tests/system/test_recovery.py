"""Faults from outside. Each must end in one clear message, and a rerun in the unbroken run's result."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from project import TRAIN, Project, assert_nothing_runs_in, assert_one_record, iterations_run

from mage_pipeline.errors import MageError
from mage_pipeline.pipeline.server import private_server


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prefect_url):
    project = Project(tmp_path_factory.mktemp("unbroken") / "project", prefect_url).create()
    project.train_here()
    return project


@pytest.fixture
def project(tmp_path, prefect_url):
    project = Project(tmp_path / "project", prefect_url).create()
    yield project
    assert_nothing_runs_in(project.folder)


def failure_of(process, status=1):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output.strip().splitlines()[-1]


def flow_states(url, newest):
    query = {"sort": "START_TIME_DESC", "limit": newest}
    runs = httpx.post(f"{url}/flow_runs/filter", json=query, trust_env=False, timeout=60).json()
    return [run["state_type"] for run in runs]


def test_after_ctrl_c_a_second_run_and_kill_9_no_flow_run_is_left_running(project, unbroken, prefect_url):
    with project.start_training(*TRAIN) as process:
        process.send_signal(signal.SIGINT)
        assert failure_of(process, 130).startswith("Interrupted. Finished work is kept")
    assert flow_states(prefect_url, 1) == ["CRASHED"]
    with project.start_training(*TRAIN) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            with pytest.raises(MageError, match="another run is using outputs"):
                project.train_here()
        finally:
            process.kill()
    assert flow_states(prefect_url, 1) == ["RUNNING"]

    assert iterations_run(project.train_here())[0] > 2
    assert flow_states(prefect_url, 3) == ["COMPLETED", "CRASHED", "CRASHED"]
    assert project.checkpoint == unbroken.checkpoint
    assert_one_record(f"sqlite:///{project.folder}/outputs/mlflow.db")


@pytest.mark.slow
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
    assert 1 not in iterations_run(project.train_here())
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


@pytest.mark.slow
def test_when_the_mlflow_server_is_back_it_gets_each_step_once_and_no_password_was_shown(
    project, unbroken, tmp_path, monkeypatch
):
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
        monkeypatch.setenv("MLFLOW_TRACKING_URI", project.env["MLFLOW_TRACKING_URI"])
        assert 1 not in iterations_run(project.train_here())
    assert project.checkpoint == unbroken.checkpoint
    assert_one_record(f"sqlite:///{tmp_path}/mlflow.db")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"not-for-logs" in file.read_bytes()]


@pytest.fixture
def small_disk(project):
    """Mounts one at `outputs`. It exists only for commands that begin with the words that this yields."""
    (project.folder / "outputs").mkdir()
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
        yield ["nsenter", f"--target={holder.pid}", "--mount", "--wd", *user]


def test_a_full_disk_is_named_though_the_prefect_server_could_not_log_it(project, small_disk):
    project.run(*small_disk, "sh", "-c", "mkdir outputs/home && cat /dev/zero > outputs/filler", status=1)
    program = (
        "from pathlib import Path\n"
        "from mage_pipeline.errors import exit_on_error\n"
        "from mage_pipeline.pipeline.server import private_server\n"
        "with exit_on_error(), private_server(Path('outputs/home')): pass"
    )
    assert failure_of(project.start(*small_disk, "python", "-c", program)).startswith("Error: the disk is full")


def test_a_full_disk_stops_the_run_until_there_is_room(project, unbroken, small_disk):
    del project.env["PREFECT_API_URL"]  # A private server's database fills up too.
    project.env["PREFECT_CLIENT_MAX_RETRIES"] = "1"
    with project.start_training(*small_disk, *TRAIN) as process:
        project.run(*small_disk, "sh", "-c", "cat /dev/zero > outputs/filler", status=1)
        assert failure_of(process).startswith("Error: the disk is full")
    project.run(*small_disk, "sh", "-c", "rm outputs/filler && cp -r outputs roomy")
    (project.folder / "roomy").replace(project.folder / "outputs")
    assert 1 not in iterations_run(project.train_here())
    assert project.checkpoint == unbroken.checkpoint


@pytest.mark.parametrize("server", ["shared", "private"])
def test_a_file_size_limit_is_named(project, server):
    if server == "private":
        del project.env["PREFECT_API_URL"]
    limited = project.start("bash", "-c", f"ulimit -f 100 && exec {' '.join(TRAIN)}")
    assert "file-size limit of 100 KiB. Raise `ulimit -f`" in failure_of(limited)


def test_a_proxy_is_not_asked_for_the_server_on_loopback(project):
    project.edit(league={"trials": 8, "players": ["rock_85"]})
    shutil.rmtree(project.folder / ".dvc")
    project.env = {name: value for name, value in project.env.items() if not name.lower().endswith("_proxy")}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        project.env["HTTP_PROXY"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        assert "Matches played: 1." in project.run("python", "-m", "flows.league")
        assert select.select([proxy], [], [], 0)[0] == []
