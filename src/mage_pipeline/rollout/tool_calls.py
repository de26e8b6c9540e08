"""Tool calls in text: telling a model of its tools and their results, and reading its calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import TemplateError

from mage_pipeline.envs.tools import Call, as_json
from mage_pipeline.models.thinking import THINK_CLOSE, THINK_OPEN, respell_thinking, spoken
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.rollout.prompts import Situation

_START = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"')
_MARKUP = re.compile(r"(<[^<>]*>|\[[A-Z_]*\]?|```\w*|\s)*$")
_ACTION = re.compile("<action>.*?</action>", re.IGNORECASE | re.DOTALL)
_SPENT = " That was your last call before you act."


def read_call(reply: str, is_thinking: bool = False) -> Call | None:
    """The first JSON object with a name and arguments outside the thinking and the action, in whatever markup."""
    said = _ACTION.sub("", spoken(reply, is_thinking))
    for start in _START.finditer(said):
        with suppress(ValueError, RecursionError):
            found = json.JSONDecoder().raw_decode(said, start.start())[0]
            if isinstance(found.get("name"), str) and isinstance(
                arguments := found.get("arguments", found.get("parameters")), dict
            ):
                before = said[: start.start()]
                return Call(found["name"], as_json(arguments), before[:-40] + _MARKUP.sub("", before[-40:]))
    return None


def as_text(call: Call) -> str:
    return f'{{"name": {as_json(call.name)}, "arguments": {call.arguments}}}'


def with_tools(message: str, situation: Situation) -> str:
    """One message that holds it all, for a model with no format of its own."""
    if not situation.tools:
        return message
    how = 'To call one before you act, at no cost, reply <tool_call>{"name": NAME, "arguments": {...}}</tool_call>.'
    made = (f"You called {as_text(call)}, which gave: {result}" for call, result in _results(situation))
    return "\n".join([message, "", "You have these tools:", *situation.tools, how, *made])


def as_conversation(message: str, situation: Situation) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": message}]
    for number, (call, result) in enumerate(_results(situation)):
        label, function = f"call{number:05}", {"name": call.name, "arguments": json.loads(call.arguments)}
        messages += [
            {
                "role": "assistant",
                "content": call.thought,
                "tool_calls": [{"id": label, "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": label, "name": call.name, "content": result},
        ]
    return messages


def _results(situation: Situation) -> Sequence[tuple[Call, str]]:
    last = len(situation.calls) - 1
    return [
        (call, call.result + _SPENT * (n == last and not situation.may_call)) for n, call in enumerate(situation.calls)
    ]


@cache
def has_tool_format(tokenizer: Tokenizer) -> bool:
    """Whether its chat template shows tools and results, and writes calls as `read_call` reads them."""
    schema = {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "Is this shown?",
            "parameters": {"type": "object", "properties": {}},
        },
    }
    situation = Situation(0, calls=(Call("called", '{"number": 1}', "", "Is this told?"),))
    with suppress(TemplateError, TypeError, ValueError):
        text = tokenizer.conversation(as_conversation("Play.", situation), [schema], thinking=True)
        call = read_call(respell_thinking(text).partition("Play.")[2].replace(THINK_OPEN, "").replace(THINK_CLOSE, ""))
        return "Is this shown?" in text and "Is this told?" in text and bool(call and call.name == "called")
    return False
