"""The league's rules, and its flow against a real Prefect server, MLflow store and DVC."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from prefect import get_client
from prefect.artifacts import Artifact
from support import SMALL, PlainRun, command, merged, train_plainly, write_params

from flows.league import league
from flows.train import train
from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.league import entrants, matches, ratings
from mage_pipeline.pipeline.workers import open_workers
from mage_pipeline.pipeline.workspace import Workspace
from mage_pipeline.prompts.styles import Style
from mage_pipeline.report.wording import warnings_of
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import claim, digest_path, read_json
from mage_pipeline.tasks import league as tasks

pytestmark = pytest.mark.usefixtures("connected")
BASE = merged(SMALL, trial={"memory": "history"}, league={"trials": 64})
ADAPTER_WEIGHTS = "adapter_model.safetensors"
REGULARS = {"random", "rock_85", "paper_85", "scissors_85"}
FAULTY = """
from pathlib import Path
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.games.rps import RockPaperScissors

class Faulty(Opponent):
    def act(self, game, rng, earlier):
        return Path("throw.txt").read_text()

class Game(RockPaperScissors):
    opponents = RockPaperScissors.opponents | {"faulty": Faulty}
"""
STALL = """
from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs import Environment, Opponent

class Bidder(Opponent):
    bid: str
    def act(self, game, rng, earlier): return self.bid

class Seller(Opponent):
    def act(self, game, rng, earlier): return "no" if game.said == ["low"] else "yes"

class Stall(Environment):
    rules = title = "Stall."
    agent_seats, opponents, train_pool = (0,), {"bidder": Bidder, "seller": Seller}, [OpponentConfig(name="seller")]
    def reset(self, seed): self.said = []
    def to_move(self): return (0, 1, None)[len(self.said)]
    def legal_actions(self): return ("yes", "no") if self.said else ("low", "fair", "high")
    def step(self, action): self.said.append(action)
    def observe(self, seat): return " ".join(self.said)
    recap = observe
    def score(self, seat):
        return {"low": (3, 1), "fair": (2, 6), "high": (1, 9)}[self.said[0]][seat] if "yes" in self.said else 0
"""


def play_plainly(experiment):
    with tasks.open_nights(experiment, Workspace("outputs")) as nights, open_workers(experiment) as workers:
        for pairing in nights[""].missing():
            nights[""].broken |= tasks.play_match.fn(experiment, "", workers.engines[0], pairing)
        nights[""].conclude()


@pytest.fixture
def night(monkeypatch):
    """Plays one, and returns its table with the pairs `played`. Only one `as_flow` is mirrored, and has a `state`."""
    pairs, real = [], matches.play_match

    def play_match(setup, engine, first, second):
        pairs.append({first.name, second.name})
        return real(setup, engine, first, second)

    def run(game="rps", as_flow=False, **sections):
        pairs.clear()
        write_params(BASE, **sections)
        state = league(return_state=True) if as_flow else play_plainly(load_experiment("params.yaml"))
        if as_flow:
            state.result()
        table = read_json(Path("league", game, "table.json"))
        return table | {"state": state, "played": list(pairs), "by_name": {e["name"]: e for e in table["entrants"]}}

    monkeypatch.setattr(matches, "play_match", play_match)
    return run


@pytest.fixture
def enter(tiny_run):
    """Publishes the tiny run's `checkpoint`, or its untrained `start`, and returns the entrant's name."""

    def publish(which, run="run", **sections):
        write_params(BASE, **sections)
        before = {*Path("league/inbox").glob("*/*/entrant.json")}
        entrants.publish(load_experiment("params.yaml").setup(), Checkpoint(tiny_run / "train" / which), run)
        [record] = {*Path("league/inbox").glob("*/*/entrant.json")} - before
        return read_json(record)["name"]

    return publish


def registry():
    return MlflowClient(*[f"sqlite:///{Path('outputs/mlflow.db').absolute()}"] * 2)


def test_stronger_search_ranks_higher_in_tic_tac_toe(night):
    table = night("tic_tac_toe", env={"name": "tic_tac_toe"}, league={"players": ["mcts_100", "mcts_1000"]})
    strong, weak, random = (table["by_name"][name] for name in ("mcts_1000", "mcts_100", "random"))
    assert strong["rating"] >= weak["rating"] > weak["rating_low"] > random["rating"] == 0
    payoffs = {(row["player"], row["opponent"]): row for row in table["payoffs"]}
    first, second = payoffs["mcts_1000", "random"]["by_seat"]
    assert first > second > 0
    assert payoffs["random", "mcts_1000"]["by_seat"] == [-second, -first]


def test_with_two_roles_nobody_changes_sides_and_a_rating_is_what_the_role_earns(night):
    def publish(name, **sections):
        write_params(BASE, env=env, **sections)
        experiment = load_experiment("params.yaml")
        entrants.publish(experiment.setup(), PlainRun(experiment, name).checkpoint, name)

    Path("stall.py").write_text(STALL)
    env = {"name": "stall.py:Stall"}
    publish("buyer")
    publish("seller", seed=1, trial={"seats": [1]}, population={"train": [{"name": "random"}]})
    guests = [{"name": bid, "kind": "bidder", "options": {"bid": bid}} for bid in ("low", "fair", "high")]
    table = night("stall", env=env, population={"guests": guests})
    rows = table["by_name"]
    assert (warnings_of(table), rows["seller"]["opponent"], rows["seller"]["rating"]) == ([], True, None)
    assert [rows[bid]["rating"] - rows["low"]["rating"] for bid in ("fair", "high")] == pytest.approx([2, 1])
    assert sorted(name[:5] for name, row in rows.items() if row["retired"]) == ["seed1"]
    assert [len(pair - {"seller"}) for pair in table["played"]] == [1] * 5


def test_only_missing_pairings_are_played(night, enter):
    first = night()
    assert (len(first["played"]), {*first["by_name"]}, first["champion"]) == (6, REGULARS, None)
    before = digest_path(Path("league/rps"))
    assert night(train={"learning_rate": 1}, rollout={"groups": 9})["played"] == []
    assert digest_path(Path("league/rps")) == before

    name = enter("start")
    assert sorted(map(sorted, night()["played"])) == sorted(sorted([name, other]) for other in REGULARS)
    assert len(night(league={"trials": 8})["played"]) == 10
    assert night()["played"] == []


def test_the_champion_is_earned_mirrored_and_defended(night, enter, tiny_run, monkeypatch):
    # The seeds follow the weights, which vary with the processor. At the usual level, 1 in 40 would promote an equal.
    monkeypatch.setattr(ratings, "TAIL", 1e-5)
    enter("start", trial={"memory": "none"})
    table = night(as_flow=True)
    assert (table["champion"], table["state"].name) == (None, "Completed")
    assert registry().search_registered_models() == []

    strong = enter("checkpoint")
    table = night(as_flow=True)
    assert table["champion"] == table["entrants"][0]["name"] == strong
    assert [(verdict["incumbent"], verdict["promoted"]) for verdict in table["verdicts"]] == [
        ("random", False),
        ("random", True),
    ]
    assert json.loads(Artifact.get("league-rps").data)[0]["status"] == "champion"
    weights = (tiny_run / "train/checkpoint" / ADAPTER_WEIGHTS).read_bytes()
    version = registry().get_model_version_by_alias("mage-rps", "champion")
    assert Path(download_artifacts(version.source), ADAPTER_WEIGHTS).read_bytes() == weights
    assert "episode 3" in command("eval", "--agent", "league/rps/champion", "--trials", 2)

    enter("checkpoint", rollout={"max_note_chars": 7})  # Its equal.
    assert (night()["champion"], len(night()["verdicts"])) == (strong, 3)

    weak = enter("checkpoint", trial={"memory": "none"})
    table = night(as_flow=True)
    assert (table["champion"], table["regression"]["name"]) == (strong, weak)
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(table["state"].state_details.flow_run_id).state_name == "Regression"
    assert f"Regression: the newest checkpoint, {weak}" in Path("outputs/league/report.html").read_text()
    assert len(registry().search_model_versions()) == 1


def test_a_better_challenger_takes_the_alias(night, enter):
    enter("start")
    night(league={"anchor": "rock_100", "players": []})
    verdicts = Path("league/rps/verdicts.json")
    verdicts.write_text(verdicts.read_text().replace("false", "true"))
    old = night(as_flow=True)["champion"]
    strong = enter("checkpoint")
    table = night(as_flow=True)
    assert (table["champion"], table["verdicts"][-1]["incumbent"]) == (strong, old)
    version = registry().get_model_version_by_alias("mage-rps", "champion")
    assert (version.version, version.tags["entrant"]) == (2, table["by_name"][strong]["id"])


def test_old_checkpoints_retire_but_not_the_champion(night, enter):
    cap = {"max_checkpoints": 1}
    champion = enter("checkpoint")
    night(league=cap)
    old = enter("start")
    night(league=cap)
    new = enter("start", trial={"memory": "none"})
    table = night(league=cap)
    assert {*map(frozenset, table["played"])} == {frozenset([new, other]) for other in (*REGULARS, champion)}
    assert [name for name, row in table["by_name"].items() if row["retired"]] == [old]


def test_a_runs_last_checkpoint_challenges_before_it_retires(night, enter):
    league = {"max_checkpoints": 1}
    early, strong = enter("start", "first"), enter("checkpoint", "first")
    weak = enter("start", "second", trial={"memory": "none"})
    newest = enter("start", "third", trial={"memory": "both"})
    table = night(league=league)
    assert (table["champion"], table["by_name"][early]["retired"]) == (strong, True)
    assert {verdict["challenger"] for verdict in table["verdicts"]} == {strong, weak, newest}
    assert {strong, weak} not in table["played"]  # So the night does not grow with the square of the runs.
    assert night(league=league)["by_name"][weak]["retired"]


def test_checkpoints_meet_with_their_own_memories_and_prompts(night, enter, monkeypatch):
    Path("mine.j2").write_text("Mine {% for past in memory %}{{ past.note }}{% endfor %} I play")
    enter("start", trial={"memory": "reflection"}, prompts={"play": "mine.j2"})
    enter("checkpoint")
    Path("mine.j2").unlink()
    prompts, real = set(), Style.prompt
    monkeypatch.setattr(Style, "prompt", lambda *given: prompts.add((made := real(*given)).text) or made)
    table = night(trial={"memory": "none"}, league={"players": [], "trials": 8})
    assert [row["broken"] for row in table["entrants"]] == [None] * 3
    mine, usual = (
        [prompt for prompt in prompts if prompt.startswith(start) and prompt.endswith("I play")]
        for start in ("Mine", "Rock")
    )
    assert {prompt.count("Note:") for prompt in mine} >= {0, 2}
    assert {(prompt.count("they played"), "Note:" in prompt) for prompt in usual} == {
        (0, False),
        (1, False),
        (2, False),
    }


def test_broken_entrants_do_not_stop_the_night_and_catch_up_once_mended(night, enter, monkeypatch):
    monkeypatch.delenv("NO_SUCH_KEY", raising=False)
    Path("game.py").write_text(FAULTY)
    env = {"name": "game.py:Game"}
    chat = {"name": "chat", "options": {"url": "http://127.0.0.1:1/v1", "model": "m", "api_key_env": "NO_SUCH_KEY"}}
    sections = {"env": env, "population": {"guests": [{"name": "faulty"}, chat]}}
    damaged = enter("start", env=env)
    [weights] = Path("league/inbox/game").glob(f"*/{ADAPTER_WEIGHTS}")
    weights.write_bytes(b"")
    strong = enter("checkpoint", env=env)

    table = night("game", as_flow=True, **sections)
    assert (table["state"].name, table["champion"], len(table["payoffs"])) == ("Incomplete", strong, 2 * 10)
    assert len(table["played"]) == 10 + 3
    for name, reason in {"faulty": "FileNotFoundError", "chat": "NO_SUCH_KEY", damaged: "is damaged"}.items():
        assert reason in table["by_name"][name]["broken"]
        assert table["by_name"][name]["rating"] is None
        assert f"{name} is broken" in table["state"].message

    Path("throw.txt").write_text("rock")
    table = night("game", **sections)
    assert (table["by_name"]["faulty"]["broken"], len(table["payoffs"])) == (None, 2 * 15)


def test_deals_lost_to_a_time_limit_are_counted_and_played_once_it_is_raised(night):
    def deals(timeout):
        table = night("game", env={"name": "game.py:Game", "timeout": timeout}, league={"players": ["faulty"]})
        return len(table["played"]), table["payoffs"][0]["deals"], "Dropped: 1 deals" in " ".join(warnings_of(table))

    hang_once = (
        "if not Path('hung').exists(): Path('hung').touch(); __import__('time').sleep(600)\n        return 'rock'"
    )
    Path("game.py").write_text(FAULTY.replace('return Path("throw.txt").read_text()', hang_once))
    assert [deals(1), deals(1), deals(60), deals(99)] == [(1, 63, True), (0, 63, True), (1, 64, False), (0, 64, False)]


def test_a_league_finds_the_checkpoints_of_a_run_that_is_still_going(night, monkeypatch, prefect_url):
    calls, real = [], Learner.update

    def update(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            environment = os.environ | {"PREFECT_API_URL": prefect_url}
            subprocess.run([sys.executable, "-m", "flows.league"], env=environment, check=True, timeout=300)
        return real(*arguments, **options)

    def iterations(table):
        return sorted(row["name"].split("-")[1] for row in table["entrants"] if row["kind"] == "checkpoint")

    monkeypatch.setattr(Learner, "update", update)
    write_params(BASE, train={"iterations": 5}, league={"publish_every": 2, "trials": 8, "players": []})
    train()
    assert iterations(read_json(Path("league/rps/table.json"))) == ["it2"]
    train()
    assert iterations(night(league={"trials": 8, "players": []})) == ["it2", "it4", "it5"]


def test_without_a_league_a_run_keeps_only_its_newest_copies():
    write_params(BASE, train={"iterations": 4}, league={"publish_every": 1, "max_checkpoints": 2})
    train_plainly()
    assert sorted(read_json(file)["iteration"] for file in Path("league/inbox/rps").glob("*/state.json")) == [3, 4]


def test_two_leagues_never_overlap(night):
    with claim(Path("league/inbox/rps")), pytest.raises(MageError, match="Wait for its league"):
        night()


def test_a_teammate_pulls_the_table_and_the_champion(night, enter, tiny_run, tmp_path_factory, monkeypatch):
    def run(*words):
        subprocess.run(words, check=True, capture_output=True)

    dvc, shared = (sys.executable, "-m", "dvc"), tmp_path_factory.mktemp("shared")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(shared / "site"))
    run("git", "init")
    run(*dvc, "init")
    enter("checkpoint")
    with pytest.raises(MageError, match=r"the night is in league/rps, but: dvc push failed.*remote"):
        night(as_flow=True, league={"push": True})
    assert registry().get_model_version_by_alias("mage-rps", "champion")

    run(*dvc, "remote", "add", "store", str(shared / "remote"))
    table = night(as_flow=True, league={"push": True, "remote": "store"})
    shutil.rmtree("outputs")
    run("git", "add", "--all")
    run("git", "-c", "user.name=test", "-c", "user.email=test", "commit", "--message", "League")
    run("git", "clone", ".", str(shared / "clone"))
    os.chdir(shared / "clone")
    with pytest.raises(InputError, match=r"dvc pull league/rps\.dvc"):
        night()
    run(*dvc, "pull", "--remote", "store", "league/rps.dvc")
    assert (
        Path("league/rps/champion", ADAPTER_WEIGHTS).read_bytes()
        == (tiny_run / "train/checkpoint" / ADAPTER_WEIGHTS).read_bytes()
    )
    again = night()
    assert (again["played"], again["entrants"]) == ([], table["entrants"])
