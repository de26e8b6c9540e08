"""The learners' processes, doing light work that needs no torch."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from mage_pipeline.errors import MageError
from mage_pipeline.scale.processes import Processes

BUSY_CHILD = """
import os, time
from mage_pipeline.scale.processes import Processes

processes = Processes([{}])
processes.ask(os.getpid)
processes.tell(time.sleep, 600)
print("busy", flush=True)
time.sleep(600)
"""


def test_the_same_processes_answer_until_one_dies():
    with closing(Processes([{"RANK": "0"}, {"RANK": "1"}])) as processes:
        first = processes.ask(os.getpid)
        assert (processes.ask(os.getenv, "RANK"), processes.ask(os.getpid)) == ("0", first)
        os.kill(first, signal.SIGKILL)
        with pytest.raises(MageError, match=r"a learner died \(exit status -9\)"):
            processes.ask(os.getpid)


def test_a_failure_that_nobody_waited_for_is_reported_with_its_traceback():
    with closing(Processes([{}])) as processes:
        processes.tell(divmod, 1, 0)
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ZeroDivisionError"):
            processes.ask(os.getpid)


def test_a_busy_process_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", BUSY_CHILD], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        assert parent.communicate(timeout=60)[0] == b""  # The child holds this pipe open for as long as it lives.
