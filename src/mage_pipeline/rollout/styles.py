"""The two reply styles: how a prompt is framed, where a reply ends, and how its answer is read."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from mage_pipeline.models.thinking import THINK_CLOSE, THINK_OPEN, closer_for, respell_thinking, spoken
from mage_pipeline.models.tokenizer import Spelled, Tokenizer, Tokens
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.tool_calls import as_conversation, has_tool_format, with_tools
from mage_pipeline.storage.tables import Phase

TAGS = {"play": "action", "reflect": "note"}


class Prompt(NamedTuple):
    text: str
    tokens: Tokens = ()
    trimmed: int = 0
    choices: tuple[Tokens, ...] = ()
    fits: bool = True


class Style(Protocol):
    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        """The exact prompt for a rendered template. An `earlier` one saves work, and changes nothing."""

    def choices(self, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
        """A reply for each action, if replies are limited to these."""

    def stop_tokens(self, phase: Phase) -> frozenset[int]: ...

    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        """The text of the action or note."""

    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        """The reply that gives this action, or this note, which begins with the game's opener."""


class Direct:
    """The model continues plain text: with a legal action, or with the rest of a note's sentence."""

    def __init__(self, tokenizer: Tokenizer, note_opener: str) -> None:
        self.tokenizer, self.note_opener = tokenizer, note_opener

    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        return self.tokenizer.plain_prompt(text, earlier)

    def choices(self, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
        return _spell_choices(self.tokenizer, actions)

    def stop_tokens(self, phase: Phase) -> frozenset[int]:
        return self.tokenizer.line_ends if phase == "play" else self.tokenizer.sentence_ends

    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        line = reply.split("\n")[0].rstrip()
        if not line:
            return None
        return line.strip() if phase == "play" else self.note_opener + line

    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        tokens = self.tokenizer.encode(f" {answer}" if phase == "play" else answer.removeprefix(self.note_opener))
        if prompt.choices:
            return tokens if tokens in prompt.choices else (*tokens, self.tokenizer.end)
        return tokens if tokens[-1] in self.stop_tokens(phase) else tokens + self.tokenizer.encode("\n")


class Reasoning:
    """The model answers a chat message freely, and puts its action or note in a tag."""

    def __init__(self, tokenizer: Tokenizer, thinking: bool) -> None:
        self.tokenizer, self.thinking = tokenizer, thinking

    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        if situation.tools and has_tool_format(self.tokenizer):
            schemas = [*map(json.loads, situation.tools)]
            return self.tokenizer.tool_prompt(as_conversation(text, situation), schemas, self.thinking)
        return self.tokenizer.chat_prompt(with_tools(text, situation), self.thinking, earlier)

    def choices(self, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
        return ()

    def stop_tokens(self, phase: Phase) -> frozenset[int]:
        return self.tokenizer.ends

    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        return last_tag(reply, TAGS[phase], bool(closer_for(prompt)))

    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        thought = respell_thinking(thought).replace(THINK_OPEN, "").replace(THINK_CLOSE, "").strip()
        lines = (thought, closer_for(prompt.text), f"<{TAGS[phase]}>{answer}</{TAGS[phase]}>")
        return (*self.tokenizer.encode("\n".join(filter(None, lines))), self.tokenizer.end)


def find_fork(tokenizer: Tokenizer, actions: tuple[str, ...], reply: Tokens) -> Tokens | None:
    """The last place at which a reply tags one of the actions, followed by the tokens that tell those apart there."""
    shared, branches = _branch_point(tokenizer, actions)
    lead = shared[-3:]  # What comes before the tag may change its first token.
    for place in reversed(range(len(lead), len(reply))) if len(branches) > 1 else ():
        if reply[place] in branches and reply[place - len(lead) + 1 : place] == lead[1:]:
            return (place, *branches)
    return None


@lru_cache(maxsize=4096)
def _branch_point(tokenizer: Tokenizer, actions: tuple[str, ...]) -> tuple[Tokens, Tokens]:
    """The tokens that all the tagged actions begin with, and those that can come next."""
    spelled = [tokenizer.encode(f"<{TAGS['play']}>{action}</{TAGS['play']}>") for action in actions]
    for place, tokens in enumerate(zip(*spelled, strict=False)):
        if len({*tokens}) > 1:
            return spelled[0][:place], tuple(sorted({*tokens}))
    return (), ()


def style_for(spec: AgentSpec, tokenizer: Tokenizer) -> Style:
    opener = spec.templates["reflect"].texts["note_opener"]
    return Direct(tokenizer, opener) if spec.style == "direct" else Reasoning(tokenizer, spec.thinking)


def last_tag(reply: str, tag: str, is_thinking: bool = False) -> str | None:
    """The content of the last complete tag outside the model's thinking, in which the reply may begin."""
    said = spoken(reply, is_thinking)
    found: Sequence[str] = re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", said, re.IGNORECASE | re.DOTALL)
    return (found[-1].strip() or None) if found else None


@lru_cache(maxsize=4096)
def _spell_choices(tokenizer: Tokenizer, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
    spelled = [tokenizer.encode(f" {action}") for action in actions]
    prefixes = {tokens[:length] for tokens in spelled for length in range(len(tokens))}
    # "bet" beside "bet big" needs a token that says it is complete.
    return tuple((*tokens, tokenizer.end) if tokens in prefixes else tokens for tokens in spelled)
