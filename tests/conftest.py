import gc
import os
import shutil
import signal
from importlib.metadata import distributions
from importlib.util import find_spec
from traceback import walk_stack

import pytest
from filelock import FileLock

from mage_pipeline import log
from mage_pipeline.process import take_over

take_over()  # It turns telemetry off before the other libraries load.
log._QUIET_SECONDS = float("inf")  # What a test prints must not depend on the machine's speed.

# Two test processes share two cores, and bit-equal reruns need a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "MAGE_WORK_DIR"):
    os.environ.pop(name, None)
# A shell's background job ignores Ctrl-C, and would pass that on to the runs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of the libraries' objects.


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu")
    if marker := item.get_closest_marker("vllm"):
        if not find_spec("vllm"):
            pytest.skip("vLLM is not installed")
        cpu_build = any(
            "cpu" in package.name + package.version for package in distributions() if package.name.startswith("vllm")
        )
        needs_gpu = marker.kwargs.get("generates", True) and not cpu_build
    if needs_gpu:
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    from mage_pipeline.pipeline.server import private_server

    with private_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url

        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        EventsWorker.drain_all(timeout=10)
        APILogWorker.drain_all(timeout=10)


@pytest.fixture(scope="session")
def tiny_run(prefect_url, tmp_path_factory):
    """The output folder of the tiny preset, trained and evaluated. Tests must not change it."""
    from prefect.settings import PREFECT_API_URL, temporary_settings
    from support import TINY_PRESET

    from flows.evaluate import evaluate
    from flows.train import train

    own = tmp_path_factory.getbasetemp()
    out = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "tiny"  # All test processes share it.
    with FileLock(out.with_suffix(".lock")), temporary_settings({PREFECT_API_URL: prefect_url}):
        for flow in () if (out / "evaluation").exists() else (train, evaluate):
            flow(str(TINY_PRESET), str(out), {"evaluate.trials": 256, "league.publish_every": 0})
    return out


@pytest.fixture
def episodes_played(monkeypatch):
    """Gets an item for each batch of episodes that is really played after the warm-up, and not read from a cache."""
    from mage_pipeline.core.imitation import collect_examples
    from mage_pipeline.core.rollout import Scheduler

    calls, real = [], Scheduler.play_out

    def play_out(scheduler, title):
        if not any(frame.f_code is collect_examples.__code__ for frame, _ in walk_stack(None)):
            calls.append(int(title.split()[1]) - 1)
        real(scheduler, title)

    monkeypatch.setattr(Scheduler, "play_out", play_out)
    return calls


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def blank_mlflow_store(tmp_path_factory):
    from mage_pipeline.pipeline import tracking

    tracking.create_local_store(out := tmp_path_factory.mktemp("mlflow"))
    return out / tracking.DATABASE


@pytest.fixture
def tracked(blank_mlflow_store, in_tmp_path, monkeypatch):
    """For runs in an empty folder. MLflow takes seconds to make a store's tables, so each gets a copy of them."""
    from mage_pipeline.pipeline import tracking

    def open_local_store(out, real=tracking._open_local_store):
        if not (out / tracking.DATABASE).exists():
            out.mkdir(parents=True, exist_ok=True)
            shutil.copy(blank_mlflow_store, out)
        return real(out)

    monkeypatch.setattr(tracking, "_open_local_store", open_local_store)


@pytest.fixture
def connected(prefect_url, tracked):
    """For flows that run in this process."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: prefect_url}):
        yield
