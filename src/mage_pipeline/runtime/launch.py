"""Running a flow from the command line."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Annotated

import psutil
import typer

from mage_pipeline.errors import exit_on_error
from mage_pipeline.process import load_pandera
from mage_pipeline.rollout.experiment import load_experiment
from mage_pipeline.runtime.connection import prefect_api
from mage_pipeline.runtime.server import STAGE_HOME
from mage_pipeline.runtime.tracking import create_local_store
from mage_pipeline.runtime.workspace import Workspace

_EXIT_SECONDS = 10


def launch(flow: Callable[..., object], is_stage: bool = True) -> None:
    """Run a flow as a command. One that is no DVC stage gets its own server, so it can share a stage's folder."""

    def command(
        params: Annotated[str, typer.Option(metavar="FILE", help="The params file.")] = "params.yaml",
        out: Annotated[str, typer.Option(metavar="DIR", help="The output folder.")] = "outputs",
        staged: Annotated[bool, typer.Option(hidden=True)] = False,
    ) -> None:
        with _ending_promptly(), exit_on_error(), _interruptible():
            load_experiment(params)  # Bad input should not wait for a server.
            if staged:
                _exit_with_launchers()
            _quieten_prefect()
            workspace = Workspace(out)
            meanwhile = partial(_load_libraries, workspace, staged) if is_stage else lambda: None
            home = STAGE_HOME if is_stage else ".prefect-league"
            with prefect_api(workspace.out, home, meanwhile):
                flow(params, out, **{"staged": True} if staged else {})

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=flow.__doc__)(command)
    app()


@contextmanager
def _ending_promptly() -> Iterator[None]:
    """Limit the wait at exit. Prefect delivers each queued event first, which takes hours if its server has gone."""
    try:
        yield
    except SystemExit as failure:
        sys.stdout.flush()
        deadline = threading.Timer(_EXIT_SECONDS, os._exit, [failure.code])
        deadline.daemon = True
        deadline.start()
        raise


@contextmanager
def _interruptible() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. Finished work is kept: run the same command to continue.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _load_libraries(workspace: Workspace, staged: bool) -> None:
    """Import the slow libraries while the server starts."""
    gc.disable()  # Imports make little garbage, and looking for it would take a second.
    if staged:  # DVC runs only a stage with work to do. A flow that has none needs no torch.
        import_module("mage_pipeline.training.learner")
    create_local_store(workspace.out)
    load_pandera()
    gc.freeze()  # Or each full collection walks all of the libraries' objects.
    gc.enable()


def _quieten_prefect() -> None:
    """Keep Prefect's lines for each task off the terminal, where they bury the progress. The server still gets them."""
    parts = ("flow_runs", "task_runs", "engine", "events", "_internal")
    noisy = ("EventsWorker", "APILogWorker", *(f"prefect.{part}" for part in parts))
    for logger in map(logging.getLogger, (None, "prefect", "prefect._internal")):
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(lambda record: not record.name.startswith(noisy))
    logging.raiseExceptions = False  # Or each line that a stopped server misses brings a traceback.


def _exit_with_launchers() -> None:
    """Exit when DVC or make dies. An orphaned stage would train on unseen, and block the next run."""
    launchers = [psutil.Process(os.getppid())]

    def watch() -> None:
        with suppress(psutil.Error):
            while all(launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE for launcher in launchers):
                time.sleep(0.2)
        os._exit(1)

    if make := os.environ.get("MAGE_MAKE_PID"):
        launchers += [parent for parent in psutil.Process().parents() if parent.pid == int(make)]
    threading.Thread(target=watch, daemon=True).start()
