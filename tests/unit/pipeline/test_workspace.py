import shutil
from pathlib import Path

import pytest
from support import STORED, make_experiment, merged

from mage_pipeline.errors import InputError
from mage_pipeline.pipeline.workspace import History, Workspace
from mage_pipeline.storage.files import remove, seal, write_json

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_the_newest_checkpoint_is_found_without_counting_down_to_it():
    assert History(Path()).newest(up_to=10**18) == 0


def test_a_run_can_end_at_any_kept_iteration_with_the_checkpoint_that_was_best_then():
    history = History(Path())
    for iteration, best in enumerate([1, 2, 2, 2, 5], 1):
        shutil.copytree(STORED / "checkpoint", history.checkpoint(iteration).folder)
        write_json(history.rollouts(iteration) / "metrics.json", {"validation/best_iteration": best})
        seal(history.rollouts(iteration))
    history.prune(5, keep=2)
    assert (history.kept(), history.newest(4, "best"), history.result(4, "best")) == ([5, 4, 2], 4, 2)
    remove(history.checkpoint(2).folder)
    assert (history.newest(4, "last"), history.newest(4, "best"), history.newest(5, "best")) == (4, 0, 5)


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
