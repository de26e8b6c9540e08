"""The fractions for Kuhn poker come from a separate enumeration."""

import json
import tracemalloc
from itertools import product
from unittest.mock import Mock

import pytest
from pytest import approx
from support import command, kuhn_pool, make_policy, make_setup, policy_player, puppet_player, write_params

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.core.types import Player
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation import solver
from mage_pipeline.evaluation.bounds import Yardsticks
from mage_pipeline.evaluation.exploitability import exploitability

pytestmark = pytest.mark.usefixtures("in_tmp_path")
KUHN = {"name": "kuhn_poker"}


def bounds(*arguments, **sections):
    write_params(**sections)
    seats = json.loads(command("bounds", "--json", *arguments))["seats"]
    return {name: [seat[name] for seat in seats] for name in seats[0]}


def exactly(*values):
    return approx(list(values), abs=1e-10)


def test_kuhn_with_fresh_cards():
    found = bounds(env=KUHN)
    assert found["seat"] == [0, 1]
    assert found["uniform"] == exactly(-13 / 60, -17 / 60)
    assert found["memoryless"] == exactly(1 / 12, 1 / 6)
    assert found["best_response"] == exactly(17 / 60, 4 / 15)
    first, second = (list(seat.values()) for seat in found["best_response_by_opponent"])
    assert (first, second) == (exactly(1 / 6, 1 / 3, 1 / 3), exactly(1 / 3, 1 / 3, 1 / 6))


@pytest.mark.parametrize(
    ("episodes", "values"),
    [(1, (1 / 12, 1 / 6)), (2, (7 / 36, 19 / 90)), (3, (131 / 540, 7 / 30)), (5, (533 / 1944, 41 / 162))],
)
def test_the_best_possible_last_episode_of_kuhn(episodes, values):
    assert bounds("--episodes", episodes, env=KUHN)["adaptive"] == exactly(*values)


def test_kuhn_under_the_papers_protocol():
    found = bounds(env=KUHN, trial={"redeal": False, "stop_on_success": True, "episodes": 10})
    assert found["winnable"] == exactly(37 / 60, 11 / 20)
    coin_flip = [seat[k - 1] for seat in found["uniform_pass_at_k"] for k in (1, 3, 10)]
    assert coin_flip == approx([0.5042, 0.5987, 0.6166, 0.4167, 0.5167, 0.5497], abs=5e-5)


def test_seeing_more_cards_can_only_help():
    usual = bounds("--heldout", env=KUHN)["adaptive"][0]
    assert bounds("--heldout", env=KUHN | {"options": {"reveal_cards": True}})["adaptive"][0] > usual
    assert bounds(env=KUHN, trial={"redeal": False})["adaptive"][0] > 17 / 60


def test_nothing_beats_the_equilibrium():
    found = bounds(env=KUHN, population={"train": [{"name": "cfr"}]})
    assert found["adaptive"] == approx([-1 / 18, 1 / 18], abs=2e-3)


def test_rock_paper_scissors():
    found = bounds(trial={"episodes": 2})
    assert [found[name][0] for name in ("uniform", "memoryless", "adaptive", "best_response")] == exactly(
        0, 0, 0.85**2, 0.85
    )
    # Six favourites, two favourites at once, and three opponents whose next throw is certain.
    assert bounds("--heldout")["best_response"] == exactly(*[(3 * 0.7 + 3 * 1 + 0.425 + 3 * 1) / 10] * 2)


def test_opponents_that_remember():
    assert bounds(population={"train": [{"name": "cycler"}, {"name": "counter"}]})["adaptive"] == exactly(1, 1)
    # The counter punishes a habit that the other invites, so the best policy without memory is mixed.
    grid = [(r / 200, p / 200, 1 - (r + p) / 200) for r, p in product(range(201), repeat=2) if r + p <= 200]
    best = max((p - s) + (r * s + p * r + s * p) - (r * r + p * p + s * s) for r, p, s in grid) / 2
    found = bounds(population={"train": [{"name": "rock_100"}, {"name": "counter"}]})
    assert found["memoryless"] == approx([best, best], abs=1e-4)


def test_the_table_shows_fractions():
    write_params(env=KUHN)
    table = command("bounds")
    assert all(text in table for text in ("-13/60", "131/540", "37/60"))


def test_what_cannot_be_solved_is_refused(monkeypatch):
    write_params(env={"name": "tic_tac_toe"})
    assert "no exact yardsticks" in command("bounds", status=2)
    write_params(population={"train": [{"name": "chat", "options": {"url": "http://127.0.0.1:1/v1", "model": "m"}}]})
    assert "the odds of 'chat' are unknown" in command("bounds", status=2)
    monkeypatch.setattr(solver, "_MOST_NUMBERS", 100)
    write_params(env=KUHN)
    assert "too varied to solve for 3. Try 2." in command("bounds", status=2)


@pytest.mark.parametrize(("opponents", "episodes", "message"), [(10, 10, "too varied"), (400, 3, "too large")])
def test_what_would_take_gigabytes_is_refused_in_little_memory(opponents, episodes, message):
    setup = make_setup(env=KUHN, population=kuhn_pool(opponents), evaluate={"episodes": episodes})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            Yardsticks(setup).of_split("train")
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "value"), [("random", 11 / 24), ("cfr", 0), ("folder", 1)])
def test_exploitability_is_half_of_nash_conv(name, value):
    setup = make_setup(env=KUHN)
    assert exploitability(setup, ScriptedPlayer(setup.game.opponent(name, ""))) == approx(value, abs=2e-3)


def test_a_direct_models_exploitability_is_exact_and_agrees_with_sampling():
    class Opaque(Player):
        def act(self, turns):
            return agent.act(turns)

    setup = make_setup(env=KUHN, evaluate={"trials": 1500, "top_p": 1})
    agent = policy_player(setup, make_policy())
    exact = exploitability(setup, agent)
    assert exact == approx(exploitability(make_setup(env=KUHN, evaluate={"seed": 1}), agent), abs=1e-6)
    assert exact == approx(exploitability(setup, Opaque()), abs=0.03)


@pytest.mark.parametrize(
    ("say", "value"),
    [(lambda prompt: f"<action>{'fold' if 'fold |' in prompt else 'check'}</action>", 1), (lambda _: "Hm", None)],
)
def test_a_reasoning_models_exploitability_comes_from_its_legal_replies(say, value):
    setup = make_setup(env=KUHN, rollout={"style": "reasoning", "max_reply_tokens": 40}, evaluate={"trials": 2})
    assert exploitability(setup, puppet_player(setup, say)) == approx(value)


def test_copies_on_several_engines_share_the_draws():
    setup = make_setup(env=KUHN, rollout={"style": "reasoning", "max_reply_tokens": 40}, evaluate={"trials": 2})
    says = [Mock(side_effect=lambda p: f"<action>{'fold' if 'fold |' in p else 'check'}</action>") for _ in range(5)]
    assert exploitability(setup, *(puppet_player(setup, say) for say in says)) == approx(1)
    assert [say.call_count for say in says] == [5, 5, 5, 5, 4]
