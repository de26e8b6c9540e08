"""OpenSpiel's games, played through the generic adapter."""

import pytest
from support import make_setup

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def after(name, *moves):
    game = make_setup(env={"name": name}).game.start(0)
    for move in moves:
        game.step(move if isinstance(move, str) else game.action_name(move))
    return game


@pytest.mark.parametrize("name", ["phantom_ttt", "dark_hex", "dark_hex(board_size=4)", "misere(game=dark_hex())"])
def test_a_hidden_attempt_of_the_opponent_leaves_no_trace(name):
    assert after(name, 0, 4).observe(0) == after(name, 0, 0, 4).observe(0) != after(name, 1, 4).observe(0)


def test_a_general_sum_game_gives_no_verdict_and_a_zero_sum_one_does():
    game = after("matrix_pd", "Cooperate", "Defect")
    assert [game.fact(seat) for seat in (0, 1)] == ["I scored 0.", "I scored 10."]
    assert (game.recap(0).splitlines()[-1], game.succeeded(0), game.succeeded(1)) == ("My score was 0.", False, True)
    assert after("matrix_rps", "Rock", "Paper").recap(0).endswith("I lost. My score was -1.")


def test_players_who_share_a_score_succeed_together():
    assert [after("matrix_coordination", 0, second).succeeded(0) for second in (0, 1)] == [True, False]


def test_a_game_that_wraps_another_is_played():
    game = after("repeated_game(stage_game=matrix_pd(),num_repetitions=2)", 0, 0, 0, 0)
    assert (game.to_move(), game.score(0)) == (None, 10)
