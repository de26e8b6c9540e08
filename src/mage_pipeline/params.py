"""Params files as text."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mage_pipeline.config import Settings, parse
from mage_pipeline.errors import InputError
from mage_pipeline.files import read_text

Overrides = dict[str, Any] | None
"""Values that replace the file's, by dotted key: `{"train.iterations": 3}`."""


def read_params(path: Path, overrides: Overrides = None) -> Settings:
    return with_overrides(read_yaml(path), overrides)


def read_yaml(path: Path) -> Any:
    try:
        # YAML 1.2, as DVC reads it: 1e-5 is a number, and a repeated key is an error.
        return YAML(typ="safe", pure=True).load(read_text(path))
    except MarkedYAMLError as error:
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}.") from None
    except YAMLError as error:
        raise InputError(f"{path} is not YAML: {error}") from None


def with_overrides(data: Any, overrides: Overrides) -> Settings:
    for key, value in (overrides or {}).items():
        data = _override(data, key.split("."), value, key)
    return parse(Settings, data)


def _override(data: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return value
    if not isinstance(data, dict | None):
        raise InputError(f"{key}: it cannot be overridden, since what holds '{path[0]}' has no keys.")
    data = data or {}
    return data | {path[0]: _override(data.get(path[0]), path[1:], value, key)}


def to_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(data, text)
    return text.getvalue()


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
