"""`make run` and DVC, as a user runs them, in a copy of the project."""

import json
import re
import shutil
from pathlib import Path

import psutil
import pytest
from project import Project, iterations_run, stages_run
from support import ROOT, needs_extra

from mage_pipeline.storage.files import read_json
from mage_pipeline.storage.tables import EPISODES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """With no git repository and no server to begin with, in a folder with an awkward name."""
    project = Project(tmp_path_factory.mktemp("first") / "my café").create()
    project.output = project.run()
    return project


@pytest.fixture
def project(first, tmp_path, prefect_url):
    shutil.copytree(first.folder, tmp_path / "copy")
    return Project(tmp_path / "copy", prefect_url)


def test_a_run_shows_progress_results_and_where_things_are(first):
    assert iterations_run(first.output) == list(range(1, 17))
    for text in (
        "s left",
        "Note: they like",
        "before training",
        "after warm-up",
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


def test_a_second_run_does_nothing_and_says_so(project):
    output = project.run()
    assert stages_run(output) == ["resolve"]
    assert "Nothing to do" in output


def test_bad_params_stop_at_once_and_lose_nothing(project, first):
    project.edit(train={"learning_rte": 1})
    output = project.run(status=2)
    assert stages_run(output) == ["resolve"]
    assert "Did you mean 'learning_rate'?" in output
    assert project.checkpoint == first.checkpoint
    project.edit()
    assert "Nothing to do" in project.run()


def test_an_evaluation_setting_does_not_retrain(project):
    project.edit(evaluate={"trials": 6}, population={"heldout": [{"name": "counter"}]})
    assert stages_run(project.run()) == ["resolve", "prepare", "evaluate", "report"]
    last = read_json(project.folder / "outputs/evaluation/summary.json")["results"][-1]
    assert (last["opponent"], last["trials"]) == ("counter", 6)


def test_editing_a_users_game_reruns_the_stages_and_the_tasks_that_used_it(project):
    game = project.folder / "game.py"
    game.write_text((ROOT / "examples/negotiation.py").read_text())
    project.edit(env={"name": "game.py:Negotiation"}, train={"iterations": 1}, warmup={"steps": 0})
    assert iterations_run(project.run("dvc", "repro", "train")) == [1]
    assert stages_run(project.run("dvc", "repro", "train")) == ["resolve"]
    game.write_text(game.read_text().replace("randint(80, 100)", "randint(180, 200)"))
    assert iterations_run(project.run("dvc", "repro", "train")) == [1]
    episodes = EPISODES.read(project.folder / "outputs/train/rollouts/000001" / EPISODES.file)
    assert min(int(re.search(r"limit is (\d+)", each.recap)[1]) for each in episodes) >= 180


def test_the_prepare_stage_builds_a_games_index(project):
    needs_extra("webshop")
    project.edit(env={"name": "webshop"})
    assert stages_run(project.run("dvc", "repro", "prepare")) == ["resolve", "prepare"]
    assert len(list(project.folder.glob("outputs/prepared/data/*/index"))) == 1


def test_metrics_and_plots_show(project):
    assert "heldout.last_episode" in project.run("dvc", "metrics", "show")
    project.run("dvc", "plots", "show")
    page = (project.folder / "dvc_plots/index.html").read_text()
    assert all(text in page for text in ("Reward during training", "train_trained", "reward.png"))


def test_a_clone_pulls_the_run_and_an_experiment_continues_it(project, tmp_path, prefect_url):
    project.run("dvc", "remote", "add", "--default", "store", str(tmp_path / "remote"))
    project.run("dvc", "push")
    project.run("git", "add", "--all")
    project.run("git", "commit", "--message", "Train")
    project.run("git", "clone", ".", str(tmp_path / "clone"))
    clone = Project(tmp_path / "clone", prefect_url)
    clone.run("dvc", "pull")
    assert clone.checkpoint == project.checkpoint
    assert iterations_run(clone.run("dvc", "exp", "run", "-S", "train.iterations=18")) == [17, 18]
    assert len(list((clone.folder / "outputs/train/rollouts").iterdir())) == 18
    assert "outputs/train/metrics.json iteration 16 18 2" in " ".join(clone.run("dvc", "metrics", "diff").split())

    experiment = clone.run("dvc", "exp", "list", "--name-only").strip()
    groups = json.loads(clone.run("mage-pipeline", "compare", "HEAD", experiment, "--json"))["groups"]
    assert [group["settings"] for group in groups] == [{"train.iterations": 16}, {"train.iterations": 18}]
    assert "Error: 'nonsense' is no folder" in clone.run("mage-pipeline", "compare", "nonsense", status=2)


def test_a_league_night_reruns_the_report_alone(project):
    project.edit(league={"trials": 8, "players": []})
    project.run("python", "-m", "flows.league")
    assert stages_run(project.run()) == ["resolve", "report"]
    assert "seed0-it16" in (project.folder / "outputs/report/report.html").read_text()
    status = project.run("git", "status", "--short", "--untracked-files", "league").split()
    assert [word for word in status if "/" in word] == ["league/.gitignore", "league/rps.dvc"]


def test_after_kill_9_of_make_dvc_or_the_trainer_the_adapter_is_the_unbroken_runs(tmp_path, first):
    project = Project(tmp_path / "killed").create()
    done = 0
    for victim in ("make", "dvc", "flows.train"):
        with project.start_training() as process:
            assert project.reached > done
            done = project.reached
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            next(each for each in family if victim in (Path(word).name for word in each.cmdline()[:3])).kill()
            process.communicate(timeout=60)
        assert [
            each for each in psutil.wait_procs(family, timeout=20)[1] if each.status() != psutil.STATUS_ZOMBIE
        ] == []
    assert iterations_run(project.run("dvc", "repro", "train"))[0] > done
    assert project.checkpoint == first.checkpoint


def test_edits_during_a_run_are_neither_mixed_in_nor_missed(tmp_path, first, prefect_url):
    project = Project(tmp_path / "edited", prefect_url).create()
    with project.start_training() as process:
        project.edit(prompt="Now I play", train={"learning_rate": 0.01})
        assert "prompts.play changed during this run" in process.communicate()[0]
    assert project.checkpoint == first.checkpoint

    with project.start_training() as process:
        project.edit(prompt="Now I play")
        assert "edited during this run" in process.communicate()[0]
    assert project.checkpoint != first.checkpoint
    assert "learning_rate: 0.01\n" in (project.folder / "outputs/train/params.yaml").read_text()

    project.edit()
    assert iterations_run(project.run("dvc", "repro", "train")) == []
    assert project.checkpoint == first.checkpoint
