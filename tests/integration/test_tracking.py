"""The record in MLflow: what has finished never changes, wherever the project goes."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import chdir
from pathlib import Path

import httpx
import pytest
from mlflow import MlflowClient
from project import Project
from support import ROOT, PlainRun, command, make_experiment, write_params
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline import Agent
from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.pipeline import records
from mage_pipeline.pipeline.tracking import local_store, mlflow_name, open_store
from mage_pipeline.storage.files import digest_path, write_text
from mage_pipeline.tables import EPISODES

pytestmark = pytest.mark.usefixtures("tracked")


def client(out="outputs"):
    return MlflowClient(*[local_store(Path(out).absolute())] * 2)


def finished():
    runs = client().search_runs(["1"], "attributes.status = 'FINISHED'")
    return {
        run.info.run_id: (run.to_dictionary(), digest_path(Path("outputs/mlartifacts", run.info.run_id)))
        for run in runs
    }


@pytest.mark.usefixtures("connected")
def test_no_later_run_changes_a_finished_one(monkeypatch):
    def interrupt(*_, **__):
        raise RuntimeError("cancelled")

    write_params(trial={"episodes": 1}, population={"heldout": []}, train={"iterations": 2}, evaluate={"trials": 2})
    train()
    evaluate()
    record = finished()
    train()
    evaluate()
    assert (finished(), len(client().search_runs(["1"]))) == (record, 2)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_store(Path("outputs").absolute()))  # As `serve` sets it.
    with monkeypatch.context() as patched, pytest.raises(RuntimeError, match="cancelled"):
        patched.setattr(Learner, "update", interrupt)
        train("params.yaml", "outputs/deployed")
    train("params.yaml", "outputs/deployed", {"train.iterations": 1})
    evaluate(overrides={"evaluate.trials": 4})
    for iterations in (1, 3):
        train(overrides={"train.iterations": iterations})
    assert record.items() <= finished().items()
    [longest] = client().search_runs(["1"], "tags.`train.iterations` = '3'")
    assert sorted(metric.step for metric in client().get_metric_history(longest.info.run_id, "loss")) == [1, 2, 3]


def test_mlflow_gets_params_metrics_and_artifacts(tiny_run):
    store = client(tiny_run)
    evaluation, training = store.search_runs(["1"])
    assert training.data.params["train.learning_rate"] == "0.001"
    assert set(training.data.metrics) >= {
        *("reward/all/episode_1", "reward/rock_85/episode_0", "entropy", "kl", "sampler_mismatch", "invalid_share"),
        *("cut_off_share", "zero_advantage_share", "forfeit_share", "tokens/sampled"),
        *("seconds/play_episode", "seconds/update_policy"),
    }
    assert evaluation.data.tags["mlflow.parentRunId"] == training.info.run_id
    assert len(store.get_metric_history(evaluation.info.run_id, "evaluation/trained/heldout/all/episode_1")) == 1
    for run, path in ((training, "adapter/adapter_model.safetensors"), (evaluation, "evaluation/summary.json")):
        assert path in {file.path for file in store.list_artifacts(run.info.run_id, path.split("/")[0])}


def test_runs_are_named_and_a_sample_of_trials_can_be_read_as_traces(tiny_run):
    evaluation, training = (store := client(tiny_run)).search_runs(["1"])
    assert [run.info.run_name for run in (training, evaluation)] == [
        "train rps, tiny-llama, seed 0",
        "evaluate rps, tiny-llama",
    ]
    traces = store.search_traces(locations=["1"], run_id=evaluation.info.run_id)
    assert len({trace.data.spans[0].name for trace in traces}) == 4
    [trace] = (trace for trace in traces if trace.search_spans(name="against rock_85"))
    rewards = [row.reward for row in EPISODES.read(tiny_run / "evaluation/trials" / EPISODES.file) if row.trial == 0]
    assert trace.search_spans(name="against rock_85")[0].outputs == {"rewards": rewards}
    assert [span.inputs["prompt"].count("I played") for span in trace.search_spans(name="action")] == [0, 1, 2]


def test_the_champion_loads_as_a_model_and_as_an_agent(tiny_run, monkeypatch):
    with open_store(Path("outputs"), "mage") as store, store.track("league", {}) as tracker:
        records.crown(tracker, "mage-rps", "any", tiny_run / "train/checkpoint")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_store(Path("outputs").absolute()))
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/league.md").read_text(), re.DOTALL)[1]
    exec(example, names := {})
    answers = names["model"].predict([names["turn"] | {"recaps": names["turn"]["recaps"] * 2}] * 20)
    assert sum(answer == {"action": "paper", "notes": ["", ""]} for answer in answers) > 15
    assert names["agent"].act("", ["rock"]) == "rock"
    assert not [*Path("outputs").rglob("*.pkl")]
    with pytest.raises(InputError, match="MLflow cannot give models:/mage-rps@nobody"):
        Agent("models:/mage-rps@nobody")


def test_the_champion_is_an_opponent_by_its_name_and_is_known_wherever_it_lies(tiny_run, monkeypatch):
    with open_store(Path("outputs"), "mage") as store, store.track("league", {}) as tracker:
        records.crown(tracker, "mage-rps", "any", folder := tiny_run / "train/checkpoint")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(InputError, match="needs MLFLOW_TRACKING_URI"):
        Agent("models:/mage-rps@champion")
    assert not Path("mlflow.db").exists()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_store(Path("outputs").absolute()))
    named, copy = (
        {"name": name, "kind": "agent", "options": {"checkpoint": checkpoint}}
        for name, checkpoint in (("named", "models:/mage-rps@champion"), ("copy", str(folder)))
    )
    trials = PlainRun(make_experiment(population={"train": [named], "heldout": []})).train().played.trials
    assert {len(trial.opponent.steps) for trial in trials} == {3}
    with pytest.raises(InputError, match="'named'"):
        make_experiment(population={"train": [named], "heldout": [copy]})
    write_params(evaluate={"trials": 4})
    by_name, by_path = (command("eval", "--agent", own["options"]["checkpoint"], "--json") for own in (named, copy))
    assert by_name == by_path


@pytest.mark.extra
def test_mlflow_serves_the_champion_on_loopback(tiny_run):
    with open_store(Path("outputs"), "mage") as store, store.track("league", {}) as tracker:
        records.crown(tracker, "mage-rps", "any", tiny_run / "train/checkpoint")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = re.search(r"mlflow models serve.*", (ROOT / "docs/league.md").read_text())[0].replace("5001", str(port))
    environment = Project(Path.cwd()).env | {"MLFLOW_TRACKING_URI": "sqlite:///outputs/mlflow.db"}
    with subprocess.Popen(line.split(), env=environment, start_new_session=True) as server:
        try:
            turn = {"observation": "", "actions": ["rock"], "recaps": [], "notes": []}
            patient = Retrying(
                retry=retry_if_exception_type(httpx.ConnectError), stop=stop_after_delay(240), wait=wait_fixed(1)
            )
            answer = patient(
                httpx.post,
                f"http://127.0.0.1:{port}/invocations",
                json={"inputs": [turn]},
                trust_env=False,
                timeout=120,
            )
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert answer.json() == {"predictions": [{"action": "rock", "notes": []}]}


def test_a_damaged_store_is_named():
    write_text(Path("outputs/mlflow.db"), "What is left of an earlier database.")
    with pytest.raises(MageError, match=r"mlflow\.db is damaged\. Delete it"):
        crown("outputs", "first")
    Path("outputs/mlflow.db").unlink()
    crown("outputs", "first")


def crown(out, entrant):
    write_text(Path("weights/file.txt"), entrant)
    with open_store(Path(out), "mage") as store, store.track("league", {"mage.night": entrant}) as tracker:
        records.crown(tracker, "mage-rps", entrant, Path("weights"))


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_project_keeps_to_its_own_folder(relocate):
    crown("old café", "first")
    before = digest_path(Path("old café"))
    relocate("old café", "new")
    crown("new", "second")
    assert digest_path(Path("old café")) == before if relocate is shutil.copytree else not Path("old café").exists()
    shutil.rmtree("old café", ignore_errors=True)
    for version, entrant in (("1", "first"), ("2", "second")):
        folder = client("new").get_model_version_download_uri("mage-rps", version).removeprefix("file://")
        assert Path(folder, "file.txt").read_text() == entrant
    assert all(client("new").list_artifacts(run.info.run_id) for run in client("new").search_runs(["1"]))


@pytest.mark.parametrize("store", ["project/outputs", "team"])
def test_another_experiment_in_the_store_keeps_its_artifacts_where_they_are(store, in_tmp_path, monkeypatch):
    crown(store, "first")
    unmounted = (in_tmp_path / "disk/mlartifacts").as_uri()
    run = client(store).create_run(other := client(store).create_experiment("theirs", unmounted)).info
    Path("project").mkdir(exist_ok=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{in_tmp_path / store}/mlflow.db")
    with chdir("project"):
        crown("outputs", "second")
    assert client(store).get_experiment(other).artifact_location == unmounted
    assert client(store).get_run(run.run_id).info.artifact_uri == run.artifact_uri


def test_a_deleted_experiment_gets_the_two_ways_out():
    crown("outputs", "first")
    client().delete_experiment("1")
    with pytest.raises(
        InputError, match=r"tracking\.experiment: .*another name.*experiments restore --experiment-id 1"
    ):
        crown("outputs", "second")


def test_every_opponent_has_a_metric_of_its_own():
    names = ["p>0.5", "p<0.5", "p_0.5", "a b", "a_b", "..", "", "x" * 300, "x" * 301, "y/" * 200, "é", "rock_85"]
    with open_store(Path("outputs"), "mage") as store, store.track("train", {"mage.key": "any"}) as tracker:
        tracker.log_metrics(1, {f"reward/{name}/episode_0": number for number, name in enumerate(names)})
    assert sorted(client().get_run(tracker.run_id).data.metrics.values()) == list(range(len(names)))
    assert mlflow_name("reward/rock_85/episode_0") == "reward/rock_85/episode_0"
