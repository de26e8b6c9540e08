"""Python functions that a game offers to the agent, to call before it acts."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from mage_pipeline.envs.guard import Guard, Hang

F = TypeVar("F", bound=Callable[..., Any])
MOST_CHARACTERS = 2000
"""A longer result is cut, and says so."""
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
    return {name: getattr(game, name) for name in tool_names(game.__class__)}


@cache
def tool_names(game: type) -> list[str]:
    return [name for name, member in inspect.getmembers_static(game) if getattr(member, _MARK, False) is True]


_schemas: dict[Any, str] = {}


def as_json(value: Any) -> str:
    """JSON in which words in any script stay words."""
    return _encodable(json.dumps(value, ensure_ascii=False))


def _encodable(text: str) -> str:
    """Half of a surrogate pair could be neither tokenised nor stored."""
    return text.encode(errors="replace").decode()


def describe(function: Any) -> str:
    """The function's schema as JSON, in the form that chat templates take."""
    if (key := getattr(function, "__func__", function)) not in _schemas:  # Each game has bound methods of its own.
        parameters = TypeAdapter(function).json_schema()
        described = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
        _schemas[key] = as_json({"type": "function", "function": described})
    return _schemas[key]


def run_tool(tools: Mapping[str, Any], call: Call, seconds: float) -> Call:
    """The call with its result. Whatever goes wrong becomes a text for the model."""

    def run() -> str:
        try:
            result = TypeAdapter(tools[call.name]).validate_json(call.arguments)
            if inspect.isawaitable(result):  # It gets a thread, since the caller's own may be running a loop.
                with ThreadPoolExecutor(1) as thread:
                    result = thread.submit(asyncio.run, asyncio.wait_for(result, seconds or None)).result()
            return result if isinstance(result, str) else as_json(to_jsonable_python(result, fallback=str))
        except ValidationError as error:
            return "Error: " + " ".join(f"{'.'.join(map(str, own['loc']))}: {own['msg']}." for own in error.errors())
        except Hang:
            return f"Error: no result within {seconds:g} seconds."
        except (Exception, SystemExit) as error:
            return f"Error: {type(error).__name__}: {error}"

    result = Guard(seconds).call(run) if call.name in tools else f"Error: the tools are {', '.join(tools)}."
    result = _encodable(result or "")
    if (cut := len(result) - MOST_CHARACTERS) > 0:
        result = f"{result[:MOST_CHARACTERS]} [Cut here: {cut:,} more characters are left out.]"
    return call._replace(result=result)
