import pytest
from support import TOKENIZER, make_setup

from mage_pipeline.models import tiny
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.prompts.styles import Direct, Prompt, Reasoning, last_tag

SPEC = make_setup().spec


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
    style = Reasoning(SPEC, TOKENIZER)
    assert style.read("play", "assistant\n<think>\n", "<action>rock</action>") is None
    assert style.read("play", "assistant\n<think>\n", "hm</think><action>rock</action>") == "rock"


def test_an_action_that_begins_another_can_be_chosen():
    short, long = Direct(SPEC, TOKENIZER).choices(("bet", "bet big"))
    assert long[: len(short)] != short


@pytest.mark.parametrize(
    ("opener", "closer", "control"),
    [
        ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"]),
        ("<|channel>thought\n", "<channel|>", ["<|channel>", "<channel|>"]),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
        ),
        ("<seed:think>", "</seed:think>", []),
    ],
)
def test_other_families_thinking_is_read_and_taught_in_their_own_marks(opener, closer, control):
    def read(prompt, reply):
        return style.read("play", prompt, tokenizer.decode(backend.encode(reply)))

    (backend := tiny.build_tokenizer()).add_special_tokens({"additional_special_tokens": control})
    style = Reasoning(SPEC, tokenizer := Tokenizer(backend))
    draft, final = "Perhaps <action>rock</action>, or", "<action>paper</action>"
    assert (read("", opener + draft), read(opener, draft), read("", opener + draft + closer)) == (None, None, None)
    assert read("", opener + draft + closer + final) == read(opener, draft + closer + final) == "paper"
    assert not any(token in tokenizer.decode(backend.encode(opener + closer)) for token in control)
    assert closer in backend.decode(style.write("play", Prompt(opener), "rock", "Hm."))
