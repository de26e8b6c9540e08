import pytest
from support import BARGAINING, PlainRun, command, make_experiment, write_params

from mage_pipeline.cli.play import _show

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_person_is_asked_again_until_the_move_is_legal():
    write_params()
    shown = command("play", "--against", "rock_100", typed="lizard\n **Paper** \nrock\nscissors\n")
    assert shown.count("not a legal move") == 1
    assert "Your rewards: +1 +0 -1" in shown


@pytest.mark.parametrize(
    ("game", "moves"),
    [("kuhn_poker", "check\nfold\n"), ("tic_tac_toe", "".join(f"{r},{c}\n" for r in "123" for c in "123"))],
)
def test_any_game_from_either_seat_against_a_secret_opponent(game, moves):
    write_params(population={"train": [{"name": "rock_85"}]})
    arguments = ("play", "--env", game, "--seat", 1, "--episodes", 1, "--seed", 3)
    shown = command(*arguments, typed=moves * 9)
    assert shown == command(*arguments, typed=moves * 9)
    assert "Your rewards: none" not in shown
    assert shown.splitlines()[-1].partition("You played ")[2].split(",")[0] not in "".join(shown.splitlines()[:-1])


def test_a_checkpoint_reflects_between_episodes():
    write_params()
    shown = command("play", "--against", PlainRun(make_experiment()).checkpoint, "--seed", 0, typed="rock\n" * 3)
    assert shown.count("Your opponent reflects:") == 2
    assert "reflects: Note: they like to play" in shown


def test_leaving_early_and_wrong_arguments():
    write_params()
    assert "Your rewards: +1." in command("play", "--against", "rock_100", typed="paper\n")
    assert "no seat 2" in command("play", "--seat", 2, status=2)
    assert "--against: 'rok_85'" in command("play", "--against", "rok_85", status=2)


def test_control_characters_never_reach_the_terminal(capsys):
    _show("a\x1b[2J\r\né")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\né\n"


def test_the_example_reads_an_offer_however_it_is_typed():
    typed = "4 or 5\nI offer $11\nI offer **$6**.\naccept\n"
    shown = command("play", "--env", BARGAINING, "--against", "seller", "--episodes", 1, typed=typed)
    assert shown.count("not a legal move") == 2
    assert "I offered 6. They offered 9. We settled at 9." in shown
