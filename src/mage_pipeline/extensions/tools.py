"""Tool calls in text: telling a model of its tools and their results, and reading its calls."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from jinja2 import TemplateError

from mage_pipeline.core.players import Wrapper
from mage_pipeline.core.types import Decision, Player, Step, Turn
from mage_pipeline.engines.futures import Future, then
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.seeds import derive
from mage_pipeline.envs.tools import Call, as_json, describe, run_tool, tool_names, tools_of
from mage_pipeline.models.thinking import THINK_CLOSE, THINK_OPEN, closer_for, respell_thinking, spoken
from mage_pipeline.models.tokenizer import Spelled, Tokenizer, Tokens
from mage_pipeline.prompts import Situation
from mage_pipeline.prompts.styles import Reasoning

_START = re.compile(r'\{\s*"(?:name|type|arguments|parameters)"')
_MARKUP = re.compile(r"(<[^<>]*>|\[[A-Z_]*\]?|```\w*|\s)*$")
_ACTION = re.compile("<action>.*?</action>", re.IGNORECASE | re.DOTALL)
_SPENT = " That was your last call before you act."


class WithTools(Wrapper):
    """Lets a player call the game's tools before it acts. A call spends no turn, and its errors go to the player."""

    def __init__(self, player: Player, find: Callable[[Any], Mapping[str, Callable[..., Any]]] = tools_of) -> None:
        super().__init__(player)
        self._find = find

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision | Future[Decision]]:
        turns = [*map(self._offer, turns)]
        for turn, decision in zip(turns, self.player.act(turns), strict=True):
            yield then(decision, self._decide, turn)

    def _offer(self, turn: Turn) -> Turn:
        tools, may_call = self._find(turn.game).values(), len(turn.situation.calls) < turn.game.max_tool_calls
        return replace(turn, situation=turn.situation._replace(tools=tuple(map(describe, tools)), may_call=may_call))

    def _decide(self, decision: Decision, turn: Turn) -> Decision:
        """The reply's call of a tool, or else its action. An action beside a call rests on a made-up result."""
        if not (step := decision.step):
            return decision
        made = turn.situation.calls
        step.anchor = "".join(f"\n{call.result}" for call in made)
        call = None if decision.again else read_call(step.reply, began_thinking(step))
        if not call or (step.answer is not None and call[:2] in (earlier[:2] for earlier in made)):
            return decision
        step.branch_point = step.alternatives = None
        if not turn.situation.may_call:
            step.answer, step.status = None, "illegal" if step.status == "ok" else step.status
            return Decision(None, step)
        step.answer, step.status = as_text(call), "ok"
        situation = turn.situation._replace(
            calls=(*made, run_tool(self._find(turn.game), call, turn.game.tool_timeout))
        )
        return Decision(None, step, again=replace(turn, situation=situation, seed=derive(turn.seed, "call"), last=step))


def offer_tools(player: Player, game: Game) -> Player:
    return WithTools(player) if tool_names(game.environment) else player


class ReasoningWithTools(Reasoning):
    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        if situation.tools and has_tool_format(self.tokenizer):
            schemas = [*map(json.loads, situation.tools)]
            return self.tokenizer.tool_prompt(as_conversation(text, situation), schemas, self.spec.thinking)
        return super().frame(with_tools(text, situation), situation, earlier)


def began_thinking(step: Step) -> bool:
    """Whether a reply began within a thought. A chat API may open one unseen, so a cut-off reply must close one."""
    return bool(closer_for(step.prompt)) if step.prompt_ids else step.stop == "length"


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
