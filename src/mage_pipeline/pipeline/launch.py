"""Running a flow from the command line, on the user's Prefect server or else on a private one."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated

import httpx
import psutil
import typer
from prefect import get_client, tags
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import TagsContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Crashed

from mage_pipeline.errors import InputError, MageError, causes, exit_on_error
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.pipeline.server import LOG, STAGE_HOME, explain_from_log, private_server
from mage_pipeline.pipeline.tracking import create_local_store
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.storage.files import claim, digest_of, is_damaged_database, remove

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
        import_module("mage_pipeline.training.trainer")
    # Pandera's first check imports Hypothesis if that is installed, which would warn after the freeze.
    import_module("pandera.pandas").DataFrameSchema().validate(import_module("pandas").DataFrame())
    create_local_store(workspace.out)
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


_TAG_PREFIX = "mage:"


@contextmanager
def prefect_api(out: Path, name: str, meanwhile: Callable[[], None]) -> Iterator[None]:
    """Connect to a server for one flow. A private one lives in the folder `name` of `out`, for one flow at a time."""
    home = out.resolve() / name
    tag = f"{_TAG_PREFIX}{digest_of(socket.gethostname(), str(home))}"
    with claim(out, name=name), ExitStack() as stack:
        if is_private := not PREFECT_API_URL.value():
            stack.enter_context(temporary_settings({PREFECT_API_URL: _start_server(stack, home, meanwhile)}))
            stack.callback(APILogWorker.drain_all, timeout=10)
            stack.callback(EventsWorker.drain_all, timeout=10)
        try:
            _end_killed_runs(tag)
            with tags(tag):
                yield
        except MageError:
            raise
        except Exception as error:
            if any(map(_is_from_server, causes(error))):
                advice = explain_from_log(home) if is_private else "Check the one that PREFECT_API_URL names."
                raise MageError(f"the Prefect server does not answer. Finished work is kept. {advice}") from None
            raise


@contextmanager
def without_flow_tag() -> Iterator[None]:
    """Keep the flow run's own tag from its tasks. A task with any tag first waits for the server to look up limits."""
    with TagsContext(current_tags={tag for tag in TagsContext.get().current_tags if not tag.startswith(_TAG_PREFIX)}):
        yield


def _start_server(stack: ExitStack, home: Path, meanwhile: Callable[[], None]) -> str:
    """Start the private server. Its database holds no work, so one that a kill or a full disk spoilt is replaced."""
    if not is_damaged_database(home / "prefect.db"):
        if any(home.glob("*")) and not (home / LOG).exists():  # As when `out` is the user's home.
            raise InputError(f"{home} belongs to another Prefect. Choose another output folder.")
        with suppress(MageError):
            return stack.enter_context(private_server(home, meanwhile))
    for file in home.glob("prefect.db*"):
        remove(file)
    return stack.enter_context(private_server(home, meanwhile))


def _end_killed_runs(tag: str) -> None:
    """Mark the tag's unended runs as crashed. The caller holds the tag's lock, so none of them can be alive."""
    unended = FlowRunFilter.model_validate(
        {"tags": {"all_": [tag]}, "state": {"type": {"any_": ["PENDING", "RUNNING"]}}}
    )
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=unended):
            client.set_flow_run_state(run.id, Crashed(message="Its process was killed."), force=True)


def _is_from_server(error: BaseException) -> bool:
    return isinstance(error, httpx.HTTPError) and str(error.request.url).startswith(PREFECT_API_URL.value())
