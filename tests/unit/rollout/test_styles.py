import pytest
from support import TOKENIZER

from mage_pipeline.rollout.styles import Direct, Reasoning, last_tag


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("I think so. <action> Rock </action>", "Rock"),
        ("<action>rock</action> or rather <ACTION>paper</ACTION>", "paper"),
        ("<think><action>rock</action></think><action>paper</action>", "paper"),
        ("It goes in <action> tags: <action>paper</action>", "paper"),
        ("<think><action>rock</action></think>No tag.", None),
        ("<think><action>rock</action> but still thinking", None),
        ("<action>rock", None),
        ("<action> </action>", None),
    ],
)
def test_the_action_is_the_last_tag_after_the_thinking(reply, action):
    assert last_tag(reply, "action") == action


def test_thinking_that_the_chat_format_opened_must_be_closed():
    style = Reasoning(TOKENIZER, thinking=True)
    assert style.read("play", "assistant\n<think>\n", "<action>rock</action>") is None
    assert style.read("play", "assistant\n<think>\n", "hm</think><action>rock</action>") == "rock"


def test_an_action_that_begins_another_can_be_chosen():
    short, long = Direct(TOKENIZER, "").choices(("bet", "bet big"))
    assert long[: len(short)] != short
