"""Players that were only evaluated, and what `study` and `exploit` refuse before they train."""

import json
import shutil
from pathlib import Path

import pytest
from support import command, write_params

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ROCK = {"population": {"train": [{"name": "rock_100"}], "heldout": []}, "evaluate": {"trials": 8}}


def test_two_scripts_are_compared_on_the_same_trials():
    write_params(**ROCK)
    for name in ("scissors_100", "paper_100"):
        command("eval", "--agent", name, "--episodes", 5, "--out", name)
    worse, better = json.loads(command("compare", "scissors_100", "paper_100", "--json"))["groups"]
    assert [group["results"][0]["last_episode"] for group in (worse, better)] == [-1, 1]
    assert better["results"][0]["lead"] == 2
    assert json.loads(Path("paper_100/evaluation/summary.json").read_text())["results"][-1]["episode"] == 4
    assert "paper_100 plays rps" in Path("paper_100/report.html").read_text()


def test_a_script_stands_beside_a_trained_run_with_no_row_for_each_key_of_training(tiny_run):
    command("eval", "--agent", "random", "--params", tiny_run / "evaluation/params.yaml", "--out", "random")
    trained, script = json.loads(command("compare", tiny_run, "random", "--json"))["groups"]
    assert [*script["settings"]] == ["agent"]
    assert trained["tokens"] > script["tokens"] == 0
    assert "tokens in an evaluation" in command("compare", tiny_run, "random")


@pytest.mark.parametrize("file", ["train/run.json", "evaluation/notes.txt", "report.html"])
def test_an_evaluation_replaces_neither_a_trained_runs_nor_a_users_file(file):
    write_params(**ROCK)
    (path := Path("out", file)).parent.mkdir(parents=True)
    path.write_text("mine")
    assert "out" in command("eval", "--agent", "random", "--out", "out", status=2)
    assert [own for own in Path("out").rglob("*") if own.is_file()] == [path]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a: {seed: 5}", "the variant a: it has the settings of an earlier one"),
        ("a: {credit.reward: single}\nb: {credit.rewrd: single}", "the variant b: credit.rewrd"),
        ("a: {trial.episodes: 5}", "the variant a: trials of 5 cannot make up a group of 12 episodes"),
        ("a: {credit.reward: single, games: {nowhere: {}}}", "the variant a: games.nowhere"),
        ("base: {credit.reward: single}", "the name of the params file itself"),
        ("../a: {credit.reward: single}", "cannot name a folder"),
        ("credit.reward: single", "each line should be a name and its changes"),
    ],
)
def test_a_study_with_a_mistake_trains_nothing(text, complaint):
    write_params()
    Path("variants.yaml").write_text(text)
    assert complaint in command("study", "variants.yaml", status=2)
    assert not Path("outputs").exists()


def test_there_must_be_someone_to_exploit():
    write_params()
    assert "is not a checkpoint" in command("exploit", "nowhere", status=2)
    assert "a game for one" in command("exploit", "nowhere", "--env", "sokoban", status=2)
    assert not Path("outputs").exists()


def test_a_new_exploiter_does_not_replace_one_that_is_in_the_pool(tiny_run):
    shutil.copytree(target := tiny_run / "train/checkpoint", last := "outputs/exploiter/train/checkpoint")
    write_params(population={"train": [{"name": "last", "kind": "agent", "options": {"checkpoint": last}}]})
    assert f"the opponent 'last': this run would overwrite {last}" in command("exploit", target, status=2)
