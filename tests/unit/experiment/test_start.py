"""A setting that a run's starting weights would override is refused, or else published as those have it."""

from pathlib import Path

import pytest
from support import STORED, PlainRun, make_experiment, merged

from mage_pipeline.errors import InputError
from mage_pipeline.pipeline.fingerprint import fingerprint

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FIRST = {"lora": {"rank": 4}, "warmup": {"demonstrations": "shown.jsonl", "steps": 1, "trials": 1}}
RESUME = {"resume_from": "run/0"}


@pytest.fixture(autouse=True)
def first_run(in_tmp_path):
    Path("shown.jsonl").write_text('{"episodes": [["paper", "rock"]]}')
    Path("other.jsonl").write_text('{"episodes": [["rock", "rock"]]}')
    PlainRun(make_experiment(**FIRST))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"warmup": {"demonstrations": "other.jsonl"}}, "warmup.demonstrations: .* began otherwise"),
        ({"warmup": {"teacher": "rock_85"}}, "warmup.teacher"),
        ({"warmup": {"steps": 2}}, "warmup.steps"),
        ({"learners": {"members": [{"entropy": 0.5}]}}, "learners.members"),
        ({"lora": {"rank": 8}}, "lora.rank: it is 8 here, and 4 in run/0"),
        ({"lora": {"alpha": 8}}, "lora.alpha"),
        ({"lora": {"modules": ["k_proj"]}}, "lora.modules"),
        ({"lora": {"rank": 8}, "train": {"resume_from": None, "init_adapter": "run/0"}}, "lora.rank"),
        ({"train": {"init_adapter": "run/0"}}, "train.init_adapter is run/0 here"),
    ],
)
def test_a_setting_that_would_go_unused_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        make_experiment(**merged(FIRST | {"train": RESUME}, **sections))


@pytest.mark.parametrize("sections", [FIRST, {}])
def test_the_same_settings_or_none_continue_and_the_published_ones_are_the_checkpoints(sections):
    inputs = fingerprint(make_experiment(**sections, train=RESUME), "train")
    assert inputs.params["lora"] == {"rank": 4, "alpha": 32, "modules": ["down_proj", "o_proj", "q_proj", "v_proj"]}
    assert fingerprint(make_experiment(**inputs.params), "train") == inputs


def test_a_warm_up_that_an_older_checkpoint_cannot_vouch_for_is_left_out_of_the_settings(capsys):
    experiment = make_experiment(warmup=FIRST["warmup"], train={"resume_from": str(STORED / "checkpoint")})
    assert not experiment.settings.warms_up
    assert "`warmup` is left out" in capsys.readouterr().err
