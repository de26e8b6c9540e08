"""The dilemma's rules and generated opponents, and its exact yardsticks against figures from elsewhere."""

import re
from itertools import product
from random import Random

import pytest
from support import alone, evaluated, make_setup

from mage_pipeline.envs.games.dilemma import PrisonersDilemma
from mage_pipeline.envs.games.dilemma.families import (
    Generated,
    Lookups,
    Machines,
    Punishers,
    Tallies,
    of_machine,
    rare_strategies,
)
from mage_pipeline.envs.games.dilemma.library import Axelrod, LibraryPlayer, distinct_strategies, place, read_table
from mage_pipeline.envs.games.dilemma.rules import ACTIONS, BestResponse, Machine
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.bounds import Yardsticks

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def play(moves, opponent, seat=0, rounds=None):
    """`moves` are the seat's letters, or a teacher."""
    game, rng = PrisonersDilemma(PrisonersDilemma.Options(rounds=rounds or len(moves))), Random(0)
    game.reset(0)
    while (mover := game.to_move()) is not None:
        if mover != seat:
            game.step(opponent.act(game, rng, []))
        else:
            game.step(moves.answer(game, opponent, rng, []) if rounds else ACTIONS[moves[len(game.moves[seat])]])
    return game


def dilemma(options=None, **sections):
    return make_setup(env={"name": "prisoners_dilemma", "options": options or {}}, **sections)


def library(*names):
    return [{"name": name, "kind": "axelrod", "options": {"strategy": name}} for name in names]


@pytest.mark.parametrize("seat", [0, 1])
def test_the_score_is_per_round_and_the_record_is_from_the_seats_side(seat):
    game = play("CDDC", Machine(), seat)
    assert game.recap(seat) == "1/4:CC 2/4:DC 3/4:DD 4/4:CD for 9."
    assert game.recap(1 - seat) == "1/4:CC 2/4:CD 3/4:DD 4/4:DC for 9."
    assert game.score(seat) == (3 + 5 + 1 + 0) / 4
    assert game.fact(seat) == "defected 2 times, 2 of them right after my 2."
    assert play("CCCD", Machine(), seat).metrics(seat) == {"cooperation": 0.75, "their_cooperation": 1}


def test_the_second_seat_does_not_see_the_move_that_it_answers():
    game = PrisonersDilemma()
    game.reset(0)
    game.step("defect")
    assert (game.to_move(), game.observe(1), game.moves) == (1, "", ["", ""])


def test_the_training_pool_has_thousands_of_opponents_and_none_of_the_library():
    setup = dilemma(population={"heldout": []})
    families = [setup.game.opponents[entry.name] for entry in setup.pool("train")]
    assert all(isinstance(family, Generated) for family in families)
    assert len({family.pick(seed, 0) for family in families for seed in range(300)}) > 2000
    assert families[-1].pick(5, 0) == families[-1].pick(5, 2)


def test_an_opening_ignores_the_agent_and_patience_runs_out():
    for seed in range(10):
        opener, patient = Machines(opening=1).pick(seed, 0), Machines(patience=1).pick(seed, 0)
        assert play("CC", opener).moves[1] == play("DC", opener).moves[1]
        assert play("CCDC", patient).moves[1] == "CCCD"


def test_a_lookup_answers_the_same_rounds_in_the_same_way():
    rng, tables = Random(0), set()
    for seed in range(20):
        ours, theirs = play(rng.choices("CD", k=200), Lookups(rounds=2).pick(seed, 0)).moves
        table = {(ours[at - 2 : at], theirs[at - 2 : at], theirs[at]) for at in range(2, 200)}
        assert len(table) == len({entry[:2] for entry in table})
        tables.add(frozenset(table))
    assert len(tables) > 10


def test_a_tally_never_turns_on_a_cooperator_and_never_relents_under_defection():
    for seed in range(30):
        tally = Tallies().pick(seed, 0)
        assert "CD" not in play("C" * 20, tally).moves[1]
        assert re.fullmatch("C{0,4}D+", play("D" * 20, tally).moves[1])


def test_a_punisher_serves_its_sentence_and_then_forgives():
    for seed in range(30):
        assert re.fullmatch("C{1,3}D{1,5}C+", play("DDD" + "C" * 12, Punishers().pick(seed, 0)).moves[1])


def test_a_noisy_machine_errs_at_its_rate():
    game = play("C" * 1000, Machine(noise=0.3))
    assert game.metrics(0)["their_cooperation"] == pytest.approx(0.7, abs=0.04)


def test_no_sequence_of_moves_beats_the_teacher():
    for seed in range(20):
        machine = Machines(states=5).pick(seed, 0)
        best = max(play(moves, machine).score(0) for moves in product("CD", repeat=5))
        assert play(BestResponse(), machine, seed % 2, rounds=5).score(seed % 2) == best


def test_a_machine_cannot_go_to_a_state_that_it_lacks():
    with pytest.raises(InputError, match="numbered from 0 to 0"):
        dilemma(population={"train": [{"name": "machine", "options": {"states": [["C", 0, 1]]}}], "heldout": []})


def test_a_machines_moves_are_those_that_it_plays():
    rng = Random(0)
    for seed in range(20):
        machine, ours = Machines(states=5, opening=2).pick(seed, 0), "".join(rng.choices("CD", k=10))
        moves = of_machine(machine.states, 10)
        assert play(ours, machine).moves[1] == "".join(moves[place(ours[:done])] for done in range(10))


@pytest.mark.parametrize(
    "family",
    [
        Machines(states=3),
        Machines(states=2, opening=3),
        Machines(states=2, patience=3),
        Lookups(),
        Tallies(),
        Punishers(),
    ],
    ids=str,
)
def test_a_family_can_draw_its_own_members_and_not_just_any_machine(family):
    for rounds in (4, 10):
        assert all(family.can_draw(of_machine(family.pick(seed, 0).states, rounds)) for seed in range(100))
    strangers = (Machines(states=8, nice=0).pick(seed, 0) for seed in range(50))
    assert sum(family.can_draw(of_machine(stranger.states, 10)) for stranger in strangers) < 25


def test_a_family_that_spares_the_library_draws_again(monkeypatch):
    plain, sparing = Machines(states=2), Machines(states=2, spare_library=True)
    first = of_machine(plain.pick(-1, 0).states, 10)
    monkeypatch.setattr("mage_pipeline.envs.games.dilemma.families.rare_strategies", lambda: {first})
    assert first not in {of_machine(sparing.pick(-seed, 0).states, 10) for seed in range(1, 200)}


@pytest.mark.extra
class TestLibrary:
    def test_no_machine_of_training_or_validation_plays_as_a_held_out_strategy(self):
        setup = dilemma(validation={"every": 1})
        rows = (row for entry in setup.pool("heldout") for row in [read_table()[entry.name]])
        heldout = {"".join("CD"[int(move)] for move in row[0]) for row in rows if (row == row[0]).all()}
        assert (len(setup.pool("heldout")), heldout) == (144, rare_strategies() & heldout)
        families = [setup.game.opponents[e.name] for split in ("train", "validation") for e in setup.pool(split)]
        drawn = (family.pick(seed, 0) for family in families if not family.noise for seed in range(5000, 5500))
        assert not heldout & {of_machine(machine.states, 10) for machine in drawn}

    def test_a_strategy_is_met_by_any_machine_or_family_that_can_play_as_it_does(self):
        def heldout(*train, **options):
            return {entry.name for entry in dilemma(options, population={"train": train}).pool("heldout")}

        everyone, grim = {*distinct_strategies()}, {"states": [["C", 0, 1], ["D", 1, 1]]}
        assert everyone - heldout({"name": "machine", "options": grim}) == {"ForgetfulGrudger"}
        assert everyone == heldout({"name": "machine", "options": grim | {"noise": 0.1}})
        assert "FoolMeOnce" not in heldout({"name": "machine", "options": grim | {"states": [["C", 0, 0]]}}, rounds=2)
        assert "Fortress3" not in heldout({"name": "machines", "options": {"states": {"between": [1, 4]}}})
        assert "Fortress3" in heldout({"name": "machines", "options": {"states": 4, "spare_library": True}})

    def test_the_table_holds_what_the_library_plays(self):
        rng = Random(0)
        for name, defects in read_table().items():
            seed, theirs, own = rng.randrange(len(defects)), "".join(rng.choices("CD", k=10)), ""
            player = LibraryPlayer(name, seed)
            for done in range(10):
                own += player.reply(own, theirs[:done])
            assert own == "".join("CD"[int(defects[seed, place(theirs[:done])])] for done in range(10)), name

    def test_a_strategy_plays_as_in_the_librarys_own_match(self):
        import axelrod

        for name in distinct_strategies()[::4]:
            if not LibraryPlayer(name, 0).is_random:
                players = axelrod.Cycler("CCDCDD"), getattr(axelrod, name)()
                moves = axelrod.Match(players, turns=12, match_attributes={"length": float("inf")}).play()
                ours = play("CCDCDD" * 2, Axelrod(strategy=name)).moves[1]
                assert ours == "".join(str(theirs) for _, theirs in moves), name

    def test_the_yardsticks_of_the_whole_library(self):
        setup = dilemma(population={"train": [{"name": "random"}]})
        [seat, _] = Yardsticks(setup).of_split("heldout")["seats"]
        assert len(setup.pool("heldout")) == 176
        # These were computed by other code, with other seeds for the strategies that play at random.
        figures = [seat[name] for name in ("best_member", "memoryless", "best_response")]
        assert figures == pytest.approx([2.81, 3.03, 3.62], rel=0.01)

    def test_the_yardsticks_follow_the_weights_and_the_rounds(self):
        pool = [
            entry | {"weight": weight} for entry, weight in zip(library("Grudger", "Defector"), (3, 1), strict=True)
        ]
        [seat, _] = Yardsticks(dilemma({"rounds": 3}, population={"train": pool})).of_split("train")["seats"]
        assert seat["best_response_by_opponent"] == pytest.approx({"Grudger": 11 / 3, "Defector": 1})
        assert seat["memoryless"] == pytest.approx((3 * 11 + 2) / 4 / 3)  # One cooperation tells the two apart.
        assert (seat["best_member_name"], seat["best_member"]) == ("Grudger", pytest.approx((3 * 9 + 2) / 4 / 3))

    def test_any_strategy_can_be_named_and_one_that_is_trained_on_is_not_held_out(self):
        setup = dilemma(population={"train": library("titfortat", "DBS")})
        heldout = {entry.options["strategy"] for entry in setup.pool("heldout")}
        assert len(heldout) == 174  # With the tabulated seeds, FirstByFeld is tit for tat too.
        assert not any(read_table()[name].tolist() == read_table()["TitForTat"].tolist() for name in heldout)
        with pytest.raises(InputError, match=r"no strategy 'TitForTot'.*TitForTat"):
            dilemma(population={"train": library("TitForTot")})

    def test_a_strategy_starts_afresh_in_each_episode(self):
        pools = {"train": library("Grudger"), "heldout": [], "guests": library("Bully")}
        summary = evaluated(alone(dilemma(population=pools, evaluate={"trials": 2})), "Bully")
        assert {round(row["reward"], 9) for row in summary["results"]} == {(5 + 1) / 10}
