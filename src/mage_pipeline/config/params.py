"""Reading and writing params files, and the JSON Schema with which editors complete and check them."""

import ast
import inspect
import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, Event

from mage_pipeline.config import sections
from mage_pipeline.config.recipe import with_recipe
from mage_pipeline.config.sections import Settings
from mage_pipeline.config.validation import Section, parse, respell
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import read_text

Overrides = dict[str, Any] | None
"""Values that replace the file's, by dotted key: `{"train.iterations": 3}`."""


MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 << 10, 20, 50_000


def read_params(path: Path, overrides: Overrides = None) -> Settings:
    data = read_yaml(path)
    if isinstance(data, dict):  # As in a compose file, these hold anchors.
        data = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    return with_overrides(data, overrides)


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_BYTES)
    try:
        _check_extent(YAML(typ="safe", pure=True).parse(text))
        # YAML 1.2, as DVC reads it: 1e-5 is a number, and a repeated key is an error.
        return YAML(typ="safe", pure=True).load(text)
    except DuplicateKeyError as error:  # Its own words repeat the values.
        problem, mark = error.problem.partition(" with value")[0], error.problem_mark
    except MarkedYAMLError as error:
        problem, mark = error.problem, error.problem_mark
        if "character '\\t'" in problem:
            problem = "found a tab, where YAML needs spaces"
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    raise InputError(f"{path}, line {mark.line + 1}: {problem}.")


def _check_extent(events: Iterable[Event]) -> None:
    """Refuse a document that is too deep or too large. A few lines of aliases can stand for billions of values."""
    values, unclosed = 0, []
    deepest = [0]
    """The depth reached in the document, and in each collection that is open."""
    anchored: dict[str, tuple[int, int]] = {}
    """The values and levels that an alias brings."""
    for event in events:
        size, levels = 1, 0
        if isinstance(event, CollectionStartEvent):
            unclosed.append((event.anchor, values))
            deepest.append(0)
            anchored[event.anchor] = (0, MAX_DEPTH)  # Until it closes, an alias to it would nest without end.
        elif isinstance(event, CollectionEndEvent):
            anchor, before = unclosed.pop()
            size, levels = 0, deepest.pop() - len(unclosed)
            anchored[anchor] = (values - before, levels)
        elif isinstance(event, AliasEvent):
            size, levels = anchored.get(event.anchor, (1, 0))
        values, deepest[-1] = values + size, max(deepest[-1], len(unclosed) + levels)
        if deepest[-1] > MAX_DEPTH:
            raise MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=event.start_mark)
        if values > MAX_VALUES:
            raise MarkedYAMLError(problem=f"more than {MAX_VALUES:,} values", problem_mark=event.start_mark)


def with_overrides(data: Any, overrides: Overrides) -> Settings:
    for key, value in (overrides or {}).items():
        data = _override(data, key.split("."), value, key)
    return with_recipe(parse(Settings, data))


def _override(data: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    if not isinstance(data, dict | None):
        raise InputError(f"{key}: it cannot be overridden, since what holds '{path[0]}' has no keys.")
    data = data or {}
    name = respell(path[0], [present for present in data if isinstance(present, str)])
    return data | {name: _override(data.get(name), path[1:], value, key)}


def to_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(data, text)
    return text.getvalue()


def flatten(settings: Mapping[str, Any], prefix: str = "", keep_empty: bool = False) -> Iterator[tuple[str, Any]]:
    """The values of nested settings, each with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and (value or not keep_empty):
            yield from flatten(value, f"{prefix}{key}.", keep_empty)
        else:
            yield f"{prefix}{key}", value


SCHEMA_FILE = "params.schema.json"
MODELINE = f"# yaml-language-server: $schema={SCHEMA_FILE}\n"


def params_schema() -> dict[str, Any]:
    schema = sections.Settings.model_json_schema()
    for name, definition in {"Settings": schema, **schema["$defs"]}.items():
        definition["type"] = ["object", "null"]  # A heading may have nothing under it.
        for key, meaning in meanings(getattr(sections, name)).items():
            if key in definition["properties"]:
                definition["properties"][key]["description"] = meaning
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "patternProperties": {"^x-": {}}}


def meanings(model: type[Section]) -> dict[str, str]:
    """The docstrings of a section's keys. pydantic could read them, but at the start of every command."""
    [definition] = ast.parse(inspect.getsource(model)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
