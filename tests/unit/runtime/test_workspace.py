import shutil
from pathlib import Path

import pytest
from support import STORED, make_experiment, merged

from mage_pipeline.errors import InputError
from mage_pipeline.runtime.history import History
from mage_pipeline.runtime.workspace import Workspace

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_the_newest_checkpoint_is_found_without_counting_down_to_it():
    assert History(Path()).newest(up_to=10**18) == 0


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"iterations": 0}}, "is at iteration 1. Raise train.iterations"),
        ({"train": {"method": "full"}}, "train.method is full here, and was lora"),
        ({"model": {"name": "tiny-qwen3"}}, "model.name is tiny-qwen3 here"),
        ({"learners": {"members": [{}, {}]}}, "learners.members is 2 here, and was 1"),
    ],
)
def test_what_cannot_be_continued_is_refused(sections, message):
    with pytest.raises(InputError, match=f"train.resume_from: .*{message}"):
        make_experiment(**merged({"train": {"resume_from": str(STORED / "checkpoint")}}, **sections))


@pytest.mark.parametrize("key", ["model.name", "train.init_adapter", "train.resume_from"])
def test_a_run_refuses_to_start_from_what_it_would_overwrite(key):
    shutil.copytree(STORED / "checkpoint", "outputs/train/checkpoint")
    section, name = key.split(".")
    experiment = make_experiment(**{section: {name: "outputs/train/checkpoint"}})
    with pytest.raises(InputError, match=f"{key}: this run would overwrite"):
        Workspace("outputs").protect_inputs(experiment)
