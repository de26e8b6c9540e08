"""Rewrites the tables of params.md from the models. A comment above each table names its sections."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from mage_pipeline.config import Section, Settings
from mage_pipeline.config.params import meanings

PAGE = Path(__file__).with_suffix(".md")
_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def with_tables(page: str) -> str:
    return re.sub(r"(<!-- keys: (.*) -->\n)(\|.*\n)*", lambda found: found[1] + _table(found[2].split()), page)


def _table(names: list[str]) -> str:
    rows = [["key", "default", "takes", "meaning"], ["---"] * 4]
    for name in names:
        section = getattr(Settings(), name)
        is_section = isinstance(section, Section)
        rows += _rows(type(section), f"{name}.") if is_section else [next(_rows(Settings, "", name))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _rows(model: type[Section], prefix: str, only: str | None = None) -> Iterator[list[str]]:
    defaults, meaning_of = model().model_dump(mode="json", exclude_none=True), meanings(model)
    for name, field in model.model_fields.items():
        if only in (None, name):
            yield [f"`{prefix}{name}`", _default(defaults.get(name)), _takes(field), meaning_of.get(name, "")]


def _default(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_default, value))
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, dict):
        return "one" if value else ""
    return "" if value is None else str(value).lower().removesuffix(".0")


def _takes(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(map(_default, get_args(field.annotation)))
    kind = next((option for option in get_args(field.annotation) if option is not type(None)), None)
    if tuple in (get_origin(field.annotation), get_origin(kind)):
        return "a list"
    limits = [*field.metadata, *get_args(kind)]
    return ", ".join(
        f"{sign} {getattr(limit, name)}" for limit in limits for name, sign in _SIGNS.items() if hasattr(limit, name)
    )


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
