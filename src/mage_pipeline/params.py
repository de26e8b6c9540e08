"""Params files as text."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mage_pipeline.config import Settings, parse
from mage_pipeline.errors import InputError
from mage_pipeline.files import read_text


def read_params(path: Path) -> Settings:
    try:
        # YAML 1.2, as DVC reads it: 1e-5 is a number, and a repeated key is an error.
        data = YAML(typ="safe", pure=True).load(read_text(path))
    except MarkedYAMLError as error:
        raise InputError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}.") from None
    except YAMLError as error:
        raise InputError(f"{path} is not YAML: {error}") from None
    return parse(Settings, data)


def to_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(data, text)
    return text.getvalue()
