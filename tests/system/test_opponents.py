"""Opponents that are drawn, that switch, that gain weight, and that are the agent's earlier selves."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from pytest import approx
from support import SMALL, command, make_experiment, merged, play, write_params

from flows.train import train
from mage_pipeline.envs.base import Uniform
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.models import loading
from mage_pipeline.storage.checkpoint import CheckpointState, digest_weights
from mage_pipeline.rollout.matchups import sample_matchups
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.rollout.players import ScriptedPlayer
from mage_pipeline.storage.tables import ADVANTAGES, EPISODES, MATCHUPS

ANY_THROW = {"favourite": {"one_of": ["rock", "paper", "scissors"]}, "p": 1}


def throws_by_trial(kind, options, episodes=4):
    experiment = make_experiment(
        population={"train": [{"name": "it", "kind": kind, "options": options}]},
        trial={"episodes": episodes},
        rollout={"groups": 60, "group_size": 2},
    )
    throws = defaultdict(list)
    for each in play(experiment, ScriptedPlayer(Uniform()))[0]:
        throws[each.group, each.trial].append(each.actions[1 - each.seat])
    return throws


def test_a_drawn_opponent_lasts_a_trial_is_shared_by_its_group_and_differs_between_groups():
    throws = throws_by_trial("biased", ANY_THROW)
    by_group = defaultdict(set)
    for (group, _), thrown in throws.items():
        by_group[group] |= {*thrown}
    assert {len(each) for each in by_group.values()} == {1}
    counts = Counter(each.pop() for each in by_group.values())
    assert min(counts[throw] for throw in ANY_THROW["favourite"]["one_of"]) > 10


def test_ranges_reach_inside_lists_and_leave_the_kinds_own_options():
    drawn = {"name": "loose", "kind": "aggressive", "options": {"bet": [{"between": [0.2, 0.6]}, 1, 1]}}
    family = make_experiment(env={"name": "kuhn_poker"}, population={"train": [drawn]}).opponents["loose"]
    members = [family.pick(seed, 0) for seed in range(300)]
    bluffs = [each.bet[0] for each in members]
    assert (min(bluffs), max(bluffs)) == approx((0.2, 0.6), abs=0.02)
    assert {(each.bet[1:], each.call) for each in members} == {((1, 1), (0, 1, 1))}


def test_a_switching_opponent_changes_once_in_mid_trial():
    options = {"first": "rock_100", "then": {"kind": "biased", "options": ANY_THROW}, "after": 2}
    throws = throws_by_trial("switching", options, episodes=5).values()
    assert {tuple(each) for each in throws} == {("rock", "rock", *[then] * 3) for then in ("rock", "paper", "scissors")}


def test_resolved_settings_keep_ranges_and_strategies(in_tmp_path):
    pool = [
        {"name": "drawn", "kind": "biased", "options": {"p": {"between": [0.8, 0.9]}}},
        {"name": "switching", "options": {"first": "paper_100", "then": "counter"}},
    ]
    write_params(population={"train": pool})
    Path("again.yaml").write_text(resolved := command("check"))
    assert command("check", "again.yaml") == resolved
    settings = json.loads(command("check", "--json"))
    assert settings["population"]["train"][0]["options"] == {"favourite": "rock", "p": {"between": [0.8, 0.9]}}
    heldout = {each["name"] for each in settings["population"]["heldout"]}
    assert "rock_70" in heldout
    assert not heldout & {"paper_100", "counter"}
    assert "FAILED" not in command("check-env", "--seeds", 2)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": [{"name": "biased", "options": {"p": {"between": [0.5, 1.001]}}}]}, r"train\[0\].options.p"),
        ({"train": [{"name": "biased", "options": {"p": {"between": [1, 0]}}}]}, "low, high"),
        ({"train": [{"name": "biased", "options": {"favourite": {"one_of": []}}}]}, "options.favourite"),
        ({"train": [{"name": "biased", "options": {"favourite": {"one_of": ["rock", "papr"]}}}]}, "mean 'paper'"),
        ({"train": [{"name": "switching", "options": {"first": "rock_85"}}]}, "options.then: this key is required"),
        ({"train": [{"name": "switching", "options": {"first": "rock_85", "then": "cycle"}}]}, "options.then.kind"),
        ({"train": [{"name": "snapshot-2", "kind": "random"}]}, "is taken"),
        (
            {
                "train": [{"name": "biased", "options": {"p": {"between": [0.6, 0.8]}}}],
                "heldout": [{"name": "rock_70"}],
            },
            "also in the training pool",
        ),
    ],
)
def test_a_bad_opponent_is_named(sections, message):
    with pytest.raises(InputError, match=message):
        make_experiment(population=sections)


@pytest.mark.parametrize(
    "sections", [{"trial": {"seats": [0]}}, {"env": {"name": "doors"}}, {"train": {"method": "full"}}]
)
def test_snapshots_need_two_trained_seats_and_adapters(sections):
    with pytest.raises(InputError, match=r"snapshots\.every"):
        make_experiment(snapshots={"every": 1}, **sections)


def test_mixed_groups_hold_several_opponents_in_the_same_shares():
    matchups = sample_matchups(make_experiment(sampling={"mix_groups": True}, rollout={"group_size": 12}), 1)
    assert set(Counter(each.opponent for each in matchups).values()) == {12}
    for group in range(3):
        assert len({each.opponent for each in matchups if each.group == group}) > 1
        assert len({(each.seat, each.world_seed) for each in matchups if each.group == group}) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("connected")
@pytest.mark.parametrize(("focus", "share"), [(0, 1 / 2), (3, 4 / 5)])
def test_focus_favours_the_opponent_that_the_agent_does_worst_against(focus, share):
    write_params(
        env={"name": "kuhn_poker"},
        population={"train": [{"name": "folder"}, {"name": "aggressive"}]},
        trial={"episodes": 1},
        sampling={"focus": focus},
        rollout={"groups": 200, "group_size": 2},
        train={"iterations": 2},
    )
    train()
    shares = [
        Counter(each.opponent for each in MATCHUPS.read(file))["aggressive"] / 400
        for file in sorted(Path("outputs/train/rollouts").glob("*/matchups.parquet"))
    ]
    assert shares == approx([0.5, share], abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("connected")
def test_snapshots_join_stay_frozen_remember_their_own_side_and_survive_a_resume(monkeypatch):
    params = merged(
        SMALL,
        env={"name": "kuhn_poker"},
        trial={"memory": "both"},
        snapshots={"every": 1, "keep": 2, "share": 0.5},
        rollout={"groups": 8, "group_size": 2},
        train={"learning_rate": 0.01},
    )
    write_params(params, train={"iterations": 2})
    train()
    second = digest_weights(Path("outputs/train/checkpoint"))

    asked, real = defaultdict(list), ModelPlayer.ask

    def ask(player, phase, asks):
        asked[player.engine.checkpoint.parent.name, player.engine.checkpoint.name] += [each.situation for each in asks]
        return real(player, phase, asks)

    write_params(params, train={"iterations": 3})
    with monkeypatch.context() as patched:
        patched.setattr(ModelPlayer, "ask", ask)
        patched.setattr(loading, "_load_model", None)  # The one that is loaded must serve all.
        train()
    checkpoint, rollouts = Path("outputs/train/checkpoint"), Path("outputs/train/rollouts/000003")
    assert sorted(each.name for each in (checkpoint / "snapshots").iterdir()) == ["000002", "000003"]
    assert digest_weights(checkpoint / "snapshots/000002") == second != digest_weights(checkpoint)
    assert "snapshot-1" not in CheckpointState.read(checkpoint).standing

    met = Counter((each.opponent, each.seat) for each in MATCHUPS.read(rollouts / MATCHUPS.file))
    assert {key: count for key, count in met.items() if "snapshot" in key[0]} == {
        (f"snapshot-{number}", seat): 2 for number in (1, 2) for seat in (0, 1)
    }
    # Only the agent's own steps are trained on.
    steps = ADVANTAGES.read(rollouts / ADVANTAGES.file)
    assert len(steps) == len(asked["checkpoints", "000002"])
    assert read_json(rollouts / "metrics.json")["sampler_mismatch"] < 1e-3

    # A snapshot's record of a hand has the other result, and it has a note of its own.
    memories = [each.memory for each in asked["snapshots", "000002"] if each.episode == 2 and not each.recap]
    assert {len(memory) for memory in memories} == {2}
    assert any(past.note for memory in memories for past in memory)
    first_hands = [
        each for each in EPISODES.read(rollouts / EPISODES.file) if (each.opponent, each.episode) == ("snapshot-2", 0)
    ]
    assert {memory[0].recap.split(". ")[-1] for memory in memories} == {
        f"I {'lost' if each.reward > 0 else 'won'} {abs(each.reward):.0f}." for each in first_hands
    }

    train("params.yaml", "unbroken")
    assert digest_path(checkpoint) == digest_path(Path("unbroken/train/checkpoint"))
