"""The forms that a note can take: the built-in ones, and what a user's own must look like."""

import re
from collections.abc import Mapping
from typing import Any

Fields = dict[str, tuple[str, ...]]
"""A form's labels in order, each with its choices, or with none for a free sentence."""

REVIEW: Fields = {
    "Outcome": ("won", "drew", "lost"),
    "Opponent": (),
    "Error": ("none", "bad luck", "wrong move", "misread opponent", "too little probing"),
    "Plan": (),
}
WORDS: Fields = {
    "Colour": ("black", "blue", "brown", "green", "grey", "pink", "red", "white"),
    "Animal": ("bear", "crow", "deer", "fox", "frog", "owl", "seal", "wolf"),
    "Tree": ("ash", "birch", "elm", "fir", "maple", "oak", "pine", "yew"),
}
"""They mean nothing in any game, until RL gives them meanings."""

_MOST_FIELDS, _MOST_CHOICES = 16, 256


def read_fields(form: Any) -> Fields:
    """The fields as a params file or a game gives them. A fault is a ValueError."""
    if not isinstance(form, Mapping) or not 0 < len(form) <= _MOST_FIELDS:
        raise ValueError(f"should have 1 to {_MOST_FIELDS} labels, each with a list of choices, not {form!r:.80}.")
    for label in form:
        if not re.fullmatch(r"\w[\w -]{0,39}", str(label)):
            raise ValueError(f"{label!r:.80} cannot be a label. Use up to 40 letters, digits and spaces.")
    return {str(label): _read_choices(label, [] if choices is None else choices) for label, choices in form.items()}


def _read_choices(label: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, list | tuple) or not all(isinstance(choice, str | int | float) for choice in given):
        raise ValueError(f"{label} should have a list of choices, or nothing for a free sentence, not {given!r:.80}.")
    choices = tuple(str(choice).strip() for choice in given)
    if len({*choices}) < len(choices) or len(choices) > _MOST_CHOICES or any(len(c.splitlines()) != 1 for c in choices):
        raise ValueError(f"{label} should have at most {_MOST_CHOICES} choices, all different and each of one line.")
    return choices


def describe(fields: Fields) -> str:
    """The form as a prompt shows it."""
    return "\n".join(f"{label}: {' | '.join(choices) or 'one sentence'}" for label, choices in fields.items())
