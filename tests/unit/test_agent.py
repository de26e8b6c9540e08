"""A checkpoint outside the pipeline, as an `Agent`."""

from pathlib import Path

import pytest
from support import STORED, THROWS, PlainRun, make_experiment, play_series

from mage_pipeline import Agent
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.errors import InputError
from mage_pipeline.prompts.styles import Direct
from mage_pipeline.storage.files import copy_folder

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def train_briefly(**sections):
    return PlainRun(make_experiment(train={"learning_rate": 0.01}, **sections)).train()


def test_it_is_shown_the_prompts_of_its_training_when_game_and_templates_are_gone(monkeypatch):
    Path("game.py").write_text(
        "from mage_pipeline.envs.games.rps import RockPaperScissors\n"
        "class Game(RockPaperScissors):\n    title = 'Mine.'"
    )
    Path("play.j2").write_text("{{ title }}{% for past in memory %} {{ past.note }}{% endfor %} Now I play")
    run = train_briefly(env={"name": "game.py:Game"}, prompts={"play": "play.j2"})
    for name in ("game.py", "play.j2"):
        Path(name).unlink()
    prompts, real = [], ModelPlayer.step
    monkeypatch.setattr(ModelPlayer, "step", lambda *given: prompts.append(given[1].text) or real(*given))
    agent = Agent(run.checkpoint.folder)
    play_series(agent, "rock", episodes=2)
    assert prompts[0] == run.played.steps[0].prompt
    assert prompts[1].endswith("\nNote: they like to play")
    assert prompts[2] == f"Mine. {agent.notes[0]} Now I play"


@pytest.mark.parametrize("form", [False, True])
def test_a_restored_memory_goes_on_as_the_saved_one_does(form):
    run = train_briefly(rollout={"note_form": form})
    agent, other = Agent(run.checkpoint.folder, explore=3), Agent(run.checkpoint.folder, explore=3)
    agent.forget()
    play_series(agent, "rock", episodes=2)
    agent.save_memory("memory.json")
    other.load_memory("memory.json")
    assert play_series(other, "paper", 6) == play_series(agent, "paper", 6)
    assert other.notes == agent.notes
    assert agent.notes[0].startswith("Outcome:" if form else "Note:")


def test_misuse_gets_a_message_and_loses_no_memory():
    folder = train_briefly().checkpoint.folder
    agent = Agent(folder)
    Path("newer.json").write_text('{"format": 99}')
    Path("short.json").write_text('{"format": 1}')
    for misuse, message in [
        (agent.reflect, "end_episode first"),
        (lambda: agent.act("", "rock"), "a list of texts"),
        (lambda: agent.act("x" * 5000, THROWS), "too long"),
        (lambda: agent.load_memory("newer.json"), "Upgrade"),
        (lambda: agent.load_memory("short.json"), "required"),
        (lambda: Agent("."), "not a checkpoint"),
        (lambda: Agent(folder, temperature=0), "temperature"),
    ]:
        with pytest.raises(InputError, match=message):
            misuse()
    assert agent.act("", THROWS) in THROWS


def test_a_checkpoint_without_prompts_plays_with_those_of_a_params_file():
    with pytest.raises(InputError, match="params"):
        Agent(STORED / "checkpoint")
    assert Agent(STORED / "checkpoint", params=STORED / "params.yaml").act("", THROWS) in THROWS


def test_it_plays_on_as_before_when_its_folder_is_trained_again():
    first, second = (PlainRun(make_experiment(seed=n, model={"name": "scratch"}), str(n)).checkpoint for n in (0, 1))
    expected, agent = play_series(Agent(first.folder), "rock", 12), Agent(first.folder)
    assert play_series(Agent(second.folder), "rock", 12) != expected
    copy_folder(second.folder, first.folder)
    assert play_series(agent, "rock", 12) == expected


def test_a_move_reads_no_more_of_a_long_series_than_of_one_that_just_fills_the_prompt(monkeypatch):
    def characters_read(episodes):
        agent.forget()
        for _ in range(episodes):
            agent.end_episode("I played rock, they played paper. I lost.")
        lengths.clear()
        agent.act("", THROWS)
        return sum(lengths)

    experiment = make_experiment(trial={"memory": "history"}, rollout={"max_prompt_tokens": 400})
    agent, lengths, real = Agent(PlainRun(experiment).checkpoint.folder), [], Direct.frame
    monkeypatch.setattr(
        Direct, "frame", lambda style, text, *more: lengths.append(len(text)) or real(style, text, *more)
    )
    assert characters_read(2000) == characters_read(100)
