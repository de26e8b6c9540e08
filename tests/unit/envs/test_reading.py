"""What must hold for any reply. The examples derive from each test's source, so every run sees the same ones."""

from hypothesis import given, settings
from hypothesis import strategies as st

from mage_pipeline.envs.reading import read_cell, read_choice
from mage_pipeline.prompts.styles import last_tag

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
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
