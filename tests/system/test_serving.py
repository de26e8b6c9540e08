"""`make serve`, as a user runs it: a real server, its scheduler and a worker."""

import json
import re
import shutil
import signal
import sys
import time

import httpx
import psutil
import pytest
from project import Project
from support import ROOT

from mage_pipeline.storage.files import read_json

pytestmark = pytest.mark.slow


class Served(Project):
    def post(self, path, **query):
        url = f"{self.env['PREFECT_API_URL']}/{path}"
        # The server answers late while the scheduler holds its database, and httpx would give up after 5 seconds.
        return httpx.post(url, json=query, trust_env=False, timeout=120).raise_for_status().json()


def wait_for(find, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(1)
    return found


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    project = Served(tmp_path_factory.mktemp("served") / "my café").create()
    shutil.copy(ROOT / "prefect.yaml", project.folder)
    shutil.copytree(ROOT / "flows", project.folder / "flows")
    # It fires on leap days alone, until a test asks for more.
    project.edit(league={"cron": "0 3 29 2 *", "timezone": "Asia/Tokyo", "trials": 8})
    project.env |= {"PREFECT_HOME": f"{project.folder}.home", "PREFECT_WORKER_QUERY_SECONDS": "1"}
    log = project.folder / "serve.log"
    with log.open("w") as file:
        process = project.start(
            "make", "serve", "ARGS=--port 0", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/installed", stdout=file
        )
    try:
        wait_for(lambda: "PREFECT_API_URL" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        project.env["PREFECT_API_URL"] = re.search(r"PREFECT_API_URL=(\S+)", log.read_text())[1]
        project.family = psutil.Process(process.pid).children(recursive=True)
        yield project
    finally:
        family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.send_signal(signal.SIGTERM)
        left = [
            member for member in psutil.wait_procs(family, timeout=40)[1] if member.status() != psutil.STATUS_ZOMBIE
        ]
        for member in left:
            member.kill()
        process.wait()
    assert left == []


def test_it_registers_three_deployments_on_loopback(served):
    deployments = {found["name"]: found for found in served.post("deployments/filter")}
    assert {*deployments} == {"train", "evaluate", "league"}
    [schedule] = (entry["schedule"] for entry in deployments["league"]["schedules"])
    assert (schedule["cron"], schedule["timezone"]) == ("0 3 29 2 *", "Asia/Tokyo")
    assert deployments["league"]["global_concurrency_limit"]["limit"] == 1
    sockets = [
        connection for process in served.family if process.is_running() for connection in process.net_connections()
    ]
    assert {link.laddr.ip for link in sockets if link.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    page = httpx.get(
        served.env["PREFECT_API_URL"].removesuffix("api"), trust_env=False, follow_redirects=True, timeout=120
    )
    assert "<title>Prefect" in page.text


def test_the_deployments_are_shown_as_ready(served):
    assert wait_for(lambda: {found["status"] for found in served.post("deployments/filter")} == {"READY"})


def test_deployments_run_with_overrides_and_the_league_posts_its_table(served):
    overrides = f"overrides={json.dumps({'train.iterations': 1, 'warmup.steps': 0, 'trial.episodes': 1})}"
    for name in ("train", "evaluate", "league"):
        served.run(
            "prefect", "deployment", "run", f"{name}/{name}", "--param", overrides, "--watch", "--watch-interval", "1"
        )
    results = read_json(served.folder / "outputs/deployed/evaluation/summary.json")["results"]
    assert {row["episode"] for row in results} == {0}
    assert not (served.folder / "outputs/train").exists()
    assert (served.folder / "outputs/mlflow.db").exists()
    assert {run["name"] for run in served.post("flow_runs/filter")} >= {"train rps, tiny-llama, seed 0", "league rps"}
    [table] = served.post("artifacts/latest/filter", artifacts={"key": {"any_": ["league-rps"]}})
    assert [row["entrant"][:9] for row in json.loads(table["data"]) if row["kind"] == "checkpoint"] == ["seed0-it1"]


def test_the_schedule_fires_a_league(served):
    served.edit(env={"name": "kuhn_poker"}, league={"cron": "* * * * *", "trials": 8})
    served.run("prefect", "--no-prompt", "deploy", "--name", "league")
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}, "tags": {"all_": ["auto-scheduled"]}}
    run, *_ = wait_for(lambda: served.post("flow_runs/filter", flow_runs=ended))
    served.run("prefect", "deployment", "schedule", "clear", "league/league", "--accept-yes")
    assert (run["auto_scheduled"], run["state_name"]) == (True, "Completed")
    assert len(read_json(served.folder / "league/kuhn_poker/table.json")["payoffs"]) == 12
