"""What must hold for any batch. The examples derive from each test's source, so every run sees the same ones."""

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from mage_pipeline.config import CreditConfig
from mage_pipeline.credit import assign_credit

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


@st.composite
def batches(draw):
    rows, turns = [], st.lists(st.tuples(st.sampled_from("ab"), st.integers(-3, 3)), min_size=1, max_size=3)
    for group in range(draw(st.integers(1, 2))):
        for trial in range(draw(st.integers(2, 3))):
            for episode in range(draw(st.integers(1, 3))):
                place = (group, trial, str(group), episode)
                rows += [(*place, "reflect", "note", 0)] * (episode > 0)
                rows += [(*place, "play", anchor, reward) for anchor, reward in draw(turns)]
    return pd.DataFrame(rows, columns=["group", "trial", "opponent", "episode", "phase", "anchor", "reward"])


credit_settings = st.builds(
    CreditConfig,
    reward=st.sampled_from(["differential", "cumulative", "single", "final"]),
    baseline=st.sampled_from(["turn", "paper", "episode_anchor", "matched", "opponent_running", "global"]),
    gamma_step=st.floats(0, 1),
    gamma_episode=st.floats(0, 1),
    divide_by_std=st.just(False),
)


def advantages(steps, config):
    return assign_credit(steps, config).advantage.sort_index().to_numpy()


@seeded
@given(batches(), credit_settings)
def test_credit_scales_with_the_rewards_and_ignores_the_order_of_trials(steps, config):
    plain = advantages(steps, config)
    assert advantages(steps.assign(reward=steps.reward * 7), config) == approx(plain * 7, abs=1e-8)
    assert advantages(steps.sort_values("trial", ascending=False, kind="stable"), config) == approx(plain, abs=1e-8)


@seeded
@given(batches(), credit_settings.filter(lambda config: config.baseline not in ("global", "matched", "turn")))
def test_a_groups_advantages_sum_to_zero_and_owe_nothing_to_other_opponents(steps, config):
    plain, first = advantages(steps, config), steps.group == 0
    turns = steps.groupby(["group", "trial", "episode", "phase"]).reward.transform("size")
    if config.baseline == "paper":
        assert plain[first].sum() == approx(0, abs=1e-8)
    else:  # The steps of an episode share one vote. A step's return has sets of its own under `episode_anchor`.
        voted = config.model_copy(update={"step_weight": config.baseline == "opponent_running"})
        assert (advantages(steps, voted) / turns)[first].sum() == approx(0, abs=1e-8)
    assert advantages(steps[first], config) == approx(plain[first], abs=1e-8)


@seeded
@given(batches())
def test_undiscounted_differential_credit_for_the_opening_move_is_the_last_episodes_reward(steps):
    credited = assign_credit(steps, CreditConfig(reward="differential"))
    for _, trial in credited.groupby(["group", "trial"]):
        assert trial.step_return.iloc[0] == approx(trial.reward[trial.episode == trial.episode.max()].sum())


@seeded
@given(batches(), st.sampled_from([0.001, 1000]))
def test_by_default_the_size_of_rewards_does_not_matter(steps, scale):
    scaled = steps.assign(reward=steps.reward * scale)
    assert advantages(scaled, CreditConfig()) == approx(advantages(steps, CreditConfig()), abs=1e-6)
