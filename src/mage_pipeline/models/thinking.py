"""How models mark their thinking. A reply is put into one spelling, `<think>`, before it is read."""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
MARKERS = {
    THINK_OPEN: THINK_CLOSE,
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant<|channel|>final<|message|>",
}
"""What opens a thought and what closes it, in each family's chat format."""
_OPENS = re.compile("|".join(map(re.escape, MARKERS)))
_CLOSES = re.compile("|".join([*map(re.escape, MARKERS.values()), r"<\|channel\|>(final|commentary)"]))


def respell_thinking(text: str) -> str:
    return _CLOSES.sub(THINK_CLOSE, _OPENS.sub(THINK_OPEN, text))


def closer_for(prompt: str) -> str:
    """What closes the thought that a chat template has opened at the end of the prompt. It is empty if none is open."""
    end = prompt.rstrip().removesuffix("thought")  # Gemma names the channel after opening it.
    return next((closer for opener, closer in MARKERS.items() if end.endswith(opener)), "")


def spoken(reply: str, is_thinking: bool = False) -> str:
    """What follows the model's last thinking, up to any that it left open. It may begin in a thought."""
    text = respell_thinking(THINK_OPEN + reply if is_thinking else reply)
    return text.rpartition(THINK_CLOSE)[2].partition(THINK_OPEN)[0]
