"""The training flow, in this process, against a real Prefect server and a real MLflow store."""

import json
import shutil
from contextlib import chdir, contextmanager
from itertools import count
from math import nan
from pathlib import Path
from threading import Barrier

import pytest
import torch
from mlflow import MlflowClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import SMALL, command, make_policy, merged, write_params

from flows.train import train
from mage_pipeline.errors import MageError
from mage_pipeline.report.page import read_history
from mage_pipeline.report.plot import lineage
from mage_pipeline.pipeline.tracking import local_store
from mage_pipeline.pipeline.training_run import TrainingRun
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.storage.tables import ADVANTAGES
from mage_pipeline.training import learner, opponents, trainer, update
from mage_pipeline.training.metrics import by_learner

pytestmark = pytest.mark.usefixtures("connected")
BASE = merged(
    SMALL,
    trial={"episodes": 2},
    credit={"baseline": "opponent_running"},
    warmup={"steps": 2},
    snapshots={"every": 2},
    train={"iterations": 3, "minibatch_steps": 20, "keep_checkpoints": 2},
)


def run_training(out="outputs", base=BASE, **sections):
    write_params(base, **sections)
    train("params.yaml", out)
    return digest_path(Path(out, "train/checkpoint"))


@contextmanager
def working_in(folder, prefect_url):
    with chdir(folder), temporary_settings({PREFECT_API_URL: prefect_url}):
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prefect_url):
    """The digest of the checkpoint of a run that nothing disturbs."""
    with working_in(tmp_path_factory.mktemp("unbroken"), prefect_url):
        return run_training()


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory, prefect_url):
    """The folder of a run whose third update failed, and a copy of it."""
    calls, real, folder = [], trainer.update, tmp_path_factory.mktemp("interrupted")

    def failing(*arguments, **options):
        calls.append(1)
        metrics = real(*arguments, **options)  # The weights in memory have moved, and no checkpoint has them.
        if len(calls) == 3:
            raise RuntimeError("interrupted")
        return metrics

    with working_in(folder, prefect_url), pytest.MonkeyPatch.context() as patched:
        patched.setattr(trainer, "update", failing)
        with pytest.raises(RuntimeError, match="interrupted"):
            run_training()
    return folder, shutil.copytree(folder, f"{folder}-copy")


@pytest.fixture
def interrupted(stopped_run, connected, monkeypatch):
    """Work in the stopped run's folder, as it was. Its cached tasks hold only under that path."""
    folder, copy = stopped_run
    shutil.rmtree(folder / "outputs/.work")
    for name in ("outputs/train", "league"):
        shutil.rmtree(folder / name, ignore_errors=True)
    shutil.copytree(Path(copy, "outputs/.work"), folder / "outputs/.work")
    monkeypatch.chdir(folder)


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def newest_mlflow_run(out="outputs"):
    client = MlflowClient(local_store(Path(out).absolute()))
    return client, client.search_runs([client.get_experiment_by_name("mage").experiment_id])[0]


def test_an_interrupted_iteration_resumes_from_its_cached_tasks(unbroken, stopped_run, interrupted, episodes_played):
    assert newest_mlflow_run(f"{stopped_run[1]}/outputs")[1].info.status == "FAILED"
    assert not Path(stopped_run[1], "outputs/train").exists()
    assert (run_training(), episodes_played) == (unbroken, [])
    assert read_json(Path("outputs/train/checkpoint/state.json"))["running"]["step"]

    client, run = newest_mlflow_run()
    assert run.info.status == "FINISHED"
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss")) == [1, 2, 3]
    assert kept_checkpoints() == [0, 2, 3]


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize(
    "pattern",
    [
        "tasks/play_episode-*/steps.parquet",
        "tasks/records/*",
        "checkpoints/000002/optimizer.safetensors",
        "checkpoints/*/*.*",
        "rollouts/000002/advantages.parquet",
    ],
)
def test_damaged_work_is_redone(unbroken, interrupted, pattern, damage):
    files = list(Path("outputs/.work").glob(f"train/*/{pattern}"))
    assert files
    for file in files:
        damage(file)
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
    kept, real = run_training(train={"iterations": 1}), update.token_losses
    with monkeypatch.context() as patched:
        patched.setattr(update, "token_losses", lambda *given: (made := real(*given)) | {"loss": made["loss"] * nan})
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


def test_a_fully_tuned_model_resumes_and_is_evaluated(episodes_played):
    full = merged(BASE, snapshots={"every": 1}, train={"method": "full", "iterations": 2}, evaluate={"trials": 8})
    run_training(base=full, train={"iterations": 1})
    assert run_training(base=full) == run_training("unbroken", base=full, train={"checkpoint_every": 2})
    assert len(episodes_played) == 2 * (2 + 2)
    printed = json.loads(command("eval", "--agent", "outputs/train/checkpoint", "--controls", "--json"))
    assert printed["results"] != printed["controls"]["base"]["results"]


def fail_to_record(monkeypatch, iteration, **sections):
    """Run until that iteration's tasks are done and cached, and the iteration is not yet recorded."""
    real = TrainingRun.record
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(TrainingRun, "record", lambda run, *rest: 1 / (iteration - run.done - 1) and real(run, *rest))
        run_training(**sections)


def kept_checkpoints():
    return [int(folder.name) for folder in sorted(Path("outputs/.work").glob("train/*/checkpoints/*"))]


def test_checkpoints_that_are_not_kept_change_no_byte(unbroken, monkeypatch):
    seldom = {"checkpoint_every": 50}
    fail_to_record(monkeypatch, 1, train=seldom)
    assert (run_training(train=seldom), kept_checkpoints()) == (unbroken, [0, 3])


def test_sampling_is_one_update_behind_and_resumes_to_the_same_bytes(monkeypatch):
    # A stand-in for the learner's process, which takes seconds to start. It has a model of its own, as that does.
    policy, met = make_policy(adapter=False), Barrier(2, timeout=60)
    monkeypatch.setattr(learner, "RemoteTrainer", lambda settings: trainer.Trainer())
    monkeypatch.setattr(trainer, "load_policy", lambda *_: policy)
    base, played, real = merged(BASE, train={"overlap": True, "iterations": 5}), [], opponents.sample_population

    calls = count()

    def sample(experiment, checkpoint, iteration):
        played.append((iteration, checkpoint.read_state().iteration))
        if iteration == 2:
            met.wait()
        return real(experiment, checkpoint, iteration)

    def learn(*arguments, real=trainer.update):
        if next(calls) == 0:
            met.wait()  # The first update and the second sampling each wait for the other to have begun.
        return real(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(opponents, "sample_population", sample)
        patched.setattr(trainer, "update", learn)
        unbroken = run_training("unbroken", base=base)
    assert played == [(1, 0), (2, 0), (3, 1), (4, 2), (5, 3)]
    first, *later = read_history(Path("unbroken/train"))
    assert first["sampler_gap"] < 1e-3
    assert all(row["lag_gap"] > 1e-4 and "sampler_gap" not in row for row in later)

    fail_to_record(monkeypatch, 5, base=base, train={"checkpoint_every": 3})
    assert kept_checkpoints() == [0, 3]
    assert run_training(base=base) == unbroken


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


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("engines.transformers_engine.cached_states", "rollout.cache_tokens"),
        ("training.scoring.tree_states", "train.pack_tokens"),
    ],
)
def test_running_out_of_memory_gives_advice_and_following_it_loses_nothing(monkeypatch, episodes_played, where, advice):
    run_training(train={"iterations": 1})
    with monkeypatch.context() as patched:
        patched.setattr(f"mage_pipeline.{where}", lambda *_: torch.empty(1 << 58, dtype=torch.uint8))
        with pytest.raises(MageError, match=f"ran out of memory. Lower {advice}"):
            run_training(train={"iterations": 2})
    episodes_played.clear()
    run_training(
        train={"iterations": 2, "pack_tokens": 64, "gradient_checkpointing": True}, rollout={"cache_tokens": 64}
    )
    assert len(episodes_played) == (0 if "train" in advice else 2)
    assert newest_mlflow_run()[1].data.tags["train.pack_tokens"] == "64"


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
    train()
    rollouts = Path("outputs/train/rollouts/000001")
    steps = [ADVANTAGES.read(at / ADVANTAGES.file) for at in (rollouts, rollouts / "peers/1", rollouts / "peers/2")]
    assert [{step.temperature for step in own} for own in steps] == [{0.5}, {1}, {1}]
    assert [own[0].prompt == "Now I play" for own in steps] == [False, False, True]
    states = [member.read_state() for member in Checkpoint(Path("outputs/train/checkpoint")).learners()]
    assert len({str(state.running) for state in states}) == 3

    # Only the published folder is left, as in a fresh clone, and then a selection is cut short.
    shutil.rmtree("outputs/.work")
    write_params(THREE)
    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "gather", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train()
    train()
    train("params.yaml", "unbroken")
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
    [(heir, parent)] = [(number, parent) for number, parent in enumerate(parents) if parent != number]
    assert Checkpoint(Path("outputs/train/checkpoint")).read_state().learner == scores.index(max(scores)) == parent
    arrows = lineage(read_history(Path("outputs/train"))).axes[0].texts
    assert [(arrow.xy, arrow.xyann) for arrow in arrows] == [((2, heir), (2, parent))]
    assert "The population" in Path(command("report").strip()).read_text()
