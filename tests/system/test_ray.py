"""A real Ray, which may reach nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import SMALL, merged

from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.tables import ADVANTAGES

pytestmark = pytest.mark.extra
ISOLATED = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
# A plug-in, which workers must load for themselves. It can kill the process that plays it, once.
GAME = """
import os
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.games.kuhn_poker import KuhnPoker

class Broken(Opponent):
    def act(self, game, rng, earlier):
        return "nonsense"

class Game(KuhnPoker):
    opponents = KuhnPoker.opponents | {"broken": Broken}

    def reset(self, seed):
        with open("games.log", "a") as log:
            print(os.getpid(), file=log)
        try:
            os.rename("kill-a-task", "killed-a-task")
        except FileNotFoundError:
            return super().reset(seed)
        os.kill(os.getpid(), 9)
"""
PARAMS = merged(
    SMALL,
    env={"name": "game.py:Game"},
    trial={"episodes": 2},
    population={"heldout": []},
    snapshots={"every": 1, "share": 0.5},
    # Later minibatches would use the sampler's log-probabilities, whose rounding follows how it batched.
    train={"iterations": 2, "learning_rate": 0.01, "minibatches": 1},
    evaluate={"trials": 4},
    league={"trials": 8, "publish_every": 1, "players": ["aggressive", "broken"]},
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    folder, home = tmp_path_factory.mktemp("ray"), tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "game.py").write_text(GAME)
    (folder / "alone.yaml").write_text(json.dumps(merged(PARAMS, league={"folder": "alone/league"})))
    (folder / "ray.yaml").write_text(
        json.dumps(merged(PARAMS, league={"folder": "ray/league"}, ray={"address": "local", "workers": 2}))
    )
    done = subprocess.run(
        [*ISOLATED, sys.executable, Path(__file__).with_name("ray_scenario.py")],
        cwd=folder,
        # Ray lowers its workers' priority, and the other tests would starve them.
        env=os.environ | {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def test_two_workers_give_the_results_of_none(folder):
    for name in ("train/checkpoint", "evaluation/summary.json", "train/rollouts/000002/episodes.parquet"):
        assert digest_path(folder / "ray" / name) == digest_path(folder / "alone" / name)
    alone, shared = (
        ADVANTAGES.read(folder / out / "train/rollouts/000002" / ADVANTAGES.file) for out in ("alone", "ray")
    )
    assert [(step.reply_ids, step.advantage) for step in shared] == [(step.reply_ids, step.advantage) for step in alone]
    assert read_json(folder / "seen.json")["rounds"] == [2] * (3 * (2 + 2) + 2 * 3)  # Three controls write no notes.


def test_workers_keep_their_engines_and_a_lost_one_is_replaced(folder):
    first, second = zip(*read_json(folder / "seen.json")["workers"][:6], strict=True)
    assert second == (second[0],) * 6
    assert first[:4] == (first[0],) * 4
    assert first[3][0] != first[4][0] == first[5][0]


def test_a_lost_task_is_the_only_work_that_is_done_again(folder):
    assert (folder / "killed-a-task").exists()
    games = read_json(folder / "seen.json")["games"]
    assert games["ray"] == games["alone"] + 1  # It died in its first game.


def test_a_worker_passes_on_a_servers_replies_as_they_come(folder):
    order, as_in_a_batch, _ = read_json(folder / "seen.json")["streamed"]
    assert order != sorted(order) == [*range(16)]
    assert as_in_a_batch


def test_a_workers_warning_reaches_the_user(folder):
    assert read_json(folder / "seen.json")["streamed"][2] == "Warning: it died.\n"


def test_a_league_on_two_workers_is_the_league_of_none_and_outlasts_a_broken_entrant(folder):
    alone, shared = (read_json(folder / out / "league/game/table.json") for out in ("alone", "ray"))
    assert (alone["entrants"], alone["payoffs"]) == (shared["entrants"], shared["payoffs"])
    assert len(shared["payoffs"]) == 2 * 6
    assert [row["name"] for row in shared["entrants"] if row["broken"]] == ["broken"]
