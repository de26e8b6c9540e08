"""A Prefect server, the project's deployments and a worker for them, in one command."""

import os
import select
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.log import say
from mage_pipeline.pipeline.server import private_server
from mage_pipeline.pipeline.tracking import local_store
from mage_pipeline.process import uses_proxy
from mage_pipeline.storage.files import claim

_POOL, _STOP_SECONDS, _READY_SECONDS = "mage", 15, 10
_PREFECT = (sys.executable, "-m", "prefect", "--no-prompt")


def describe_project(params: str) -> dict[str, str]:
    """The build step of every project's prefect.yaml, so its name must stay."""
    league = load_experiment(params).settings.league
    return {"folder": str(Path.cwd()), "cron": league.cron, "timezone": league.timezone}


def serve(port: int, api: str | None) -> None:
    """Serve until interrupted. With `api`, the server at that URL takes the place of our own."""
    if not Path("prefect.yaml").is_file():
        raise InputError("there is no prefect.yaml here. Run this in the project's folder.")
    load_experiment("params.yaml")  # Bad input should not wait for a server.
    out = Path("outputs").absolute()
    with (
        suppress(KeyboardInterrupt),
        claim(home := out / ".prefect-serve", "It is serving already."),
        ExitStack() as stack,
    ):
        url = api or stack.enter_context(private_server(home, port=port))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        environment = {"MLFLOW_TRACKING_URI": local_store(out), **os.environ, "PREFECT_API_URL": url}
        # A pool that is there already keeps the settings that its owner gave it.
        _prefect(environment, "work-pool", "create", _POOL, "--type", "process", tolerated="already exists")
        _prefect(environment, "deploy", "--all")
        say(f"Serving. Prefect's UI is at {url.removesuffix('/api')}, and Ctrl-C stops it. In another terminal:")
        bypass = f" no_proxy={shlex.quote(os.environ.get('no_proxy', '*'))}" if uses_proxy() and not api else ""
        say(f"  export PREFECT_API_URL={url}{bypass}\n  prefect deployment run league/league --watch")
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True) as worker:
            try:
                while worker.poll() is None:
                    with suppress(subprocess.TimeoutExpired):
                        worker.wait(_READY_SECONDS)
                    if not api:
                        _show_as_ready(url)
            finally:
                worker.communicate()  # It closes the pipe, and waits while the server hears how the runs ended.
        raise MageError("the worker stopped. Its last lines are above.")


def _show_as_ready(url: str) -> None:
    """Ask for none of the deployments' runs, which marks them ready. On SQLite, a worker's own polls fail to."""
    with suppress(httpx.HTTPError), httpx.Client(base_url=url, trust_env=False) as client:
        served = client.post("deployments/filter", json={"work_pools": {"name": {"any_": [_POOL]}}}).raise_for_status()
        asked = {"deployment_ids": [deployment["id"] for deployment in served.json()], "limit": 0}
        client.post("deployments/get_scheduled_flow_runs", json=asked)


def _prefect(environment: Mapping[str, str], *arguments: str, tolerated: str | None = None) -> None:
    done = subprocess.run([*_PREFECT, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode and not (tolerated and tolerated in " ".join((done.stdout + done.stderr).split())):
        raise MageError(f"prefect {' '.join(arguments)} failed: {(done.stdout + done.stderr).strip()[-1000:]}")


def _work() -> None:
    """Run the worker until our pipe closes, as it does even on a `kill -9`. Then end its runs, and all that is left."""
    worker = psutil.Popen([*_PREFECT, "worker", "start", "--pool", _POOL], stdin=subprocess.DEVNULL)
    while worker.poll() is None and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    with suppress(psutil.Error):
        for run in (runs := worker.children()):
            run.terminate()
        psutil.wait_procs(runs, _STOP_SECONDS)
        time.sleep(3 if runs else 0)  # For the worker to mark them as crashed.
        worker.send_signal(signal.SIGINT)
        worker.wait(_STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _work()
