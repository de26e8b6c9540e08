import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from support import PAPER_CREDIT, ROOT

from mage_pipeline.config import CreditConfig
from mage_pipeline.config.params import read_yaml
from mage_pipeline.credit import assign_credit
from mage_pipeline.errors import InputError

CASES = [json.loads(line) for line in (ROOT / "tests/data/credit_cases.jsonl").read_text().splitlines()]
BASELINES = ["paper", "episode_anchor", "matched", "opponent_running", "global"]


def frame(*rows):
    """Each row is (group, trial, episode, anchor, reward). A group's number is also its opponent's."""
    steps = pd.DataFrame(rows, columns=["group", "trial", "episode", "anchor", "reward"])
    return steps.assign(opponent=steps.group.astype(str), phase=np.where(steps.anchor == "note", "reflect", "play"))


def credit(steps, running=None, **settings):
    return assign_credit(steps, CreditConfig(**PAPER_CREDIT | settings), running)


@pytest.mark.parametrize("case", CASES)
def test_matches_the_authors_code(case):
    result = credit(pd.DataFrame(case["steps"]), **case["credit"])
    assert list(result.step_return) == approx(case["step_return"], abs=1e-4)
    assert list(result.advantage) == approx(case["advantage"], abs=1e-4)


def test_trials_may_interleave_under_any_index_and_the_input_is_untouched():
    case = CASES[1]
    steps = pd.DataFrame(case["steps"]).assign(expected=case["advantage"]).sort_values("episode", kind="stable")
    steps.index = [7] * len(steps)
    result = credit(steps, **case["credit"])
    assert list(result.advantage) == approx(list(steps.expected), abs=1e-4)
    assert "advantage" not in steps


# R(0) = 3 and R(1) = 8, with gamma_step 0.5 and gamma_episode 0.25.
TRIAL = frame((0, 0, 0, "a", 1), (0, 0, 0, "b", 2), (0, 0, 1, "note", 0), (0, 0, 1, "a", 0), (0, 0, 1, "b", 8))


@pytest.mark.parametrize(
    ("reward", "returns", "scores"),
    [
        ("differential", [1.8125, 3.625, 2.5, 2.5, 5], [3, 3, 0, 5, 5]),
        ("cumulative", [2.5, 3, 4, 4, 8], [3, 3, 0, 8, 8]),
        ("single", [2, 2, 4, 4, 8], [3, 3, 0, 8, 8]),
        ("final", [1.5, 2, 4, 4, 8], [1.5, 1.5, 0, 8, 8]),
    ],
)
def test_reward_designs(reward, returns, scores):
    result = credit(TRIAL, reward=reward, gamma_step=0.5, gamma_episode=0.25, early_weight=0.5, step_weight=0)
    assert list(result.step_return) == approx(returns)
    assert list(result.advantage) == approx(np.array(scores) - np.mean(scores))


def test_the_papers_discounts_weigh_the_opening_move():
    for rewards, weight in [((1, 0, 0), 1.4), ((0, 1, 0), 0.24), ((0, 0, 1), 0.36)]:
        rows = [(0, trial, n, "a", rewards[n] * trial) for trial in (0, 1) for n in range(3)]
        advantage = credit(frame(*rows)).advantage
        assert advantage[3] - advantage[0] == approx(weight)


# Under `single`, E = G = reward in every row.
BATCH = frame(
    *[(0, 0, 0, "a", 1), (0, 0, 1, "a", 6), (0, 1, 0, "a", 3), (0, 1, 1, "b", 2)],
    *[(0, 2, 0, "c", 8), (0, 2, 1, "a", 4), (1, 0, 0, "a", 11), (1, 1, 0, "a", 13)],
)
GROUP_MEANS = [4] * 6 + [12] * 2
MATCHED_MEANS = [2, 5, 2, 4, 4, 5, 12, 12]


@pytest.mark.parametrize(
    ("baseline", "of_e", "of_g"),
    [
        ("paper", GROUP_MEANS, [3.5, 3.5, 3.5, 2, 8, 3.5, 12, 12]),
        ("episode_anchor", GROUP_MEANS, [2, 5, 2, 2, 8, 5, 12, 12]),
        ("matched", MATCHED_MEANS, MATCHED_MEANS),
        ("opponent_running", GROUP_MEANS, GROUP_MEANS),
        ("global", [6] * 8, [6] * 8),
    ],
)
def test_baselines(baseline, of_e, of_g):
    result = credit(BATCH, reward="single", baseline=baseline, step_weight=0.5)
    assert list(result.advantage) == approx(list((BATCH.reward - of_e) + 0.5 * (BATCH.reward - of_g)))


@pytest.mark.parametrize("anchors", ["abcdefghi", "a" * 9, "a" + "b" * 8])
@pytest.mark.parametrize("baseline", BASELINES)
def test_a_long_episode_counts_once_except_under_the_papers_baseline(baseline, anchors):
    loss = [(0, 1, 0, anchor, 0) for anchor in anchors]
    result = credit(frame((0, 0, 0, "a", 1), *loss), reward="single", baseline=baseline, step_weight=0)
    assert list(result.advantage) == approx([0.9, *[-0.1] * 9] if baseline == "paper" else [0.5, *[-0.5] * 9])


def test_the_grpo_variant_standardises_over_episodes():
    variant = read_yaml(ROOT / "experiments/variants.yaml")["grpo"]
    settings = {key.removeprefix("credit."): value for key, value in variant.items() if key.startswith("credit.")}
    result = credit(frame((0, 0, 0, "a", 1), *[(0, 1, 0, "a", 0)] * 9), **settings)
    assert list(result.advantage) == approx(np.array([0.5, *[-0.5] * 9]) / np.std([1, 0], ddof=1), abs=1e-5)


def test_the_deviation_is_that_of_the_same_set():
    advantage = credit(BATCH, reward="single", divide_by_std=True).advantage
    assert advantage[0] == approx(
        -3 / np.std([1, 6, 3, 2, 8, 4], ddof=1) - 2.5 / np.std([1, 6, 3, 4], ddof=1), abs=1e-5
    )
    assert advantage[3] == approx(-2 / np.std([1, 6, 3, 2, 8, 4], ddof=1), abs=1e-5)


def test_running_statistics_carry_over_through_json():
    running = {}
    credit(frame((0, 0, 0, "a", 0), (0, 1, 0, "a", 2)), running, baseline="opponent_running")
    running = json.loads(json.dumps(running))
    later = frame((0, 0, 0, "a", 10), (0, 1, 0, "a", 12), (1, 0, 0, "a", 5), (1, 1, 0, "a", 7))
    result = credit(later, running, baseline="opponent_running", step_weight=0)
    assert list(result.advantage) == approx([8, 10, -1, 1])
    assert running["episode"]["0"] == approx({"mean": 2, "variance": 2 + 0.9 * 0.1 * 100})


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("baseline", BASELINES)
def test_equal_rewards_give_exact_zeros(baseline, divide):
    rewards = [0.35] * 7 + [0.05 * 7]
    steps = frame(*[(0, trial, 0, "a", reward) for trial, reward in enumerate(rewards)])
    assert list(credit(steps, baseline=baseline, divide_by_std=divide).advantage) == [0] * 8


def test_penalties_fall_on_the_offending_step_alone():
    steps = TRIAL.assign(valid=[True, False, True, True, True], reply_tokens=[50, 10, 75, 10, 300])
    result = credit(steps, length_penalty=2, length_limit=100, step_weight=0)
    clean = credit(TRIAL, step_weight=0)
    penalty = np.array([0, 0.5, 1, 0, 2])
    assert list(clean.step_return - result.step_return) == approx(penalty)
    assert list(clean.advantage - result.advantage) == approx(penalty - penalty.mean())


def test_by_default_a_move_is_set_against_the_same_turn_of_its_group_in_deviations_of_the_batch():
    steps = frame(
        *[(0, 0, 0, "a", 4), (0, 0, 1, "a", 1), (0, 0, 1, "b", 5)],
        *[(0, 1, 0, "c", 0), (0, 1, 1, "d", 0), (0, 1, 1, "e", 2)],
    )
    result, gaps = assign_credit(steps, CreditConfig(early_weight=0.5)), np.array([3, 2, 1.5, -3, -2, -1.5])
    assert list(result.step_return) == [8, 6, 5, 2, 2, 2]
    assert list(result.advantage) == approx(gaps / gaps.std())


def test_a_turn_that_no_peer_reached_is_set_against_their_episode():
    steps = frame((0, 0, 0, "a", 0), (0, 0, 0, "b", 2), (0, 1, 0, "a", -1))
    assert list(assign_credit(steps, CreditConfig(divide_by_std=False)).advantage) == [1.5, 1.5, -1.5]


def test_a_trial_that_stops_at_a_success_keeps_it_for_the_episodes_left_out():
    steps = frame((0, 0, 0, "a", 1), (0, 1, 0, "a", 0), (0, 1, 1, "a", 0), (0, 1, 2, "a", 1))
    assert list(assign_credit(steps, CreditConfig(early_weight=0.25)).step_return) == [1.5, 1, 1, 1]


@pytest.mark.parametrize("scale", [0, 1e-6, 1, 1e6])
def test_by_default_an_invalid_reply_costs_the_same_whatever_the_size_of_rewards(scale):
    steps = frame((0, 0, 0, "a", scale), (0, 1, 0, "a", -scale)).assign(valid=[False, True])
    assert list(assign_credit(steps, CreditConfig()).advantage) == approx([0.5, -1] if scale else [-0.5, 0])


def test_a_users_function_has_the_last_word(in_tmp_path):
    Path("mine.py").write_text(
        "from mage_pipeline.credit import assign_credit\n"
        "def flipped(steps, settings):\n"
        "    return steps.assign(advantage=-assign_credit(steps, settings).advantage).iloc[::-1]\n"
        "def short(steps, settings):\n"
        "    return steps.head(1)\n"
        "def endless(steps, settings):\n"
        "    return steps.assign(advantage=float('inf'))\n"
    )
    assert list(credit(TRIAL, function="mine.py:flipped").advantage) == approx(list(-credit(TRIAL).advantage))
    with pytest.raises(InputError, match="should return the steps"):
        credit(TRIAL, function="mine.py:short")
    with pytest.raises(InputError, match="not finite"):
        credit(TRIAL, function="mine.py:endless")


@pytest.mark.parametrize("baseline", BASELINES)
def test_no_steps_get_no_credit(baseline):
    assert credit(TRIAL.head(0), baseline=baseline).advantage.empty


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (TRIAL.drop(columns="anchor"), "lack the columns anchor"),
        (TRIAL.assign(reward=np.nan), "missing values in reward"),
        (TRIAL.assign(reward=np.inf), "finite"),
        (TRIAL.assign(phase="think"), "'play' or 'reflect'"),
        (TRIAL.assign(reply_tokens=1), "needs credit.length_limit"),
    ],
)
def test_bad_steps_are_refused(steps, message):
    with pytest.raises(InputError, match=message):
        credit(steps, length_penalty=1)


@pytest.mark.parametrize(("reward", "returns"), [("cumulative", [4, 1, 1, 1]), ("differential", [1, -2, 1, 1])])
def test_returns_pass_through_an_episode_that_has_only_its_note(reward, returns):
    rows = [(0, "play", 3.0), (1, "reflect", 0.0), (2, "reflect", 0.0), (2, "play", 1.0)]
    steps = pd.DataFrame(rows, columns=["episode", "phase", "reward"]).assign(group=0, trial=0, opponent="a", anchor="")
    assert list(assign_credit(steps, CreditConfig(reward=reward, gamma_episode=1)).step_return) == returns
