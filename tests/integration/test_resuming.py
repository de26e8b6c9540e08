"""Resuming, and what a run keeps and publishes, with no Prefect."""

import shutil
from contextlib import chdir
from math import nan
from pathlib import Path

import pytest
from support import SMALL, WITH_STATE, command, damage_work, merged, train_plainly, truncate, write_params

from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import MageError
from mage_pipeline.extensions.populations import learners_of
from mage_pipeline.pipeline import workspace
from mage_pipeline.report.page import read_history
from mage_pipeline.report.plot import lineage
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.tables import ADVANTAGES
from mage_pipeline.training.metrics import by_learner

pytestmark = pytest.mark.usefixtures("tracked")


def run_training(out="outputs", base=WITH_STATE, **sections):
    write_params(base, **sections)
    train_plainly("params.yaml", out)
    return digest_path(Path(out, "train/checkpoint"))


@pytest.fixture(scope="module")
def two_iterations(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("two")):
        run_training(train={"iterations": 2})
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The digest of the checkpoint of a run that nothing disturbs."""
    with chdir(tmp_path_factory.mktemp("unbroken")):
        return run_training()


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize(
    "pattern", ["checkpoints/000002/optimizer.safetensors", "checkpoints/*/*.*", "rollouts/000002/advantages.parquet"]
)
def test_damaged_work_is_redone(unbroken, two_iterations, pattern, damage):
    shutil.copytree(two_iterations / "outputs/.work", "outputs/.work")
    damage_work(pattern, damage)
    assert run_training() == unbroken
    assert ADVANTAGES.read(Path("outputs/train/rollouts/000002/advantages.parquet"))


def test_old_rollouts_that_are_damaged_cost_no_training(unbroken, capsys, episodes_played):
    run_training(train={"iterations": 2})
    for file in Path("outputs").glob(".work/train/*/rollouts/00000[12]/metrics.json"):
        truncate(file)
    truncate(Path("outputs/train/rollouts/000001/advantages.parquet"))
    episodes_played.clear()
    assert (run_training(), episodes_played) == (unbroken, [0, 1])
    assert "the rollouts of iterations 1 are damaged" in capsys.readouterr().err
    assert [row["iteration"] for row in read_json(Path("outputs/train/curve.json"))] == [2, 3]
    command("report")


def test_a_loss_that_is_not_a_number_stops_the_run_before_it_reaches_a_checkpoint(unbroken, monkeypatch):
    kept, real = run_training(train={"iterations": 1}), Learner.loss
    with monkeypatch.context() as patched:
        patched.setattr(Learner, "loss", lambda *given: real(*given) * nan)
        with pytest.raises(MageError, match="the gradient is not finite"):
            run_training()
    assert digest_path(Path("outputs/train/checkpoint")) == kept
    assert run_training() == unbroken
    with pytest.raises(MageError, match=r"not finite.* Lower train\.learning_rate"):
        run_training(train={"learning_rate": 1e30})


def test_more_or_fewer_iterations_give_the_result_of_a_fresh_run(unbroken, episodes_played):
    shorter = run_training(train={"iterations": 1})
    shutil.rmtree("outputs/.work")
    episodes_played.clear()
    assert run_training() == unbroken
    assert len(episodes_played) == 2 * 2
    assert run_training(train={"iterations": 1}) == shorter
    assert [folder.name for folder in Path("outputs/train/rollouts").iterdir()] == ["000001"]


def test_a_published_checkpoint_from_another_run_is_never_continued(unbroken):
    run_training(train={"iterations": 1})
    run_training("other", seed=1, train={"iterations": 2})
    for name in ("checkpoint", "rollouts"):
        shutil.copytree(f"other/train/{name}", f"outputs/train/{name}", dirs_exist_ok=True)
    assert run_training() == unbroken


GAME = """
from mage_pipeline.envs.games.rps import RockPaperScissors

class Game(RockPaperScissors):
    def score(self, seat):
        return min(1, {prize} * super().score(seat))
"""


def test_no_change_of_input_reuses_stale_work():
    Path("play.j2").write_text("I play")
    Path("mine.py").write_text("def credit(steps, settings): return steps")
    once = merged(SMALL, trial={"episodes": 1}, rollout={"groups": 12}, train={"iterations": 1})
    base = merged(once, prompts={"play": "play.j2"}, credit={"function": "mine.py:credit"})

    def weights(**sections):
        run_training(base=base, **sections)
        return digest_path(Path("outputs/train/checkpoint/adapter_model.safetensors"))

    seen = [weights(), weights(train={"learning_rate": 1e-2}), weights(seed=1)]
    seen += [weights(population={"train": [{"name": "biased", "options": {"p": p}}]}) for p in (0.9, 0.1)]
    assert weights(evaluate={"trials": 9}) == seen[0]
    Path("play.j2").write_text("Now I play")
    seen.append(weights())
    Path("mine.py").write_text("def credit(steps, settings): return steps.assign(advantage=-steps.advantage)")
    seen.append(weights())
    for prize in (2, 3):
        Path("game.py").write_text(GAME.format(prize=prize))
        seen.append(weights(env={"name": "game.py:Game"}))
    assert len(set(seen)) == 9


THREE = merged(
    SMALL,
    trial={"episodes": 2},
    credit={"baseline": "opponent_running"},
    snapshots={"every": 2},
    learners={
        "members": [{"temperature": 0.5}, {"entropy": 0.2}, {"prompts": {"play": "own.j2"}}],
        "select_every": 2,
        "trials": 32,
    },
    train={"iterations": 2, "learning_rate": 0.01},
    evaluate={"trials": 2},
)


def test_each_learner_has_its_own_settings_and_statistics_and_all_survive_a_resume(monkeypatch):
    Path("own.j2").write_text("Now I play")
    write_params(THREE, train={"iterations": 1})
    train_plainly()
    rollouts = Path("outputs/train/rollouts/000001")
    steps = [ADVANTAGES.read(at / ADVANTAGES.file) for at in (rollouts, rollouts / "peers/1", rollouts / "peers/2")]
    assert [{step.temperature for step in own} for own in steps] == [{0.5}, {1}, {1}]
    assert [own[0].prompt == "Now I play" for own in steps] == [False, False, True]
    states = [member.read_state() for member in learners_of(Checkpoint(Path("outputs/train/checkpoint")))]
    assert len({str(state.parts["running"]) for state in states}) == 3

    # Only the published folder is left, as in a fresh clone, and then a selection is cut short.
    shutil.rmtree("outputs/.work")
    write_params(THREE)
    with monkeypatch.context() as patched:
        patched.setattr(workspace, "gather", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_plainly()
    train_plainly()
    train_plainly("params.yaml", "unbroken")
    assert digest_path(Path("outputs/train/checkpoint")) == digest_path(Path("unbroken/train/checkpoint"))
    resumed, unbroken = (
        [
            {name: value for name, value in row.items() if "learners/" in name}
            for row in read_history(Path(out, "train"))
        ]
        for out in ("outputs", "unbroken")
    )
    assert resumed == unbroken
    parents, scores = (by_learner(resumed[-1], name) for name in ("parent", "validation"))
    [(child, parent)] = [(number, parent) for number, parent in enumerate(parents) if parent != number]
    assert Checkpoint(Path("outputs/train/checkpoint")).read_state().learner == scores.index(max(scores)) == parent
    arrows = lineage(read_history(Path("outputs/train"))).axes[0].texts
    assert [(arrow.xy, arrow.xyann) for arrow in arrows] == [((2, child), (2, parent))]
    assert "The population" in Path(command("report").strip()).read_text()
