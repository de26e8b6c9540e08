"""What shows only in a process that has just started."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_each_library_agrees_that_its_telemetry_is_off():
    code = """
import flows.train, dvc.analytics, huggingface_hub.constants, mlflow.telemetry.utils, prefect.settings
settings = prefect.settings.get_current_settings()
print(settings.server.analytics_enabled, settings.cloud.enable_orchestration_telemetry, dvc.analytics.is_enabled())
print(not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, not mlflow.telemetry.utils.is_telemetry_disabled())
"""
    bare = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    assert subprocess.check_output([sys.executable, "-c", code], env=bare, text=True).split() == ["False"] * 5


def test_check_loads_no_heavy_library():
    code = "import sys; from mage_pipeline.cli import app\n"
    code += "app(['check', sys.argv[1]], standalone_mode=False); print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code, ROOT / "params.yaml"], capture_output=True, text=True, check=True
    )
    assert not {"torch", "pandas", "prefect", "mlflow", "transformers"} & set(output.stdout.split())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_keeps_only_its_recent_kernels():
    code = """
import torch
from mage_pipeline import process
from mage_pipeline.models import cpu

process.take_over()
cpu.PREFERS_ONEDNN = True
cpu.speed_up(layer := torch.nn.Linear(256, 8, bias=False).requires_grad_(False))
for rows in (*range(1, 300), 1, 299):
    layer(torch.ones(rows, 256))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    *_, oldest, recent = (line for line in log.splitlines() if "create:" in line and "inner_product" in line)
    assert "cache_miss" in oldest and "cache_hit" in recent


def test_a_command_prints_any_name_in_an_ascii_locale(tmp_path):
    (params := tmp_path / "params.yaml").write_text("tracking: {experiment: café}", encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([Path(sys.prefix, "bin/mage-pipeline"), "check", params], env=ascii_only)
    assert "experiment: café" in printed.decode()
