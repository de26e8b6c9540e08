"""Reading an action from a model's text. A text that could name two actions names none."""

import re
from collections.abc import Sequence

_DECORATION = re.compile(r"""[*_`~'"()\[\]{}!\u2018\u2019\u201c\u201d\u00ab\u00bb]|\.(?!\d)""")
_CELL = re.compile(r"(?:row\W?\s?)?(\d{1,3})[, ](?:col(?:umn)?\W?\s?)?(\d{1,3})")


def plain(text: str) -> str:
    """The text without letter case, quotes, brackets, Markdown emphasis, full stops or spare spaces."""
    return re.sub(" ?, ?", ",", " ".join(_DECORATION.sub(" ", text).casefold().split()))


def read_choice(text: str, actions: Sequence[str]) -> str | None:
    if text.strip() in actions:
        return text.strip()
    wanted = plain(text)
    named = [action for action in actions if wanted and plain(action) == wanted]
    return named[0] if len(named) == 1 else None


def read_cell(text: str, size: int) -> str | None:
    """The cell of a square board that the text names, as `row,column` counted from 1."""
    found = _CELL.fullmatch(plain(text))
    numbers = [int(digits) for digits in found.groups()] if found else [0]
    return ",".join(map(str, numbers)) if all(1 <= number <= size for number in numbers) else None
