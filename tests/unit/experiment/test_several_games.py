"""One agent in several games."""

import json
from collections import Counter
from statistics import fmean

import pytest
from pytest import approx
from support import SMALL, PlainRun, command, make_experiment, taught_in, write_params

from mage_pipeline import Agent
from mage_pipeline.config.params import with_overrides
from mage_pipeline.envs.pools import Overlap
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.evaluate import evaluate_games
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.heldout import unseen_by
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import training_matchups
from mage_pipeline.league.entrants import league_games
from mage_pipeline.league.ledger import Ledger
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.pipeline.workers import Recipe, unpack

pytestmark = pytest.mark.usefixtures("in_tmp_path")
RANDOM = {"train": [{"name": "random"}], "heldout": []}
GAMES = {
    "rps": {"population": RANDOM, "reward_scale": 100},
    "poker": {"name": "kuhn_poker", "population": RANDOM, "seats": [1], "reward_scale": 1},
    "doors": {"weight": 2},
}
STAG_HUNT = {"name": "matrix_game", "options": {"payoffs": "stag_hunt"}, "heldout": True}


def several(games=GAMES, **sections):
    return make_experiment(games=games, **{"trial": {"memory": "history"}, "rollout": {"groups": 8}} | sections)


def test_games_share_the_groups_by_weight_whatever_their_order_and_the_size_of_their_pools():
    games = GAMES | {"rps": {}}
    matchups = training_matchups(several(games, rollout={"groups": 24}), 1)
    assert Counter(matchup.game for matchup in matchups) == {"rps": 24, "kuhn_poker": 24, "doors": 48}
    assert {matchup.seat for matchup in matchups if matchup.opponent == "poker/random"} == {1}
    assert matchups == training_matchups(several(dict(reversed(games.items())), rollout={"groups": 24}), 1)


def test_each_trial_is_played_by_its_own_games_rules_and_prompts_and_logged_apart():
    run = PlainRun(experiment := several()).train()
    for label in GAMES:
        steps = [step for step in run.played.steps if step.opponent.startswith(label)]
        assert {step.prompt.splitlines()[0] for step in steps} == {experiment.setup(label).game.environment.title}
        last = [row.reward for row in run.played.episodes if row.opponent.startswith(label) and row.episode == 2]
        assert run.metrics[f"reward/{label}/all/episode_2"] == approx(fmean(last))
    rps, poker, doors = (run.metrics[f"reward/{label}/all/episode_2"] for label in GAMES)
    assert run.metrics["reward/all/episode_2"] == approx((100 * rps + poker + 2 * doors) / 4)
    assert "actions/rps/rock/episode_0" in run.metrics


@pytest.mark.parametrize("baseline", ["paper", "global", "opponent_running"])
def test_one_games_rewards_never_reach_anothers_credit(baseline):
    def advantages(scale):
        games = GAMES | {"rps": GAMES["rps"] | {"reward_scale": scale}}
        experiment = several(games, credit={"baseline": baseline, "divide_by_std": True}, sampling={"mix_groups": True})
        steps = PlainRun(experiment, f"run{scale}").train().played.steps
        return [step.advantage for step in steps if step.opponent == "poker/random"]

    assert any(usual := advantages(1))
    assert advantages(100) == usual


def test_snapshots_play_in_every_game():
    games = {label: {"population": RANDOM} for label in ("rps", "kuhn_poker")}
    run = PlainRun(several(games, snapshots={"every": 1, "share": 0.5})).train(2)
    met = {f"{label}/{name}" for label in games for name in ("random", "snapshot-1")}
    assert {row.opponent for row in run.played.episodes} == met


def test_the_teacher_teaches_each_game_in_its_own_words():
    experiment = several({"rps": {}, "kuhn_poker": {}}, warmup={"teacher": "best_response"})
    examples = taught_in(experiment, "rps") + taught_in(experiment, "kuhn_poker")
    assert {step.answer for step in examples if step.opponent == "rps/rock_85"} == {"paper"}
    assert {step.prompt.split()[0] for step in examples if step.opponent.startswith("kuhn")} == {"Poker"}


def test_a_held_out_game_reaches_neither_training_nor_the_vocabulary_nor_the_league():
    games, scratch = {"generated": {"name": "matrix_game"}}, {"name": "scratch"}
    plain, judged = (
        several(own, model=scratch) for own in (games, {"stag": STAG_HUNT, "doors": {"heldout": True}} | games)
    )
    assert fingerprint(plain, "train") == fingerprint(judged, "train")
    assert base_model(plain) == base_model(judged)
    assert [setup.label for setup in league_games(judged)] == ["generated"]
    results = {label: summary for label, (summary, *_) in evaluate_games(judged, PlainRun(judged).weights).items()}
    assert {label: {row["split"] for row in own["results"]} for label, own in results.items()} == {
        "generated": {"train"},
        "stag": {"heldout"},
        "doors": {"heldout"},
    }


def test_a_game_that_the_weights_have_met_is_not_held_out():
    run = PlainRun(several({"stag": STAG_HUNT | {"heldout": False}}))
    later = {"rps": {}, "renamed": STAG_HUNT}
    assert [setup.label for setup in unseen_by(run.checkpoint, several(later)).games] == ["rps"]
    with pytest.raises(InputError, match=r"games\.renamed\.population\.heldout: 'generated' was trained on"):
        several(later, train={"init_adapter": str(run.checkpoint)})


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_a_stages_share_of_the_settings_resolves_to_itself(stage):
    inputs = fingerprint(several(GAMES | {"stag": STAG_HUNT}, validation={"every": 2}), stage)
    assert fingerprint(resolve(with_overrides(inputs.params, None)), stage) == inputs


def test_a_worker_rebuilds_every_game_with_the_runs_folders():
    experiment = resolve(several(GAMES | {"stag": STAG_HUNT}).settings, out="elsewhere")
    (first := experiment.games[0]).work.mkdir(parents=True)
    rebuilt = unpack(Recipe.of(experiment))
    assert rebuilt.settings == experiment.settings
    assert {(setup.work, setup.game.data_root) for setup in rebuilt.games} == {(first.work, first.game.data_root)}


def test_leagues_are_kept_apart_by_game_variant_and_label():
    games = {"rps": {}, "generated": {"name": "matrix_game"}, "stag": STAG_HUNT | {"heldout": False}}
    games |= {
        label: {"name": "kuhn_poker", "options": {"reveal_cards": label == "open"}} for label in ("open", "closed")
    }
    names = [Ledger(setup).game for setup in league_games(several(games))]
    assert names == ["rps", "matrix_game_generated", "matrix_game_stag_hunt", "kuhn_poker_open", "kuhn_poker_closed"]


def test_an_agent_is_told_which_game_it_plays():
    checkpoint = PlainRun(several()).checkpoint.folder
    assert Agent(checkpoint, game="poker")._memory.spec.texts["title"].startswith("Poker")
    with pytest.raises(InputError, match="game: should be one of rps, poker, doors"):
        Agent(checkpoint)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"env": {"name": "rps"}}, r"env\.name: with `games`"),
        ({"population": RANDOM}, "population: with `games`"),
        ({"games": {"a/b": {"name": "rps"}}}, "'a/b' cannot be a label"),
        ({"games": {"rps": {}, "RPS": {}}}, "'RPS' cannot be a label"),
        ({"games": {"stag": STAG_HUNT}}, "all are held out"),
        ({"games": {"rsp": {}}}, r"games\.rsp\.name: no environment"),
        ({"games": {"kuhn_poker": {"options": {"reveal": 1}}}}, r"games\.kuhn_poker\.options\.reveal: unknown key"),
        ({"games": {"doors": {"seats": [1]}}}, r"games\.doors\.seats: this game has no seat 1"),
        ({"games": {"rps": {}, "again": {"name": "rps", "heldout": True}}}, r"games\.rps trains on the same game"),
        ({"games": {"rps": {"heldout": True, "population": RANDOM}}}, "lists its opponents under `heldout`"),
    ],
)
def test_a_mistake_is_named_by_its_key(sections, message):
    with pytest.raises(InputError, match=message):
        several(**sections)


def test_the_commands_cover_every_game_or_ask_which():
    write_params(SMALL, games={"rps": None, "stag": STAG_HUNT}, evaluate={"trials": 4})
    assert "population" not in json.loads(command("check", "--json"))
    assert "Reward in stag" in command("eval", "--agent", "random")
    assert "stag: " in command("check-env", "--seeds", 1)
    assert "choose one of the file's games: rps, stag" in command("bounds", status=2)
    assert "opponent known" in command("bounds", "--env", "stag")
    assert "choose A or B" in command("play", "--env", "stag", "--episodes", 1, typed="A\n" * 6)


def test_the_limit_on_evaluation_episodes_is_for_all_games_together():
    games = {f"game{n}": {"name": "rps"} for n in range(3)}
    with pytest.raises(InputError, match="1,170,000 episodes"):
        make_experiment(games=games, evaluate={"trials": 10_000})


def test_comparing_labels_takes_work_in_proportion_to_their_number(monkeypatch):
    def comparisons(labels):
        asked.clear()
        make_experiment(games={f"game{n}": {"name": "rps"} for n in range(labels)})
        return len(asked)

    asked = []
    monkeypatch.setattr(Overlap, "meets", lambda *pair: asked.append(pair))
    assert comparisons(12) == 4 * comparisons(3)
