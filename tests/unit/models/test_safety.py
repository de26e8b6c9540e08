"""Nothing that comes with a checkpoint or a model is run."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import STORED, command, make_policy, save_tiny_model

from mage_pipeline import Agent
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.errors import InputError
from mage_pipeline.models.loading import load_policy
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import read_json, write_json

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


def test_a_models_own_code_runs_only_when_that_model_is_named(in_tmp_path, monkeypatch):
    folder = save_tiny_model(in_tmp_path / "model")
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_json(
        folder / "config.json", read_json(folder / "config.json") | {"model_type": "homemade", "auto_map": classes}
    )
    Path("params.yaml").write_text("{model: {name: ./model}, population: {heldout: []}}")
    # transformers copies the code to this folder, and puts the folder on the path.
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(in_tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    evaluation = ("eval", "--agent", "base", "--trials", 2)

    monkeypatch.setenv("MAGE_TRUST_REMOTE_CODE", "another/model")
    assert "set MAGE_TRUST_REMOTE_CODE=./model" in command(*evaluation, status=2)
    assert not Path("ran").exists()
    monkeypatch.setenv("MAGE_TRUST_REMOTE_CODE", "another/model,./model")
    command(*evaluation)
    assert Path("ran").exists()


def test_pickled_weights_are_refused(in_tmp_path):
    folder = save_tiny_model(in_tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(make_policy(adapter=False).model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load(folder)


@pytest.fixture
def checkpoint():
    return Checkpoint(Path(shutil.copytree(STORED / "checkpoint", "checkpoint")))


def test_an_adapter_can_neither_be_a_pickle_nor_name_a_module(checkpoint):
    config = read_json(checkpoint.adapter_config)
    write_json(checkpoint.adapter_config, config | {"megatron_config": {"a": 1}, "megatron_core": "this"})
    with pytest.raises(InputError, match="Megatron"):
        make_policy().load(checkpoint)
    write_json(checkpoint.adapter_config, config)
    torch.save({}, checkpoint.adapter_weights)
    with pytest.raises(InputError, match="damaged"):
        make_policy().load(checkpoint)


def test_a_stored_prompt_cannot_reach_python(checkpoint):
    manner = {"settings": {}, "texts": {}, "prompts": {"play": "{{ observation.__class__.__mro__ }}"}}
    checkpoint.write_state(replace(checkpoint.read_state(), spec=manner))
    with pytest.raises(InputError, match="unsafe"):
        Agent(checkpoint.folder)
