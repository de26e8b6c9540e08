"""The defaults of each kind of model, and how they move over a run."""

import re

import pytest
from pytest import approx
from support import PAPER_CREDIT, ROOT

from mage_pipeline.config.params import flatten, read_params, read_yaml, with_overrides
from mage_pipeline.core.schedule import scheduled
from mage_pipeline.errors import InputError


def settings(**keys):
    return with_overrides({}, {key.replace("__", "."): value for key, value in keys.items()})


def test_the_defaults_follow_the_model_and_the_style_and_not_the_game():
    kinds = [settings(**keys) for keys in ({"model__name": "Scratch"}, {}, {"train__method": "full"})]
    scratch, lora, full = (own.train.learning_rate for own in kinds)
    assert scratch > lora > 10 * full
    reasoning = settings(rollout__style="reasoning")
    assert (reasoning.trial.memory, reasoning.train.entropy_target) == ("reflection", None)
    assert settings(env__name="doors").model_dump(exclude={"env"}) == settings().model_dump(exclude={"env"})


def test_a_pretrained_models_notes_are_paid_for_telling_something_only_if_they_were_taught_to_tell_nothing():
    assert [settings(warmup__facts=facts).credit.note_information for facts in (True, "random")] == [0, 1]


def test_a_stated_key_stays_even_if_it_is_another_kinds_default():
    own = settings(model__name="scratch", train__minibatches=1, train__horizon=7)
    assert (own.train.minibatches, own.train.iterations) == (1, 7)
    assert with_overrides(own.model_dump(), {}) == own


def test_a_taught_agent_is_not_made_to_play_at_random():
    assert max(settings(warmup__teacher="best_response").train.entropy_target) < settings().train.entropy_target[0] / 2


@pytest.mark.parametrize("iterations", [10, 100, 1000])
def test_schedules_follow_the_horizon_and_not_the_length_of_the_run(iterations):
    keys = {"train__learning_rate": 1, "train__entropy_target": [0.9, 0.1], "credit__early_weight": 0.4}
    keys |= {"credit__note_information": 2}
    own = settings(train__horizon=100, train__iterations=iterations, **keys)
    course = [scheduled(own, iteration) for iteration in (25, 50, 75, 100, 500)]
    assert [now.train.learning_rate for now in course] == approx([1, 1, 0.85, 0.1, 0.1])
    assert [now.train.entropy_target[-1] for now in course] == approx([0.7, 0.5, 0.3, 0.1, 0.1])
    assert [now.credit.early_weight for now in course] == approx([0, 0.2, 0.4, 0.4, 0.4])
    assert [now.credit.note_information for now in course] == approx([2, 1, 0, 0, 0])


@pytest.mark.parametrize("file", sorted(ROOT.glob("presets/paper-*.yaml")), ids=lambda file: file.stem)
def test_the_papers_presets_have_nothing_of_our_recipe(file):
    own = read_params(file)
    assert own.credit.model_dump(include={*PAPER_CREDIT}) == PAPER_CREDIT
    assert (own.train.entropy_target, own.train.pull, own.teaches_format) == (None, 0, False)
    assert scheduled(own, 1).train == scheduled(own, 1000).train == own.train


UNTUNED = [ROOT / "params.yaml", *sorted(ROOT.glob("presets/[cghst]*"))]


@pytest.mark.parametrize("file", UNTUNED, ids=lambda file: file.stem)
def test_a_preset_of_ours_says_nothing_about_how_to_learn(file):
    keys = {
        key for key, _ in flatten(read_yaml(file)) if key.startswith(("credit", "train", "warmup", "rollout.group"))
    }
    for_long_episodes = {"credit.gamma_step", "rollout.groups"} if file.stem == "tiny-roshambo" else set()
    assert keys - for_long_episodes <= {
        "train.horizon",
        "train.publish",
        "warmup.steps",
        "warmup.trials",
        "warmup.teacher",
        "warmup.played_by",
        "warmup.thoughts",
    }


@pytest.mark.parametrize("model", ["tiny-llama", "Qwen/Qwen3-4B"])
def test_the_changelogs_lines_give_the_papers_credit_and_no_schedule_whatever_the_model(tmp_path, model):
    (file := tmp_path / "old.yaml").write_text(
        re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "CHANGELOG.md").read_text())[0]
    )
    old = read_params(file, {"model.name": model})
    assert old.credit.model_dump(include={*PAPER_CREDIT}) == PAPER_CREDIT
    assert scheduled(old, 1) == scheduled(old, 40) == old
    assert old.model_dump(exclude={"model"}) == read_params(file).model_dump(exclude={"model"})


def test_the_divisor_is_read_in_any_case_or_refused_by_name():
    assert [settings(credit__divide_by_std=value).credit.divide_by_std for value in ("Batch", "no")] == ["batch", False]
    with pytest.raises(InputError, match=r"credit\.divide_by_std: should be batch, true or false, not 'btach'"):
        settings(credit__divide_by_std="btach")
