"""Nothing that comes with a checkpoint or a model is run, and nothing is reported to anyone."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ROOT, make_policy, save_tiny_model

from mage_pipeline import Agent
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import read_json, write_json
from mage_pipeline.storage.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CheckpointState
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.source import pin_model

pytestmark = pytest.mark.usefixtures("in_tmp_path")
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path("ran").touch()

class Config(LlamaConfig):
    model_type = "homemade"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def load(folder):
    settings = ModelConfig(name=str(folder), device="cpu")
    return load_policy(pin_model(settings), settings)


def test_a_models_own_code_runs_only_when_that_model_is_named(in_tmp_path):
    folder = save_tiny_model(in_tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_json(
        folder / "config.json", read_json(folder / "config.json") | {"model_type": "homemade", "auto_map": classes}
    )
    Path("params.yaml").write_text("{model: {name: ./model}, population: {heldout: []}}")
    for trusted, status in (("another/model", 2), ("another/model,./model", 0)):
        done = subprocess.run(
            [Path(sys.prefix, "bin/mage-pipeline"), "eval", "--agent", "base", "--trials", "2"],
            env=os.environ | {"MAGE_TRUST_REMOTE_CODE": trusted, "HF_MODULES_CACHE": str(in_tmp_path / "modules")},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, Path("ran").exists()) == (status, not status), done.stderr
        assert ("set MAGE_TRUST_REMOTE_CODE=./model" in done.stderr) == bool(status)


def test_pickled_weights_are_refused(in_tmp_path):
    folder = save_tiny_model(in_tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(make_policy(adapter=False).model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load(folder)


@pytest.fixture
def checkpoint():
    return Path(shutil.copytree(ROOT / "tests/data/format-1/checkpoint", "checkpoint"))


def test_an_adapter_can_neither_be_a_pickle_nor_name_a_module(checkpoint):
    config = read_json(checkpoint / ADAPTER_CONFIG)
    write_json(checkpoint / ADAPTER_CONFIG, config | {"megatron_config": {"a": 1}, "megatron_core": "this"})
    with pytest.raises(InputError, match="Megatron"):
        make_policy().load(checkpoint)
    write_json(checkpoint / ADAPTER_CONFIG, config)
    torch.save({}, checkpoint / ADAPTER_WEIGHTS)
    with pytest.raises(InputError, match="damaged"):
        make_policy().load(checkpoint)


def test_a_stored_prompt_cannot_reach_python(checkpoint):
    manner = {"settings": {}, "texts": {}, "prompts": {"play": "{{ observation.__class__.__mro__ }}"}}
    replace(CheckpointState.read(checkpoint), manner=manner).write(checkpoint)
    with pytest.raises(InputError, match="unsafe"):
        Agent(checkpoint)


def test_each_library_agrees_that_its_telemetry_is_off():
    code = """
import flows.train, dvc.analytics, huggingface_hub.constants, mlflow.telemetry.utils, prefect.settings
settings = prefect.settings.get_current_settings()
print(settings.server.analytics_enabled, settings.cloud.enable_orchestration_telemetry, dvc.analytics.is_enabled())
print(not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, not mlflow.telemetry.utils.is_telemetry_disabled())
"""
    bare = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    assert subprocess.check_output([sys.executable, "-c", code], env=bare, text=True).split() == ["False"] * 5
