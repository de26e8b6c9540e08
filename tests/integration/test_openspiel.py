"""OpenSpiel's games against its own solvers. A process solves each game once, which takes seconds."""

from collections import defaultdict
from random import Random

import pytest
from support import command, make_setup, play

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.core.types import Matchup
from mage_pipeline.envs.registry import opponent_kinds
from mage_pipeline.evaluation.intervals import mean_of

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize("game", ["leduc_poker", "connect_four", "liars_dice", "goofspiel"])
def test_a_game_conforms(game):
    assert command("check-env", game, "--seeds", 4).split().count("ok") == 6


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_poker", "liars_dice(dice_sides=3)"])
def test_no_opponent_reads_the_other_players_card(name):
    setup = make_setup(env={"name": name})
    kinds = {*opponent_kinds(setup.game.environment)} - {"agent", "chat", "switching"}
    assert "cfr" in kinds
    assert not any("mcts" in kind for kind in kinds)
    for kind in kinds:
        moves = defaultdict(set)
        for seed in range(60):
            game = setup.game.start(seed)
            moves[game.state.history()[0]].add(
                tuple(setup.game.opponent(kind, "").act(game, Random(n), []) for n in range(20))
            )
        assert set(map(len, moves.values())) == {1}


@pytest.mark.parametrize(
    ("name", "solver"), [("leduc_poker", "cfr"), ("liars_dice", "cfr"), ("connect_four", "mcts_100")]
)
def test_a_sound_solver_beats_random_play(name, solver):
    setup = make_setup(env={"name": name}, population={"train": [{"name": "random"}], "heldout": []})
    matchups = [Matchup(n, n, "train", "random", n % 2, n, n + 1000) for n in range(20 if "mcts" in solver else 400)]
    played = play(setup, ScriptedPlayer(setup.game.opponent(solver, "")), matchups, 1)
    assert mean_of([episode.reward for episode in played.episodes]).interval().low > 0.2


@pytest.mark.parametrize(("name", "has_success"), [("matrix_pd", False), ("matrix_rps", True)])
def test_a_general_sum_game_has_no_success(name, has_success):
    setup = make_setup(env={"name": name})
    played = play(setup, ScriptedPlayer(setup.game.opponent("random", "")))
    assert {episode.success is not None for episode in played.episodes} == {has_success}
