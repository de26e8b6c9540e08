"""The JSON Schema of a params file, with which editors complete and check it."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from mage_pipeline.config import sections
from mage_pipeline.config.validation import Section

FILE = "params.schema.json"
MODELINE = f"# yaml-language-server: $schema={FILE}\n"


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
