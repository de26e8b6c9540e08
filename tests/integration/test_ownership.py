"""Nothing of the user's is deleted or overwritten."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import command, write_params

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline import Agent, stages
from mage_pipeline.errors import InputError
from mage_pipeline.pipeline.launch import prefect_api
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.storage.files import write_text

pytestmark = pytest.mark.usefixtures("connected")


def assert_kept(name, action):
    write_text(Path(name), "mine")
    with pytest.raises(InputError, match=f"{name} would be lost"):
        action()
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "flow"),
    [
        ("work/train/data.txt", train),
        ("work/train/params.yaml", train),
        ("work/train", train),
        ("work/evaluation/metrics.json", evaluate),
        ("work/league/report.html", league),
        ("league/rps/table.json", league),
        ("league/rps/champion/notes.md", league),
    ],
)
def test_a_flow_refuses_a_place_that_it_did_not_write(name, flow):
    write_params()
    assert_kept(name, lambda: flow("params.yaml", "work"))


@pytest.mark.parametrize(
    "name", ["train/checkpoint/README.md", "train/best/state.json", "evaluation/trials/plot.png", "report/notes.md"]
)
def test_a_file_that_was_added_to_a_run_stops_dvc_before_it_deletes_anything(name, tiny_run):
    write_params()
    for folder in ("train", "evaluation"):
        shutil.copytree(tiny_run / folder, Path("outputs", folder))
    Path("outputs/train/.DS_Store").write_text("")
    stages.resolve(Workspace("outputs"))
    assert_kept(f"outputs/{name}", lambda: stages.resolve(Workspace("outputs")))


def test_a_report_and_a_memory_replace_only_their_own_kind(tiny_run):
    agent = Agent(tiny_run / "train/checkpoint")
    for _ in range(2):
        agent.save_memory("memory.json")
    assert_kept("data.json", lambda: agent.save_memory("data.json"))
    write_text(Path("folder/data.txt"), "mine")
    with pytest.raises(InputError, match="it is a folder"):
        agent.save_memory("folder")
    assert "would be lost" in command("report", "--out", tiny_run, "--to", "data.json", status=2)
    assert Path("data.json").read_text() == Path("folder/data.txt").read_text() == "mine"


def test_the_users_own_prefect_home_is_not_taken_for_a_private_one():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    write_text(Path(".prefect/profiles.toml"), "mine")
    with (
        temporary_settings(restore_defaults={PREFECT_API_URL}),
        pytest.raises(InputError, match="another Prefect"),
        prefect_api(Path(), ".prefect", meanwhile=lambda: None),
    ):
        pass
    assert [file.name for file in Path(".prefect").iterdir()] == ["profiles.toml"]


HOST = """
import os, random, signal, sys
import numpy, pandera.pandas, peft, rich.style, torch, transformers  # What their imports do is up to them.

tuned = []
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and "mall" in str(arguments[1]) and tuned.append(1))

def state():
    variables = dict(os.environ)
    draws = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    shown = transformers.logging.is_progress_bar_enabled()
    return tuned[:], variables, draws, shown, signal.getsignal(signal.SIGALRM), torch.get_num_threads(), sys.path[:]

before = state()
from mage_pipeline import Agent
Agent(sys.argv[1]).act("", ["rock", "paper"])
print([number for number, (old, new) in enumerate(zip(before, state())) if old != new])
"""


def test_an_agent_leaves_its_host_program_alone(tiny_run):
    bare = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", HOST, tiny_run / "train/checkpoint"], env=bare, text=True)
    assert printed.strip() == "[]"
