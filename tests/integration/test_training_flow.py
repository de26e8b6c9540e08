"""The training flow, in this process, against a real Prefect server and a real MLflow store."""

import json
import shutil
from contextlib import chdir, contextmanager
from itertools import count
from pathlib import Path
from threading import Barrier

import pytest
import torch
from mlflow import MlflowClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from support import WITH_STATE, command, damage_work, make_policy, merged, train_plainly, truncate, write_params

from flows.train import train
from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import MageError
from mage_pipeline.pipeline.tracking import local_store
from mage_pipeline.pipeline.training_run import TrainingRun
from mage_pipeline.report.page import read_history
from mage_pipeline.scale import resident
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.tables import ADVANTAGES
from mage_pipeline.training import state, trainer

pytestmark = pytest.mark.usefixtures("connected")


def run_training(out="outputs", base=WITH_STATE, **sections):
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
    calls, real, folder = [], Learner.update, tmp_path_factory.mktemp("interrupted")

    def failing(*arguments, **options):
        calls.append(1)
        metrics = real(*arguments, **options)  # The weights in memory have moved, and no checkpoint has them.
        if len(calls) == 3:
            raise RuntimeError("interrupted")
        return metrics

    with working_in(folder, prefect_url), pytest.MonkeyPatch.context() as patched:
        patched.setattr(Learner, "update", failing)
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
        "tasks/assign_credit-*/parts.json",
        "checkpoints/000002/optimizer.safetensors",
    ],
)
def test_damaged_tasks_are_done_again(unbroken, interrupted, pattern, damage):
    damage_work(pattern, damage)
    assert run_training() == unbroken
    assert ADVANTAGES.read(Path("outputs/train/rollouts/000002/advantages.parquet"))


def test_a_fully_tuned_model_resumes_and_is_evaluated(episodes_played):
    full = merged(WITH_STATE, snapshots={"every": 1}, train={"method": "full", "iterations": 2}, evaluate={"trials": 8})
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
    monkeypatch.setattr(trainer, "Remote", lambda *_: resident.Resident(None))
    monkeypatch.setattr(resident, "load_policy", lambda *_: policy)
    base, played, real = merged(WITH_STATE, train={"overlap": True, "iterations": 5}), [], state.sample_population

    calls = count()

    def sample(experiment, checkpoint, iteration):
        played.append((iteration, checkpoint.read_state().iteration))
        if iteration == 2:
            met.wait()
        return real(experiment, checkpoint, iteration)

    def learn(*arguments, real=Learner.update):
        if next(calls) == 0:
            met.wait()  # The first update and the second sampling each wait for the other to have begun.
        return real(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(state, "sample_population", sample)
        patched.setattr(Learner, "update", learn)
        unbroken = run_training("unbroken", base=base)
    assert played == [(1, 0), (2, 0), (3, 1), (4, 2), (5, 3)]
    first, *later = read_history(Path("unbroken/train"))
    assert first["sampler_gap"] < 1e-3
    assert all(row["lag_gap"] > 1e-4 and "sampler_gap" not in row for row in later)

    fail_to_record(monkeypatch, 5, base=base, train={"checkpoint_every": 3})
    assert kept_checkpoints() == [0, 3]
    assert run_training(base=base) == unbroken


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        ("engines.transformers_engine.cached_states", "rollout.cache_tokens"),
        ("models.scoring.tree_states", "train.pack_tokens"),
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


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"learners": {"members": [{}, {"entropy": 0.2}], "select_every": 1, "trials": 6}, "bank": {"size": 9}},
        {"games": {"rps": {}, "kuhn_poker": {}}, "validation": {"every": 1, "trials": 4}, "model": {"name": "scratch"}},
    ],
    ids=["plain", "learners-and-bank", "games-and-validation"],
)
def test_the_flow_gives_the_weights_and_tables_of_plain_iterations(sections):
    run_training(**sections)
    train_plainly("params.yaml", "plain")
    for name in ("checkpoint", "start", "curve.json", "rollouts/000003/advantages.parquet"):
        assert digest_path(Path("outputs/train", name)) == digest_path(Path("plain/train", name))
    start, end = (Checkpoint(Path("plain/train", name)).digest_weights() for name in ("start", "checkpoint"))
    assert start != end
