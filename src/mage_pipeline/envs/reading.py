"""Actions as models write them. Whatever could mean two things means nothing."""

import re
from collections.abc import Sequence

_DECORATION = re.compile(r"""[*_`~'"()\[\]{}!\u2018\u2019\u201c\u201d\u00ab\u00bb]|\.(?!\d)""")
_CELL = re.compile(r"(?:row\W?\s?)?(\d{1,3})[, ](?:col(?:umn)?\W?\s?)?(\d{1,3})")


def plain(text: str) -> str:
    """Without letter case, quotes, brackets, Markdown emphasis, full stops or spare spaces."""
    return re.sub(" ?, ?", ",", " ".join(_DECORATION.sub(" ", text).casefold().split()))


def read_choice(text: str, actions: Sequence[str]) -> str | None:
    if text.strip() in actions:
        return text.strip()
    wanted = plain(text)
    named = [action for action in actions if wanted and plain(action) == wanted]
    return named[0] if len(named) == 1 else None


def read_cell(text: str, size: int) -> str | None:
    """As `row,column` on a square board, counted from 1."""
    found = _CELL.fullmatch(plain(text))
    numbers = [int(each) for each in found.groups()] if found else [0]
    return ",".join(map(str, numbers)) if all(1 <= each <= size for each in numbers) else None
