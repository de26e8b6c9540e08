"""A checkpoint in other tools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import THROWS, PlainRun, command, make_experiment, make_policy, save_tiny_model

from mage_pipeline import Agent
from mage_pipeline.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path")


CHECKPOINT = "run/1"
LOAD = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    print(json.dumps(model(torch.arange(9)[None]).logits[0, -1].tolist()))
transformers.AutoTokenizer.from_pretrained(folder)
assert "mage_pipeline" not in sys.modules
"""


def test_plain_transformers_loads_the_adapter_and_the_merged_model_from_anywhere(tmp_path_factory):
    model = {"name": str(save_tiny_model(Path("base")))}
    PlainRun(make_experiment(model=model, train={"learning_rate": 0.01})).train()
    command("export", CHECKPOINT, "adapter")
    command("export", CHECKPOINT, "merged", "--merge")
    folders = [Path(name).absolute() for name in ("base", "adapter", "merged")]
    printed = subprocess.check_output([sys.executable, "-c", LOAD, *folders], cwd=tmp_path_factory.mktemp("elsewhere"))
    base, *exported = (torch.tensor(json.loads(line)) for line in printed.splitlines())
    policy = make_policy(adapter=False, head_dim=64)
    policy.load(Checkpoint(Path(CHECKPOINT)))
    trained = policy.model(torch.arange(9)[None]).logits[0, -1]
    assert not torch.allclose(base, trained, atol=1e-2)
    assert [torch.allclose(logits, trained, atol=1e-4) for logits in exported] == [True, True]
    assert not list(Path().glob("[am]*/optimizer*"))
    assert Agent("adapter").act("", THROWS) == Agent(CHECKPOINT).act("", THROWS)


def test_export_overwrites_nothing_and_refuses_what_could_not_be_loaded():
    PlainRun(make_experiment()).train()
    assert "in use" in command("export", CHECKPOINT, "run", "--merge", status=2)
    assert "--merge" in command("export", CHECKPOINT, "adapter", status=2)
    assert "not a checkpoint" in command("export", "run", "adapter", status=2)
    assert Checkpoint(Path(CHECKPOINT)).read_state().iteration == 1
    assert not Path("adapter").exists()
