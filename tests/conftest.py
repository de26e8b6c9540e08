import os

import pytest

import mage_pipeline  # noqa: F401  It turns telemetry off before the other libraries load.

# Two test processes share two cores, and bit-equal reruns need a fixed thread count.
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "MAGE_WORK_DIR"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    from mage_pipeline.tasks.server import private_server

    with private_server(tmp_path_factory.mktemp("prefect")) as url:
        yield url


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
