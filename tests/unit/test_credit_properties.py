"""What must hold for any input. The examples derive from each test's own source, so every run sees the same ones."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from mage_pipeline.config import CreditConfig
from mage_pipeline.credit import assign_credit
from mage_pipeline.envs.reading import read_cell, read_choice
from mage_pipeline.models.tree import PrefixTree, split_into_packs
from mage_pipeline.rollout.styles import last_tag

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
words = st.text("abcdefgh", min_size=1, max_size=5)
action_lists = st.lists(words, min_size=2, max_size=5, unique=True)
chatter = st.text(st.characters(exclude_characters="<"))
dressings = st.sampled_from(["{}", " {} ", "**{}**", "`{}`", '"{}".', "({})", "_{}_!", "\n{}\n"])


@seeded
@given(action_lists, dressings, st.sampled_from([str.lower, str.upper, str.title]), chatter, chatter)
def test_the_last_spoken_action_is_read_however_it_is_dressed(actions, dressing, case, before, after):
    meant, other = actions[:2]
    said = f"<action>{other}</action>{before}<ACTION>{dressing.format(case(meant))}</action>{after}"
    assert read_choice(last_tag(f"<think><action>{other}</action></think>{said}", "action"), actions) == meant
    assert last_tag(f"{before}<think>{said}", "action") is None


@seeded
@given(action_lists, st.sampled_from([" or ", ", ", " ", "/"]))
def test_two_actions_are_none(actions, joint):
    assert read_choice(joint.join(actions[:2]), actions) is None


@seeded
@given(st.text() | st.text("0123456789,() row"), action_lists)
def test_any_text_is_a_legal_action_or_none(text, actions):
    assert read_choice(text, actions) in (None, *actions)
    assert read_cell(text, 3) in (None, *(f"{row},{column}" for row in "123" for column in "123"))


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
    baseline=st.sampled_from(["paper", "episode_anchor", "matched", "opponent_running", "global"]),
    gamma_step=st.floats(0, 1),
    gamma_episode=st.floats(0, 1),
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
@given(batches(), credit_settings.filter(lambda config: config.baseline not in ("global", "matched")))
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
    credited = assign_credit(steps, CreditConfig(gamma_step=1, gamma_episode=1))
    for _, trial in credited.groupby(["group", "trial"]):
        assert trial.step_return.iloc[0] == approx(trial.reward[trial.episode == trial.episode.max()].sum())


sequence_lists = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=30)


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


@seeded
@given(sequence_lists, st.integers(0, 40))
def test_each_prefix_is_one_node_that_sees_exactly_its_own_tokens(sequences, start):
    tree = PrefixTree()
    ends = [tree.add(sequence) for sequence in sequences]
    assert len(tree) == len(prefixes(sequences))
    for sequence, end in zip(sequences, ends, strict=True):
        assert tuple(tree.tokens[node] for node in tree.mask()[end].nonzero()[0]) == sequence
        assert tree.depths[end] == len(sequence) - 1
    assert np.array_equal(tree.mask(start % len(tree)), tree.mask()[start % len(tree) :])


@seeded
@given(sequence_lists, st.integers(1, 100), st.booleans())
def test_packs_hold_every_sequence_once_within_the_budget(sequences, budget, shared):
    def size(members):
        return len(prefixes(members)) if shared else len(members) * max(map(len, members))

    packs = list(split_into_packs(sequences, budget, shared))
    assert sorted(index for pack in packs for index in pack) == list(range(len(sequences)))
    assert len(packs) == 1 or size(sequences) > budget
    for members in ([sequences[index] for index in pack] for pack in packs):
        assert size(members) <= max(budget, *map(len, members))
