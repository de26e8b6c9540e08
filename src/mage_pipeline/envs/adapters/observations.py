"""Another library's observations and renderings, as text."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mage_pipeline.errors import InputError

MOST_NUMBERS = 1024
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white", "red")
"""By the last digit of a terminal's code. Gymnasium calls 8 crimson."""


def without_colours(rendering: str) -> str:
    """A colour often marks the player or the goal, so it becomes a word, as in `[red F]`."""
    opened = re.sub(r"\x1b\[[34]([0-8])(;\d+)*m", lambda code: f"[{_COLOURS[int(code[1])]} ", rendering)
    return re.sub(r"\x1b\[[\d;]*m", "", opened.replace("\x1b[0m", "]")).strip("\n")


def in_words(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    if isinstance(observation, Mapping):
        shown = {key: in_words(value) for key, value in observation.items() if key != "action_mask"}
        return "\n".join(text if len(shown) == 1 else f"{key}: {text}" for key, text in shown.items())
    if isinstance(observation, tuple):
        return ", ".join(map(in_words, observation))
    array = np.asarray(observation)
    if array.dtype.kind not in "biuf" or array.size > MOST_NUMBERS:
        kind = f"{array.size:,} numbers" if array.dtype.kind in "biuf" else f"a {type(observation).__name__}"
        raise InputError(
            f"an observation is {kind}, and at most {MOST_NUMBERS:,} numbers are put into text. "
            "Name a function that describes it in env.options.text."
        )
    if array.size > 8 and np.isin(array, (0, 1)).all():
        return "Ones at " + (" ".join(",".join(map(str, place)) for place in np.argwhere(array)) or "no place")
    return " ".join(f"{number:.10g}" for number in array.astype(float).round(3).ravel())


def find_mask(env: Any, observation: Any, info: Mapping[str, Any]) -> Any:
    """The action mask: in the observation, in the info, or from the method that Stable-Baselines3 asks for."""
    mask = (observation if isinstance(observation, Mapping) else {}).get("action_mask", info.get("action_mask"))
    while mask is None and env is not None:
        mask = env.action_masks() if hasattr(env, "action_masks") else None
        env = getattr(env, "env", None)  # What a wrapper wraps.
    return mask
