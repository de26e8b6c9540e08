"""DVC's stages in this process, in the order in which `dvc repro` runs them."""

import shlex
import subprocess
from pathlib import Path

import pytest
from support import SMALL, merged, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline import stages
from mage_pipeline.errors import MageError
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("connected")
OUT = Workspace("outputs")


def edit(prompt, **sections):
    small = {"trial": {"episodes": 1}, "train": {"iterations": 2}, "evaluate": {"trials": 2}}
    write_params(merged(SMALL, **small), prompts={"play": "play.j2"}, **sections)
    Path("play.j2").write_text(prompt)


def train_staged(meanwhile=lambda: None):
    """Returns the digest of the checkpoint. `meanwhile` is called during each update."""
    for stage in (stages.resolve, stages.pin, stages.prepare):
        stage(OUT)
    real = Trainer.update
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Trainer, "update", lambda *given: meanwhile() or real(*given))
        train("outputs/resolved/train/params.yaml", staged=True)
    return digest_path(OUT.train / "checkpoint")


def test_edits_during_a_run_are_neither_mixed_in_nor_missed(capsys, episodes_played):
    edit("I play")
    first = train_staged(lambda: edit("Now I play", train={"learning_rate": 0.01}))
    with pytest.raises(MageError, match=r"prompts\.play changed during this run"):
        evaluate("outputs/resolved/evaluate/params.yaml", staged=True)

    assert train_staged(lambda: edit("Now I play")) != first
    evaluate("outputs/resolved/evaluate/params.yaml", staged=True)
    assert read_json(OUT.evaluation / "summary.json")["results"][-1]["trials"] == 2
    stages.show(OUT)
    assert "edited during this run" in capsys.readouterr().out
    assert "learning_rate: 0.01\n" in (OUT.train / "params.yaml").read_text()

    edit("I play")
    episodes_played.clear()
    assert (train_staged(), episodes_played) == (first, [])
    train("params.yaml", "unedited")
    assert digest_path(Path("unedited/train/checkpoint")) == first


def test_the_resolved_run_holds_its_demonstrations_and_changes_with_them():
    write_params(warmup={"demonstrations": "shown.jsonl"})
    digests = set()
    for throw in ("rock", "paper"):
        Path("shown.jsonl").write_text(line := f'{{"episodes": [["{throw}", "rock"]]}}')
        stages.resolve(OUT)
        assert (OUT.resolved("train") / "demonstrations.jsonl").read_text() == line
        digests.add(digest_path(OUT.resolved("train")))
    assert len(digests) == 2


@pytest.mark.extra
def test_the_prepare_stage_builds_a_games_index():
    write_params(env={"name": "webshop"})
    stages.resolve(OUT)
    stages.prepare(OUT)
    assert len(list(Path().glob("outputs/prepared/data/*/index"))) == 1


def test_a_dvc_yaml_that_watches_links_is_told_the_one_step_to_take():
    write_params()
    Path("dvc.yaml").write_text("stages: {resolve: {outs: [outputs/watched/package]}}")
    with pytest.raises(MageError, match="earlier release") as refusal:
        stages.resolve(OUT)
    subprocess.run(shlex.split(str(refusal.value).partition("Replace it: ")[2]), check=True)
    stages.resolve(OUT)
    assert "always_changed: true" in Path("dvc.yaml").read_text()
