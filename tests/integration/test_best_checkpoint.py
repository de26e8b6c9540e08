"""Keeping and publishing the checkpoint that validates best."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from pytest import approx
from support import SMALL, command, merged, train_plainly, write_params

from flows.evaluate import evaluate
from mage_pipeline.pipeline import training_run
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path, read_json

pytestmark = pytest.mark.usefixtures("connected")
BASE = merged(
    SMALL,
    trial={"episodes": 1},
    population={"heldout": []},
    validation={"every": 1, "trials": 3},
    train={"keep_checkpoints": 1, "checkpoint_every": 50},
    evaluate={"trials": 2},
)
SCORES = {0: 0.0, 1: 0.1, 2: 0.5, 3: 0.2, 4: 0.7, 5: 0.3}
TRAIN = Path("outputs/train")


@pytest.fixture
def trained(monkeypatch):
    """The iterations that are trained. Their validation trials are really played, and then paid by `SCORES`."""
    iterations, real = [], training_run.validation_metrics

    def validation_metrics(iteration, trials, before):
        iterations.extend([iteration] * bool(iteration and trials))
        for trial in trials or ():
            trial.agent.episodes = [replace(episode, reward=SCORES[iteration]) for episode in trial.agent.episodes]
        return real(iteration, trials, before)

    monkeypatch.setattr(training_run, "validation_metrics", validation_metrics)
    return iterations


def publish(iterations, choice):
    """The iterations of the published checkpoint and of the unpublished one."""
    write_params(BASE, train={"iterations": iterations, "publish": choice})
    train_plainly()
    return [Checkpoint(TRAIN / name).peek().get("iteration") for name in ("checkpoint", "unpublished")]


def test_the_best_is_kept_and_can_be_published_without_training_again(trained, capsys):
    assert publish(3, "last") == [3, 2]
    assert "validation +0.20, best at 2" in capsys.readouterr().err
    assert [row["validation"] for row in read_json(TRAIN / "curve.json")] == approx([0.1, 0.5, 0.2])
    second = digest_path(TRAIN / "unpublished")

    shutil.rmtree("outputs/.work")  # As in a fresh clone.
    assert (publish(3, "best"), digest_path(TRAIN / "checkpoint")) == ([2, 3], second)
    assert sorted(Checkpoint(folder).peek()["iteration"] for folder in Path("league/inbox/rps").glob("*/")) == [2, 3]
    evaluate()
    assert read_json(Path("outputs/evaluation/metrics.json"))["iteration"] == 2
    command("report")

    shutil.rmtree("outputs/.work")
    assert (publish(5, "best"), trained) == ([4, 5], [1, 2, 3, 4, 5])
    assert sorted(int(folder.name) for folder in Path("outputs/.work").glob("train/*/checkpoints/*")) == [0, 4, 5]
    last = Checkpoint(TRAIN / "unpublished").digest_weights()

    # A shorter run's best has been pruned by now, so it is trained again. The longer run's is not lost for that.
    assert (publish(2, "best"), digest_path(TRAIN / "checkpoint")) == ([2, None], second)
    assert (publish(5, "best"), trained[5:]) == ([4, 5], [1, 2])

    # An older dvc.yaml leaves the unpublished checkpoint out of a clone.
    assert publish(5, "last") == [5, 4]
    for folder in ("outputs/.work", TRAIN / "unpublished"):
        shutil.rmtree(folder)
    assert (publish(5, "last"), trained[7:]) == ([5, None], [])
    assert "the best checkpoint, of iteration 4, is gone" in capsys.readouterr().err

    write_params(BASE, validation={"every": 0}, train={"iterations": 5})
    train_plainly("params.yaml", "plain")
    assert Checkpoint(Path("plain/train/checkpoint")).digest_weights() == last


def test_where_rl_does_harm_the_agent_before_it_is_the_best(trained, monkeypatch):
    monkeypatch.setitem(SCORES, 0, 0.6)
    assert publish(3, "best") == [0, 3]
    assert Checkpoint(TRAIN / "checkpoint").digest_weights() == Checkpoint(TRAIN / "start").digest_weights()
    evaluate()
    assert read_json(Path("outputs/evaluation/metrics.json"))["iteration"] == 0
    command("report")
    shutil.rmtree("outputs/.work")
    assert (publish(4, "best"), trained) == ([4, None], [1, 2, 3, 4])
