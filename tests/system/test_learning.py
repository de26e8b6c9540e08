"""A tiny model really learns to adapt."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from support import ROOT, THROWS, TINY_PRESET, PlainRun, evaluated, play_series, validate

from mage_pipeline import Agent
from mage_pipeline.config import Settings
from mage_pipeline.config.params import read_params
from mage_pipeline.experiment.loading import load_experiment, resolve
from mage_pipeline.extensions.populations import diversity, run_selection
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import read_json
from mage_pipeline.training.metrics import by_learner, validation_score


def test_a_tiny_model_learns_to_adapt_and_owes_it_to_its_memory(tiny_run):
    first, *_, last = read_json(tiny_run / "evaluation/curve.json")
    for split in ("train", "heldout"):
        assert first[f"{split}_trained"] == approx(0, abs=0.1)
        assert last[f"{split}_base"] == approx(0, abs=0.2)
        assert last[f"{split}_random"] == approx(0, abs=0.1)
        assert last[f"{split}_no_memory"] < 0.1
    assert last["train_trained"] > 0.5
    assert last["train_swapped"] < -0.2
    *_, favourites = (
        row for row in read_json(tiny_run / "evaluation/summary.json")["subgroups"] if row["opponent"] == "others"
    )
    assert favourites["reward"] > 0.5 > last["heldout_trained"]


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


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize("question", ["ask", "open ?"])
def test_with_nothing_tuned_it_gives_up_its_first_episode_to_probe(monkeypatch, question):
    monkeypatch.setattr("mage_pipeline.envs.games.doors.ASK", question)
    experiment = resolve(read_params(ROOT / "presets/tiny-doors.yaml", {"train.horizon": 30, "evaluate.trials": 128}))
    summary = evaluated(experiment, PlainRun(experiment).train(30).checkpoint)
    first, last = (row["reward"] for row in summary["results"] if row["opponent"] == "all")
    assert first < 0.05
    assert last > 0.8  # Without asking, the best is 1/3.


@pytest.mark.usefixtures("in_tmp_path")
def test_with_no_facts_taught_it_gives_its_own_words_a_meaning():
    pool = {"train": [{"name": f"{throw}_100"} for throw in THROWS], "heldout": []}
    stated = {"population": pool, "trial.episodes": 2, "trial.memory": "reflection", "train.horizon": 30}
    experiment = resolve(read_params(ROOT / "presets/scratch-rps.yaml", stated | {"evaluate.trials": 64}))
    summary = evaluated(experiment, PlainRun(experiment).train(30).checkpoint, controls=True)
    last, swapped = (own["results"][1]["reward"] for own in (summary, summary["controls"]["swapped"]))
    assert last > 0.5 > 0 > swapped
    commonest = summary["notes"]["train"]["commonest"][0]
    assert commonest["note"].startswith("Colour: ")
    assert max(commonest["opponents"].values()) > 0.6


def test_the_readmes_few_lines_train_on_a_game_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (params := tmp_path / "params.yaml").write_text(
        re.findall(r"(?s)```yaml\n(.*?)```", Path("README.md").read_text())[0]
    )
    run = PlainRun(load_experiment(params, tmp_path), tmp_path / "run")
    before = run.train().metrics["reward/all/episode_2"]
    assert run.train(11).metrics["reward/all/episode_2"] > before + 0.03


@pytest.mark.usefixtures("in_tmp_path")
def test_trained_without_a_memory_it_learns_the_pools_bias_and_nothing_of_its_opponent():
    pool = [{"name": "rock_100", "weight": 3}, {"name": "paper_100", "weight": 1}]
    preset = read_params(TINY_PRESET).changed(trial={"memory": "none"}, evaluate={"trials": 128})
    experiment = resolve(preset.changed(population={"train": pool, "heldout": []}))
    summary = evaluated(experiment, PlainRun(experiment).train(15).checkpoint, controls=True)
    rewards = [row["reward"] for row in summary["results"] if row["opponent"] == "all"]
    # Paper always earns 0.75. If anything leaked, scissors against paper would raise that towards 1.
    assert rewards == approx([0.73] * 3, abs=0.05)
    assert list(summary["controls"]) == ["random", "base"]


@pytest.mark.usefixtures("in_tmp_path")
def test_the_reasoning_style_learns_by_rl_to_act_on_its_notes():
    # The prompts are short, and put the tags into the vocabulary.
    Path("play.j2").write_text("{% for past in memory %}{{ past.note }}{% endfor %} Use\n<action>x</action>")
    Path("reflect.j2").write_text("{{ recap }} Use\n<note>Note:x</note>")
    settings = Settings(seed=100).changed(
        trial={"episodes": 2, "memory": "reflection"},
        evaluate={"trials": 64},
        model={"name": "scratch"},
        prompts={"play": "play.j2", "reflect": "reflect.j2"},
        population={"train": [{"name": f"{throw}_100"} for throw in THROWS], "heldout": []},
        rollout={"style": "reasoning", "thinking": False, "groups": 48, "max_reply_tokens": 30},
        # A longer warm-up teaches it to ignore its notes, and unpaid notes may decay before they are ever read.
        warmup={"teacher": "random", "steps": 15, "trials": 32},
        credit={"note_information": 1},
    )
    run = PlainRun(experiment := resolve(settings))
    taught = evaluated(experiment, run.checkpoint)
    # When it begins to read them is a matter of chance, which even the processor's rounding changes.
    while run.train().metrics["reward/all/episode_1"] <= 0.5:
        assert run.done < 100
    trained = evaluated(experiment, run.checkpoint, controls=True)

    def last(summary):
        return [row for row in summary["results"] if row["opponent"] == "all"][-1]

    controls = [last(taught), last(trained["controls"]["no_memory"])]
    assert last(trained)["gain"] > 0.5
    assert last(trained)["reward"] > 0.5 > -0.1 > last(trained["controls"]["swapped"])["reward"]
    assert [row["gain"] for row in controls] == approx([0, 0], abs=0.25)
    assert max(row["reward"] for row in controls) < 0.25
    assert run.metrics["invalid_share"] + run.metrics["cut_off_share"] < 0.15


@pytest.mark.usefixtures("in_tmp_path")
def test_selection_replaces_a_learner_whose_learning_rate_is_useless(tiny_run):
    learners = {"members": [{"learning_rate": 1e-9}, {}], "trials": 512}
    experiment = resolve(read_params(TINY_PRESET).changed(learners=learners))
    run = PlainRun(experiment).train(2)
    useless, sound = run.checkpoint, Checkpoint(Path(shutil.copytree(tiny_run / "train/checkpoint", "sound")))
    sound.write_state(replace(sound.read_state(), iteration=2, learner=1, hyperparameters=experiment.members[1]))

    def select():
        validations = [validate(run.trainer, run.engine, learner) for learner in (useless, sound)]
        scores = [*map(validation_score, validations)]
        return run_selection(experiment.settings, [useless, sound], scores), diversity(validations)

    before, diverse = select()
    assert by_learner(before, "validation") == [approx(0, abs=0.15), approx(0.65, abs=0.25)]
    assert by_learner(before, "parent") == [1, 1]
    assert useless.hyperparameters["learning_rate"] in (approx(0.001 * 1.25), approx(0.001 / 1.25))
    assert useless.optimizer.read_bytes() == sound.optimizer.read_bytes()
    after, still_diverse = select()
    assert min(by_learner(after, "validation")) > 0.4
    assert diverse > still_diverse == 0
