"""`make run` and DVC, as a user runs them, in a copy of the project."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import psutil
import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings
from project import ITERATIONS, Project, iterations_run, stages_run
from support import ROOT

from flows.league import league
from mage_pipeline.storage.files import read_json


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """With no git repository and no server to begin with, in a folder with an awkward name."""
    project = Project(tmp_path_factory.mktemp("first") / "my café").create()
    project.output = project.run()
    return project


@pytest.fixture
def project(first, tmp_path, prefect_url):
    shutil.copytree(first.folder, tmp_path / "copy", symlinks=True)
    return Project(tmp_path / "copy", prefect_url)


def test_a_run_shows_progress_results_and_where_things_are(first):
    assert iterations_run(first.output) == list(range(1, ITERATIONS + 1))
    for text in (
        "s left",
        "Note: they like",
        "before training",
        "after imitation",
        "Held-out",
        "±",
        "outputs/train/checkpoint",
        "memory swapped",
        "outputs/report/report.html",
    ):
        assert text in first.output
    assert read_json(first.folder / "outputs/evaluation/run.json")["mlflow_run"] in first.output
    assert (first.folder / "outputs/report/reward.png").read_bytes().startswith(b"\x89PNG")
    for text in ("Traceback", "Nothing to do", "edited during"):
        assert text not in first.output
    assert not re.search(r"\wWarning: .*", first.output)  # A library's. Ours begin with the bare word.
    assert str(first.folder) not in (first.folder / "dvc.lock").read_text()


def test_after_a_run_only_resolve_is_due_and_bad_params_lose_nothing(project, first):
    assert first.outdated() == project.outdated() == ["resolve"]
    project.edit(train={"learning_rte": 1})
    assert "Did you mean 'learning_rate'?" in project.run("dvc", "repro", status=255)
    assert project.checkpoint == first.checkpoint
    project.edit()
    assert "Nothing to do" in project.run()


@pytest.mark.slow
def test_dvc_notices_an_edit_to_a_prompt_a_games_data_or_the_code(project):
    def retrains(name, addition):
        project.run("dvc", "commit", "--force", "train")
        with (project.folder / name).open("a") as file:
            file.write(addition)
        project.run("dvc", "repro", "resolve")
        return "train" in project.outdated()

    for name in ("src", "flows"):
        shutil.copytree(ROOT / name, project.folder / name)
    project.env["PYTHONPATH"] = str(project.folder / "src")
    (project.folder / "prizes.txt").write_text("")
    (project.folder / "game.py").write_text("open('prizes.txt')\nfrom mage_pipeline.envs.games.rps import *\n")
    project.edit(env={"name": "game.py:RockPaperScissors"})
    project.run("dvc", "repro", "resolve")  # Or the first check would pass for the change of game alone.
    assert retrains("play.j2", " now")
    assert retrains("prizes.txt", "2")
    assert retrains("src/mage_pipeline/core/losses.py", "ROUNDING = 0")
    assert not retrains("src/mage_pipeline/report/progress.py", "WORDING = 0")

    (project.folder / "game.py").unlink()
    project.edit()
    assert stages_run(project.run("dvc", "repro", "resolve")) == ["resolve"]


def test_an_evaluation_setting_does_not_retrain(project):
    project.edit(evaluate={"trials": 6}, population={"heldout": [{"name": "counter"}]})
    assert stages_run(project.run("dvc", "repro", "train")) == ["resolve", "prepare"]
    assert project.outdated() == ["resolve", "evaluate"]


def test_a_league_night_reruns_the_report_alone(project):
    with chdir(project.folder), temporary_settings({PREFECT_API_URL: project.env["PREFECT_API_URL"]}):
        league(overrides={"league.trials": 8, "league.players": []})
    assert stages_run(project.run("dvc", "repro")) == ["resolve", "report"]
    assert "seed0-it10" in (project.folder / "outputs/report/report.html").read_text()
    status = project.run("git", "status", "--short", "--untracked-files", "league").split()
    assert [word for word in status if "/" in word] == ["league/.gitignore", "league/rps.dvc"]


def test_metrics_and_plots_show(project):
    assert "heldout.last_episode" in project.run("dvc", "metrics", "show")
    project.run("dvc", "plots", "show")
    page = (project.folder / "dvc_plots/index.html").read_text()
    assert all(text in page for text in ("Reward during training", "train_trained", "reward.png"))


@pytest.mark.slow
def test_a_clone_pulls_the_run_and_an_experiment_continues_it(project, tmp_path, prefect_url):
    project.run("dvc", "remote", "add", "--default", "store", str(tmp_path / "remote"))
    project.run("dvc", "push")
    project.run("git", "add", "--all")
    project.run("git", "commit", "--message", "Train")
    project.run("git", "clone", ".", str(tmp_path / "clone"))
    clone = Project(tmp_path / "clone", prefect_url)
    clone.run("dvc", "pull")
    assert clone.checkpoint == project.checkpoint
    assert iterations_run(clone.run("dvc", "exp", "run", "-S", "train.iterations=12")) == [11, 12]
    assert len(list((clone.folder / "outputs/train/rollouts").iterdir())) == 12
    assert "outputs/train/metrics.json iteration 10 12 2" in " ".join(clone.run("dvc", "metrics", "diff").split())

    experiment = clone.run("dvc", "exp", "list", "--name-only").strip()
    groups = json.loads(clone.run("mage-pipeline", "compare", "HEAD", experiment, "--json"))["groups"]
    assert [group["settings"] for group in groups] == [{"train.iterations": 10}, {"train.iterations": 12}]
    assert "Error: 'nonsense' is no folder" in clone.run("mage-pipeline", "compare", "nonsense", status=2)


@pytest.mark.slow
def test_after_kill_9_of_make_dvc_or_the_trainer_the_adapter_is_the_unbroken_runs(tmp_path, first, prefect_url):
    project = Project(tmp_path / "killed", prefect_url).create()
    done = 0
    for victim in ("make", "dvc", "flows.train"):
        if victim == "flows.train":  # Its private server must die with it.
            del project.env["PREFECT_API_URL"]
        with project.start_training() as process:
            assert project.reached > done
            done = project.reached
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            next(member for member in family if victim in (Path(word).name for word in member.cmdline()[:3])).kill()
            process.communicate(timeout=60)
        assert [
            member for member in psutil.wait_procs(family, timeout=20)[1] if member.status() != psutil.STATUS_ZOMBIE
        ] == []
    project.env["PREFECT_API_URL"] = prefect_url
    assert iterations_run(project.train_here())[0] > done
    assert project.checkpoint == first.checkpoint
