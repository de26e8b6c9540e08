"""Opponents that are drawn, and that switch."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from pytest import approx
from support import command, make_setup, play, write_params

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.envs.base import Uniform
from mage_pipeline.errors import InputError

ANY_THROW = {"favourite": {"one_of": ["rock", "paper", "scissors"]}, "p": 1}


def throws_by_trial(kind, options, episodes=4):
    setup = make_setup(
        population={"train": [{"name": "it", "kind": kind, "options": options}]},
        trial={"episodes": episodes},
        rollout={"groups": 60, "group_size": 2},
    )
    throws = defaultdict(list)
    for episode in play(setup, ScriptedPlayer(Uniform())).episodes:
        throws[episode.group, episode.trial].append(episode.actions[1 - episode.seat])
    return throws


def test_a_drawn_opponent_lasts_a_trial_is_shared_by_its_group_and_differs_between_groups():
    throws = throws_by_trial("biased", ANY_THROW)
    by_group = defaultdict(set)
    for (group, _), thrown in throws.items():
        by_group[group] |= {*thrown}
    assert {len(thrown) for thrown in by_group.values()} == {1}
    counts = Counter(thrown.pop() for thrown in by_group.values())
    assert min(counts[throw] for throw in ANY_THROW["favourite"]["one_of"]) > 10


def test_ranges_reach_inside_lists_and_leave_the_kinds_own_options():
    drawn = {"name": "loose", "kind": "aggressive", "options": {"bet": [{"between": [0.2, 0.6]}, 1, 1]}}
    family = make_setup(env={"name": "kuhn_poker"}, population={"train": [drawn]}).game.opponents["loose"]
    members = [family.pick(seed, 0) for seed in range(300)]
    bluffs = [member.bet[0] for member in members]
    assert (min(bluffs), max(bluffs)) == approx((0.2, 0.6), abs=0.02)
    assert {(member.bet[1:], member.call) for member in members} == {((1, 1), (0, 1, 1))}


def test_a_switching_opponent_changes_once_in_mid_trial():
    options = {"first": "rock_100", "then": {"kind": "biased", "options": ANY_THROW}, "after": 2}
    throws = throws_by_trial("switching", options, episodes=5).values()
    assert {tuple(thrown) for thrown in throws} == {
        ("rock", "rock", *[then] * 3) for then in ("rock", "paper", "scissors")
    }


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
    heldout = {entry["name"] for entry in settings["population"]["heldout"]}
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
        make_setup(population=sections)


def family_of(game, kind, **options):
    pools = {"train": [{"name": "it", "kind": kind, "options": options}], "heldout": []}
    return make_setup(env={"name": game}, population=pools)


def test_a_range_draws_whole_numbers_where_its_option_takes_no_others():
    search = family_of("tic_tac_toe", "mcts", simulations={"between": [5, 8]}).game.opponents["it"]
    assert {search.pick(seed, 0).simulations for seed in range(60)} == {5, 6, 7, 8}
    biased = family_of("rps", "biased", p={"between": [0, 1]}).game.opponents["it"]
    assert len({biased.pick(seed, 0).p for seed in range(60)}) == 60
    with pytest.raises(InputError, match=r"options\.simulations: .*integer"):
        family_of("tic_tac_toe", "mcts", simulations={"between": [5.5, 8]})


def test_a_range_on_a_generated_opponent_draws_one_machine_for_the_whole_trial():
    setup = family_of("prisoners_dilemma", "machines", states={"one_of": [1]}, nice={"between": [0, 0.1]})
    moves = defaultdict(set)
    for episode in play(setup, ScriptedPlayer(Uniform())).episodes:
        moves[episode.group] |= {*episode.actions[1 - episode.seat :: 2]}
    assert [len(own) for own in moves.values()] == [1, 1, 1]
