"""Processes that last for a whole run and do as they are asked. They cannot outlive the one that started them."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from mage_pipeline.errors import MageError
from mage_pipeline.process import take_over

T = TypeVar("T")


class Processes:
    """One for each set of environment variables. Unlike multiprocessing's, they do not run the main script again."""

    def __init__(self, environments: Sequence[Mapping[str, str]]) -> None:
        self._children: dict[Connection, subprocess.Popen[bytes]] = {}
        for environment in environments:
            ours, theirs = Pipe()
            with theirs:
                self._children[ours] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                    process_group=0,  # Ctrl-C is for the run to report.
                )
        self._unanswered = 0

    def tell(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have each process call the function, without waiting for it. The next `ask` reports a failure."""
        message = pickle.dumps((function, arguments))
        self._unanswered += 1
        for connection in self._children:
            try:
                connection.send_bytes(message)
            except OSError:
                raise self._death(connection) from None

    def ask(self, function: Callable[..., T], *arguments: Any) -> T:
        """Have each process call the function, and give what the first returns. One failure ends them all."""
        try:
            self.tell(function, *arguments)
            answers: list[T] = [self._collect() for _ in range(self._unanswered)]
        except BaseException:
            self.close()
            raise
        self._unanswered = 0
        return answers[-1]

    def close(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()

    def _collect(self) -> Any:
        answers: dict[Connection, Any] = {}
        while waiting := [connection for connection in self._children if connection not in answers]:
            ready = wait(waiting)
            for connection in filter(ready.__contains__, waiting):
                try:
                    answers[connection] = connection.recv()
                except (EOFError, OSError):
                    raise self._death(connection) from None
            for answer in answers.values():
                if isinstance(answer, Exception):
                    raise answer
        return answers[next(iter(self._children))]

    def _death(self, connection: Connection) -> MageError:
        return MageError(
            f"a learner died (exit status {self._children[connection].wait()}). If the machine ran out of memory, "
            "lower train.pack_tokens or train.processes. Finished work is kept."
        )


def _serve(connection: Connection, parent: int) -> None:
    calls: SimpleQueue[bytes] = SimpleQueue()

    def listen() -> None:
        """It runs beside the work, so that the parent never waits to send, and its death is noticed at once."""
        try:
            while os.getppid() == parent:  # A fork of the parent may keep the pipe open.
                if connection.poll(0.2):
                    calls.put(connection.recv_bytes())
        finally:
            os._exit(1)

    take_over()
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            function, arguments = pickle.loads(calls.get())
            connection.send(function(*arguments))
        except MageError as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(f"a learner failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
