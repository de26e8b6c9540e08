"""A private Prefect server that cannot outlive its flow. Prefect's own temporary one survives a `kill -9`."""

import gc
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from mage_pipeline.errors import InputError, MageError

LOG, STAGE_HOME = "server.log", ".prefect"
_START_SECONDS, _STOP_SECONDS = 300, 10
_ROOM_BYTES = 16 << 20


@contextmanager
def private_server(home: Path, meanwhile: Callable[[], None] = lambda: None, port: int | None = None) -> Iterator[str]:
    """Yields the URL of its API, on loopback. `meanwhile` runs while it starts.

    Given a `port`, it also has the UI and fires schedules.
    """
    home.mkdir(parents=True, exist_ok=True)
    server, url = _spawn(home, port)
    with server:  # Leaving closes its input, at which it stops, and waits.
        meanwhile()
        try:
            httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False).raise_for_status()
        except httpx.HTTPError:
            raise MageError(f"the Prefect server did not start. {explain_from_log(home)}") from None
        yield url


def _spawn(home: Path, port: int | None) -> tuple["subprocess.Popen[bytes]", str]:
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    }
    # The socket is bound here, so no other program can take the port, and requests wait until the server is up.
    with _listen(port or 0) as listener, (home / LOG).open("w") as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        if port is None:  # Nobody browses its events or sets automations on them.
            settings |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in ("EVENT_PERSISTER", "TRIGGERS")}
        else:
            settings |= {"PREFECT_SERVER_UI_API_URL": url, "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui")}
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), "brief" if port is None else "full"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C must leave it up, to hear how the flow ended.
        )
    return process, url


def explain_from_log(home: Path) -> str:
    """Where the server's log is, and its last error. The cause of a server's failure shows nowhere else."""
    with tempfile.TemporaryFile(dir=home) as probe:  # A full disk cannot be logged, so it must raise its own error.
        probe.write(bytes(_ROOM_BYTES))
    errors = re.findall(r"(?m)^[\w.]+Error: .*", (home / LOG).read_text(errors="replace"))
    return f"Its log is {home / LOG}" + (f", whose last error is {errors[-1]:.300}" if errors else ".")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another.") from None


def _serve(descriptor: int, brief: bool) -> None:
    servers: list[Any] = []

    def follow_pipe() -> None:
        with suppress(OSError):
            os.read(0, 1)
        for server in servers:
            server.should_exit = True
            time.sleep(_STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=follow_pipe, daemon=True).start()
    gc.disable()  # A start makes little garbage, and looking for it would take seconds.
    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=brief)
    gc.freeze()
    gc.enable()
    # On SQLite, it fails at nearly every poll and would fill the disk (Prefect's issue 23051). Runs do not need it.
    logging.getLogger("docket.dependencies").addFilter(lambda line: "mark_deployments_ready" not in line.getMessage())
    servers.append(uvicorn.Server(uvicorn.Config(app, log_level="warning")))
    servers[0].run([socket.socket(fileno=descriptor)])
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "brief")
