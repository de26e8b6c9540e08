"""The Prefect server of a flow that is run from the command line: the user's, or else a private one."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prefect import get_client, tags
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import TagsContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Crashed

from mage_pipeline.errors import InputError, MageError, causes
from mage_pipeline.runtime.server import LOG, explain_from_log, private_server
from mage_pipeline.storage.files import claim, digest_of, is_damaged_database, remove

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
