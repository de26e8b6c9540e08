"""Python functions that a game offers to the agent, to call before it acts."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from mage_pipeline.envs.guard import Guard, Hang
from mage_pipeline.log import printable

F = TypeVar("F", bound=Callable[..., Any])
MOST_CHARACTERS = 2000
"""A longer result is cut."""
_MARK = "mage_tool"


def tool(method: F) -> F:
    """Offer a method of a game as a tool. Its docstring and the types of its arguments are what the model is told."""
    setattr(method, _MARK, True)
    return method


class Call(NamedTuple):
    name: str
    arguments: str
    """As JSON."""
    thought: str = ""
    """What the model wrote before the call."""
    result: str = ""


def tools_of(game: Any) -> dict[str, Callable[..., Any]]:
    return {name: getattr(game, name) for name in _names(game.__class__)}


@cache
def _names(game: type) -> list[str]:
    return [name for name, member in inspect.getmembers_static(game) if getattr(member, _MARK, False) is True]


_schemas: dict[Any, str] = {}


def describe(function: Any) -> str:
    """The function's schema as JSON, in the form that chat templates take."""
    if (key := getattr(function, "__func__", function)) not in _schemas:  # Each game has bound methods of its own.
        parameters = TypeAdapter(function).json_schema()
        described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
        _schemas[key] = json.dumps({"type": "function", "function": described})
    return _schemas[key]


def run_tool(tools: Mapping[str, Any], call: Call, seconds: float) -> Call:
    """The call with its result. Whatever goes wrong becomes a text for the model."""

    def run() -> str:
        try:
            result = TypeAdapter(tools[call.name]).validate_json(call.arguments)
            return result if isinstance(result, str) else json.dumps(result, default=str)
        except ValidationError as error:
            return "Error: " + " ".join(f"{'.'.join(map(str, own['loc']))}: {own['msg']}." for own in error.errors())
        except Hang:
            return f"Error: no result within {seconds:g} seconds."
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"

    result = Guard(seconds).call(run) if call.name in tools else f"Error: the tools are {', '.join(tools)}."
    return call._replace(result=printable(result or "")[:MOST_CHARACTERS])
