import re
import shutil
from pathlib import Path
from random import Random

import pytest
from support import command, make_setup, write_params

from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import read_json, write_json

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]


def do_chore(game):
    """From the text alone, and with no knowledge of where things are."""

    def do(pattern):
        action = next((legal for legal in game.legal_actions() if re.fullmatch(pattern, legal)), None)
        if action and game.to_move() is not None:
            game.step(game.read_action(action.upper()))
        return action

    def search(pattern, skipping="nothing"):
        return next(
            place for place in places if skipping not in place and [do(f"go to {place}"), do("open .*")] and do(pattern)
        )

    intro = game.observe(0)
    places, task = re.findall(r"a (\w+ \d)", intro), intro.partition("task is to: ")[2].rstrip(".").split()
    if task[0] == "look":
        search(f"take {task[2]} .*")
        search("use desklamp.*")
    for _ in range(0 if task[0] == "look" else 1 + (task[1] == "two")):
        search(f"take {task[-3]} .*", skipping=task[-1])
        if verb := {"clean": "clean", "hot": "heat", "cool": "cool"}.get(task[2]):
            search(f"{verb} .*")
        search(f"move .* to {task[-1]}.*")


def games_of(setup):
    return read_json(setup.game.prepare_data() / "games.json")["games"]


def test_a_solver_wins_every_sample(monkeypatch):
    setup = make_setup(env={"name": "alfworld"})
    assert len(games_of(setup)) == 36
    for entry in games_of(setup):
        monkeypatch.setattr("mage_pipeline.envs.games.alfworld._games", lambda *_, file=entry["file"]: [file])
        game = setup.game.start(0)
        assert (game.score(0), "help" in game.legal_actions()) == (0, False)
        do_chore(game)
        assert (game.to_move(), game.score(0)) == (None, 10), game.observe(0)


def test_games_that_take_turns_on_one_planner_play_as_each_does_alone_in_textworld():
    import textworld.gym
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

    setup, rng = make_setup(env={"name": "alfworld"}), Random(0)
    pairs = []
    for task in ("heat", "heat", "look", "pick_two"):
        game = setup.game.start(0, task)
        file = Random(0).choice(
            [entry["file"] for entry in games_of(setup) if (entry["split"], entry["task"]) == ("train", task)]
        )
        infos = textworld.EnvInfos(admissible_commands=True)
        name = textworld.gym.register_games([str(game.data / "json_2.1.1" / file)], infos, wrappers=[AlfredDemangler])
        pairs.append((game, plain := textworld.gym.make(name)))
        assert plain.reset()[0].strip().endswith(game.observe(0))
    for _ in range(30):
        for game, plain in (pair for pair in pairs if pair[0].to_move() is not None):
            action = rng.choice([legal for legal in game.legal_actions() if not legal.startswith(("examine", "close"))])
            game.step(action)
            text, _, _, infos = plain.step(action)
            assert game.anchor(0) == text.strip()
            assert game.legal_actions() == [legal for legal in infos["admissible_commands"] if legal != "help"]
    assert any("You pick up" in game.observe(0) for game, _ in pairs)


def test_downloaded_data_is_filtered_and_a_change_to_it_is_noticed(monkeypatch):
    shutil.copytree(make_setup(env={"name": "alfworld"}).game.prepare_data() / "json_2.1.1", "mine/json_2.1.1")
    monkeypatch.setenv("ALFWORLD_DATA", str(Path("mine").absolute()))
    env = {"name": "alfworld", "options": {"data": "$ALFWORLD_DATA"}}
    assert len(games_of(make_setup(env=env))) == 36
    first, second, third, *_ = sorted(Path("mine").glob("*/train/pick_and*"))
    first.rename(first.with_name("AppleSliced"))
    write_json(second / "trial/traj_data.json", {"task_type": "pick_and_place_with_movable_recep"})
    write_json(third / "trial/game.tw-pddl", {"solvable": False})
    setup = make_setup(env=env)
    assert len(games_of(setup)) == 33
    assert "Your task is to: put some" in setup.game.start(0, "pick").observe(0)


def test_missing_data_or_a_missing_extra_gets_a_message(monkeypatch):
    write_params(env={"name": "alfworld", "options": {"data": "nowhere"}})
    assert "Run `alfworld-download`" in command("eval", "--agent", "random", status=2)
    monkeypatch.setattr("mage_pipeline.config.installation.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"needs the package alfworld: .*pip install .*\[alfworld\]"):
        make_setup(env={"name": "alfworld"}).game.start(0)
