import subprocess
import sys
import time

import psutil
import pytest

from mage_pipeline.engines import watchdog

OWNER = """
import multiprocessing, runpy, sys, time

def start():
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    process.start()
    return process.pid

def wait_for_the_kill():
    time.sleep(1)
    print(older, engine, flush=True)
    time.sleep(60)

older = start()
with runpy.run_path(sys.argv[1])["no_orphans"]():
    engine = start()
    if sys.argv[2] == "starting":
        wait_for_the_kill()
wait_for_the_kill()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("moment", ["starting", "running"])
def test_a_kill_ends_the_processes_that_the_block_started_and_no_others(moment):
    with subprocess.Popen([sys.executable, "-c", OWNER, watchdog.__file__, moment], stdout=subprocess.PIPE) as owner:
        older, engine = (psutil.Process(int(pid)) for pid in owner.stdout.readline().split())
        assert is_alive(engine)
        owner.kill()
    deadline = time.monotonic() + 30
    while is_alive(engine) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (is_alive(engine), is_alive(older)) == (False, True)
    older.kill()


def test_a_process_that_was_started_in_the_block_is_overheard_to_its_end(capfd):
    code = "import sys; input(); print(*range(99), sep='\\n', file=sys.stderr); raise MemoryError('the cause')"
    with watchdog.overhearing() as last_words:
        process = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)
    process.communicate(b"\n")
    assert last_words().endswith("MemoryError: the cause")
    assert len(last_words().splitlines()) == 12
    assert capfd.readouterr().err.startswith("0\n1\n")
