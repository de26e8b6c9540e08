"""The evaluation flow, in this process, against a real Prefect server."""

import json
import shutil
from pathlib import Path

import pytest
from support import SMALL, PlainRun, command, make_experiment, make_setup, merged, train_plainly, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.core.rollout import Scheduler
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.storage.files import claim, read_json

pytestmark = pytest.mark.usefixtures("connected")


SMALLER = merged(SMALL, trial={"episodes": 2}, population={"heldout": []}, warmup={"steps": 1}, evaluate={"trials": 4})


def test_the_command_evaluates_like_the_flow_and_the_base_model_is_played_once_for_all_runs(episodes_played):
    for iterations, agents in [(1, 6), (2, 3)]:
        write_params(SMALLER, env={"name": "kuhn_poker"}, train={"iterations": iterations})
        train_plainly()
        episodes_played.clear()
        evaluate()
        assert len(episodes_played) == 2 * agents
    printed = json.loads(command("eval", "--agent", "outputs/train/checkpoint", "--controls", "--json"))
    controls = read_json(Path("outputs/evaluation/controls.json"))
    assert list(controls) == ["random", "base", "warmup", "no_memory", "swapped"]
    assert printed.pop("controls") == controls
    assert printed == read_json(Path("outputs/evaluation/summary.json"))


def test_a_checkpoint_that_is_trained_again_while_it_plays_gets_no_result(monkeypatch):
    def play_out(*given, real=Scheduler.play_out):
        shutil.copytree("run/1", "run/0", dirs_exist_ok=True)
        return real(*given)

    write_params(SMALLER)
    PlainRun(make_experiment()).train()
    monkeypatch.setattr(Scheduler, "play_out", play_out)
    assert "was replaced while it played" in command("eval", "--agent", "run/0", status=1)


def test_evaluating_too_early_or_sharing_a_folder_gets_a_message():
    Path("params.yaml").write_text("")
    with pytest.raises(InputError, match="Train first"):
        evaluate()
    with claim(Path("outputs")), pytest.raises(MageError, match="another run is using"):
        train()


@pytest.mark.usefixtures("connected")
def test_before_training_is_the_adapter_that_the_run_started_from():
    def before_training():
        printed = json.loads(command("eval", "--agent", "outputs/train/checkpoint", "--controls", "--json"))[
            "controls"
        ]["base"]
        assert printed == read_json(Path("outputs/evaluation/controls.json"))["base"]
        return printed["results"]

    write_params(SMALLER, train={"iterations": 1, "learning_rate": 0.05})
    train_plainly()
    evaluate()
    adapter = read_json(Path("outputs/evaluation/summary.json"))["results"]
    assert before_training() != adapter
    shutil.copytree("outputs/train/checkpoint", "mine")
    for warmup in (0, 2):
        write_params(
            SMALLER, train={"iterations": 0, "init_adapter": "mine"}, warmup={"steps": warmup, "learning_rate": 0.1}
        )
        train_plainly()
        evaluate()
        assert before_training() == adapter


def test_what_weights_have_met_follows_them_by_every_route(capsys):
    def reported(summary):
        return {row["opponent"] for row in summary["results"] if row["split"] == "heldout"}

    def held_out(**sections):
        return {entry.name for entry in make_setup(**sections).pool("heldout")}

    small = {"trial": {"episodes": 1}, "evaluate": {"trials": 2}}
    write_params(
        **small,
        population={"train": [{"name": "mine", "kind": "biased", "options": {"p": 0.7}}]},
        train={"iterations": 1},
    )
    train_plainly()
    shutil.copytree("outputs/train/checkpoint", "first")
    usual = held_out()
    assert usual - held_out(train={"init_adapter": "first"}) == {"rock_70"}

    write_params(**small, population={"train": [{"name": "counter"}]}, train={"iterations": 1, "init_adapter": "first"})
    train_plainly()
    command("export", "outputs/train/checkpoint", "merged", "--merge")
    assert usual - held_out(model={"name": "merged"}) == {"rock_70", "counter"}

    write_params(**small)
    evaluate()
    assert "was trained against rock_70, counter" in capsys.readouterr().err
    printed = json.loads(command("eval", "--agent", "outputs/train/checkpoint", "--json"))
    for summary in (printed, read_json(Path("outputs/evaluation/summary.json"))):
        assert usual - reported(summary) == {"rock_70", "counter"}
    assert "counter" not in command("eval", "--agent", "outputs/train/checkpoint")
