from collections import Counter
from itertools import permutations
from random import Random

import pyspiel
import pytest
from pytest import approx

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs import Move
from mage_pipeline.envs.adapters.openspiel import solve
from mage_pipeline.envs.games.kuhn_poker import KuhnPoker
from mage_pipeline.envs.games.rps import RockPaperScissors
from mage_pipeline.envs.games.tic_tac_toe import TicTacToe
from mage_pipeline.envs.reading import read_choice
from mage_pipeline.envs.registry import build_opponent, opponent_kinds

GAMES = [RockPaperScissors, KuhnPoker, TicTacToe]
NEED_OPTIONS = ("agent", "chat", "switching")


def opponent(game, name, **options):
    return build_opponent(game, OpponentConfig(name=name, options=options), "test")


def start(game_class, *actions, seed=0):
    game = game_class()
    game.reset(seed)
    for action in actions:
        game.step(action)
    return game


def play_out(game_class, names, seed):
    game, rng, seen = start(game_class, seed=seed), Random(seed), []
    while (seat := game.to_move()) is not None:
        action = opponent(game_class, names[seat]).act(game, rng, [])
        assert action in game.legal_actions()
        assert game.read_action(f" **{action.upper()}** ") == action
        seen.append((game.observe(seat), action))
        game.step(action)
    return game, seen


@pytest.mark.parametrize(
    ("game", "kind"), [(game, kind) for game in GAMES for kind in opponent_kinds(game) if kind not in NEED_OPTIONS]
)
def test_every_opponent_plays_a_legal_repeatable_zero_sum_game_in_both_seats(game, kind):
    for seed in range(6):
        names = (kind, "random") if seed % 2 else ("random", kind)
        ended, seen = play_out(game, names, seed)
        assert seen == play_out(game, names, seed)[1]
        assert ended.score(0) == -ended.score(1)
        for seat in (0, 1):
            assert ("I won" in ended.recap(seat)) == ended.succeeded(seat)
            assert ended.fact(seat).endswith(".")


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("text", ["", "nonsense", "rock or paper", "bet, check", "1,1 or 2,2", "0,1", "-1,1", "4,4"])
def test_unclear_text_is_no_action(game, text):
    assert start(game).read_action(text) is None


@pytest.mark.parametrize(
    ("game", "text", "action"),
    [
        (RockPaperScissors, " **PAPER**. ", "paper"),
        (RockPaperScissors, "\u201cRock\u201d", "rock"),
        (KuhnPoker, "`_Bet_`!", "bet"),
        *((TicTacToe, text, "2,3") for text in ("(2, 3)", "2 3", "**[2 ,3]**", "'2,3'.", "Row: 2, Col: 3")),
        *((TicTacToe, text, None) for text in ("column 2 row 3", "not 2,3", "2.3", "23", "2,3,1")),
    ],
)
def test_replies_are_read_as_models_write_them(game, text, action):
    assert start(game).read_action(text) == action


def test_actions_that_differ_only_in_what_is_ignored_must_be_named_exactly():
    assert [read_choice(text, ["Bb5", "bb5", "e4"]) for text in ("Bb5", "BB5", "E4")] == ["Bb5", None, "e4"]


def test_rps_payoffs_and_hidden_throw():
    for winner, loser in [("paper", "rock"), ("scissors", "paper"), ("rock", "scissors")]:
        assert start(RockPaperScissors, winner, loser).score(0) == 1
        assert start(RockPaperScissors, winner, winner).score(0) == 0
        assert start(RockPaperScissors, winner).observe(1) == start(RockPaperScissors, loser).observe(1)


@pytest.mark.parametrize(
    ("kind", "shares"),
    [("paper_85", (0.05, 0.9, 0.05)), ("rock_100", (1, 0, 0)), ("two_favourites", (0.475, 0.475, 0.05))],
)
def test_rps_favourites(kind, shares):
    player, rng = opponent(RockPaperScissors, kind), Random(0)
    throws = Counter(player.act(start(RockPaperScissors), rng, []) for _ in range(5000))
    assert [throws[throw] / 5000 for throw in ("rock", "paper", "scissors")] == approx(shares, abs=0.02)


@pytest.mark.parametrize(("kind", "throw"), [("cycler", "rock"), ("cycler_backwards", "paper"), ("counter", "paper")])
def test_rps_opponents_that_remember(kind, throw):
    earlier = [[Move(0, "paper"), Move(1, "paper")], [Move(0, "rock"), Move(1, "scissors")]]
    assert opponent(RockPaperScissors, kind).act(start(RockPaperScissors, "rock"), Random(0), earlier) == throw


DEAL_SEEDS = {(game.card(0), game.card(1)): seed for seed in range(60) for game in [start(KuhnPoker, seed=seed)]}


@pytest.mark.parametrize("deal", list(permutations(range(3), 2)))
def test_all_thirty_kuhn_endings_pay_right(deal):
    higher = 1 if deal[0] > deal[1] else -1
    endings = {"check check": higher, "bet call": 2 * higher, "check bet call": 2 * higher}
    for actions, chips in (endings | {"bet fold": 1, "check bet fold": -1}).items():
        game = start(KuhnPoker, *actions.split(), seed=DEAL_SEEDS[deal])
        assert (game.to_move(), game.score(0), game.score(1)) == (None, chips, -chips)


def test_kuhn_shows_the_other_card_only_at_a_showdown():
    def told(deal, *actions, reveal=False):
        game = start(KuhnPoker, *actions, seed=DEAL_SEEDS[deal])
        game.options = KuhnPoker.Options(reveal_cards=reveal)
        return game.observe(0), game.recap(0), game.fact(0)

    assert told((0, 1), "check", "bet", "fold") == told((0, 2), "check", "bet", "fold")
    assert told((0, 1), "bet", "call")[1] == "I have the Jack. I bet. They called. They had the Queen. I lost 2."
    assert "King" in told((0, 2), "bet", "fold", reveal=True)[1]


@pytest.mark.parametrize(("seat", "exact"), [(0, -13 / 60), (1, -17 / 60)])
def test_uniform_play_against_the_papers_kuhn_pool_has_its_exact_value(seat, exact):
    def value(player, seed, actions):
        game = start(KuhnPoker, *actions, seed=seed)
        if game.to_move() is None:
            return game.score(seat)
        options = game.legal_actions() if game.to_move() == seat else [player.act(game, Random(0), [])]
        return sum(value(player, seed, [*actions, action]) for action in options) / len(options)

    pool = [(entry.weight, opponent(KuhnPoker, entry.name)) for entry in KuhnPoker.train_pool]
    assert sum(w * value(player, seed, []) / 6 for w, player in pool for seed in DEAL_SEEDS.values()) == approx(exact)


def test_cfr_samples_an_equilibrium_and_greedy_cfr_does_not():
    assert pyspiel.exploitability(pyspiel.load_game("kuhn_poker"), solve("kuhn_poker", 1000)) < 0.002
    facing_a_bet, rng = start(KuhnPoker, "bet", seed=DEAL_SEEDS[0, 1]), Random(0)
    for kind, share in [("cfr", 1 / 3), ("cfr_greedy", 0)]:
        calls = sum(opponent(KuhnPoker, kind).act(facing_a_bet, rng, []) == "call" for _ in range(2000))
        assert calls / 2000 == approx(share, abs=0.04)


def test_tic_tac_toe_speaks_in_rows_and_columns():
    game = start(TicTacToe, "1,3", "2,1")
    assert game.observe(0) == "I am X.\n. . X\nO . .\n. . ."
    assert [game.read_action(text) for text in ("(2, 3)", "row 2 column 3", "2,1")] == ["2,3", "2,3", None]
    assert start(TicTacToe, "1,1", "2,1", "1,2", "2,2", "1,3").score(0) == 10


def test_a_preference_opponent_takes_its_first_free_cell():
    assert opponent(TicTacToe, "preference_1").act(start(TicTacToe, "2,2", "1,1"), Random(0), []) == "1,3"


def test_mcts_beats_random_play():
    scores = [play_out(TicTacToe, ("mcts_1000", "random"), seed)[0].score(0) for seed in range(20)]
    assert min(scores) >= 0
    assert sum(scores) >= 160
