"""A checkpoint outside the pipeline: as an `Agent`, and exported."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import ROOT, command, make_policy, save_tiny_model, write_params

from flows.train import train
from mage_pipeline import Agent
from mage_pipeline.errors import InputError
from mage_pipeline.storage.checkpoint import CheckpointState
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.storage.tables import ADVANTAGES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("connected")]
THROWS = ["rock", "paper", "scissors"]
CHECKPOINT = "outputs/train/checkpoint"


def play_series(agent, theirs, episodes=3):
    own = []
    for _ in range(episodes):
        own.append(agent.act("", THROWS))
        result = ["We drew.", "I won.", "I lost."][THROWS.index(own[-1]) - THROWS.index(theirs)]
        agent.end_episode(f"I played {own[-1]}, they played {theirs}. {result}")
        agent.reflect()
    return own


def train_briefly(**sections):
    write_params(**{"train": {"iterations": 1, "learning_rate": 0.01}} | sections)
    train()


def test_it_adapts_in_a_users_own_loop_and_starts_afresh_when_it_forgets(tiny_run):
    agent, wins = Agent(tiny_run / "train/checkpoint"), Counter()
    for number in range(60):
        agent.forget()
        for episode, throw in enumerate(play_series(agent, THROWS[number % 3])):
            wins[episode] += throw == THROWS[(number + 1) % 3]
    assert wins[0] < 32
    assert wins[2] > 50


def test_exploring_tries_each_action_in_turn_and_then_exploits(tiny_run):
    agent = Agent(tiny_run / "train/checkpoint", explore=2, temperature=0.1)
    for _ in range(10):
        agent.forget()
        first, second, last = play_series(agent, "rock")
        assert (first != second, last) == (True, "paper")


def test_it_is_shown_the_prompts_of_its_training_when_game_and_templates_are_gone(monkeypatch):
    Path("game.py").write_text(
        "from mage_pipeline.envs.games.rps import RockPaperScissors\nclass Game(RockPaperScissors):\n    title = 'Mine.'"
    )
    Path("play.j2").write_text("{{ title }}{% for past in memory %} {{ past.note }}{% endfor %} Now I play")
    train_briefly(env={"name": "game.py:Game"}, prompts={"play": "play.j2"})
    steps = ADVANTAGES.read(Path("outputs/train/rollouts/000001") / ADVANTAGES.file)
    for name in ("game.py", "play.j2", "params.yaml"):
        Path(name).unlink()
    prompts, real = [], ModelPlayer.reply
    monkeypatch.setattr(ModelPlayer, "reply", lambda *given: prompts.append(given[1].text) or real(*given))
    agent = Agent(CHECKPOINT)
    play_series(agent, "rock", episodes=2)
    assert prompts[0] == steps[0].prompt
    assert prompts[1].endswith("\nNote: they like to play")
    assert prompts[2] == f"Mine. {agent.notes[0]} Now I play"


@pytest.mark.parametrize("form", [False, True])
def test_a_restored_memory_goes_on_as_the_saved_one_does(form):
    train_briefly(rollout={"note_form": form})
    agent, other = Agent(CHECKPOINT, explore=3), Agent(CHECKPOINT, explore=3)
    agent.forget()
    play_series(agent, "rock", episodes=2)
    agent.save_memory("memory.json")
    other.load_memory("memory.json")
    assert play_series(other, "paper", 6) == play_series(agent, "paper", 6)
    assert other.notes == agent.notes
    assert agent.notes[0].startswith("Outcome:" if form else "Note:")


def test_misuse_gets_a_message_and_loses_no_memory(tiny_run):
    agent = Agent(tiny_run / "train/checkpoint")
    Path("newer.json").write_text('{"format": 99}')
    Path("short.json").write_text('{"format": 1}')
    for misuse, message in [
        (agent.reflect, "end_episode first"),
        (lambda: agent.act("", "rock"), "a list of texts"),
        (lambda: agent.act("x" * 5000, THROWS), "too long"),
        (lambda: agent.load_memory("newer.json"), "Upgrade"),
        (lambda: agent.load_memory("short.json"), "required"),
        (lambda: Agent(tiny_run), "not a checkpoint"),
        (lambda: Agent(tiny_run / "train/checkpoint", temperature=0), "temperature"),
    ]:
        with pytest.raises(InputError, match=message):
            misuse()
    assert agent.act("", THROWS) in THROWS


def test_a_checkpoint_without_prompts_plays_with_those_of_a_params_file():
    stored = ROOT / "tests/data/format-1"
    with pytest.raises(InputError, match="params"):
        Agent(stored / "checkpoint")
    assert Agent(stored / "checkpoint", params=stored / "params.yaml").act("", THROWS) in THROWS


LOAD = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    print(json.dumps(model(torch.arange(9)[None]).logits[0, -1].tolist()))
transformers.AutoTokenizer.from_pretrained(folder)
assert "mage_pipeline" not in sys.modules
"""


def test_plain_transformers_loads_the_adapter_and_the_merged_model_from_anywhere(tmp_path_factory):
    train_briefly(model={"name": str(save_tiny_model(Path("base")))})
    command("export", CHECKPOINT, "adapter")
    command("export", CHECKPOINT, "merged", "--merge")
    folders = [Path(name).absolute() for name in ("base", "adapter", "merged")]
    printed = subprocess.check_output([sys.executable, "-c", LOAD, *folders], cwd=tmp_path_factory.mktemp("elsewhere"))
    base, *exported = (torch.tensor(json.loads(line)) for line in printed.splitlines())
    policy = make_policy(adapter=False, head_dim=64)
    policy.load(Path(CHECKPOINT))
    trained = policy.model(torch.arange(9)[None]).logits[0, -1]
    assert not torch.allclose(base, trained, atol=1e-2)
    assert [torch.allclose(each, trained, atol=1e-4) for each in exported] == [True, True]
    assert not list(Path().glob("[am]*/optimizer*"))
    assert Agent("adapter").act("", THROWS) == Agent(CHECKPOINT).act("", THROWS)


def test_export_overwrites_nothing_and_refuses_what_could_not_be_loaded():
    train_briefly()
    assert "in use" in command("export", CHECKPOINT, "outputs", "--merge", status=2)
    assert "--merge" in command("export", CHECKPOINT, "adapter", status=2)
    assert "not a checkpoint" in command("export", "outputs", "adapter", status=2)
    assert CheckpointState.read(Path(CHECKPOINT)).iteration == 1
    assert not Path("adapter").exists()
