"""The two reply styles: how a prompt is framed, where a reply ends, and how its answer is read."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from mage_pipeline.errors import InputError
from mage_pipeline.models.thinking import THINK_CLOSE, THINK_OPEN, closer_for, respell_thinking, spoken
from mage_pipeline.models.tokenizer import Spelled, Tokenizer, Tokens
from mage_pipeline.prompts import Phase, Situation
from mage_pipeline.prompts.spec import AgentSpec

TAGS = {"play": "action", "reflect": "note"}
_CLOSE = f"</{TAGS['play']}>"

_FEW = 16
"""So many remembered episodes are tried at once."""


class Prompt(NamedTuple):
    text: str
    tokens: Tokens = ()
    trimmed: int = 0
    choices: tuple[Tokens, ...] = ()
    fits: bool = True


class _Prompted(Protocol):
    @property
    def prompt(self) -> str: ...
    @property
    def prompt_ids(self) -> Sequence[int]: ...


class Style(ABC):
    def __init__(self, spec: AgentSpec, tokenizer: Tokenizer) -> None:
        self.spec, self.tokenizer = spec, tokenizer
        self.max_tokens = min(tokenizer.context, spec.max_prompt_tokens + spec.max_reply_tokens)
        """The longest that a prompt and its reply may be together."""

    def prompt(self, phase: Phase, situation: Situation, last: _Prompted | None = None) -> Prompt:
        """The prompt for a situation. Its cases, and then its oldest episodes, are left out until it fits."""
        choices, context, template = self.choices(situation.actions), self.tokenizer.context, self.spec.templates[phase]
        # A long reply limit must not crowd out the whole prompt: it is promised half the context at most.
        reply = max(map(len, choices)) if choices else min(self.spec.max_reply_tokens, context // 2)
        room = min(self.spec.max_prompt_tokens, context - reply)
        earlier = (last.prompt, last.prompt_ids) if last else None
        cases, memory = situation.cases, situation.memory
        most = len(cases) + len(memory)

        def showing(kept: int) -> Prompt:
            shown = situation
            if kept < most:
                shown = shown._replace(cases=cases[: max(0, kept - len(memory))], memory=memory[-kept:] if kept else ())
            text, tokens = self.frame(template.render(shown), shown, earlier)
            return Prompt(text, tokens, most - kept, choices, len(tokens) <= room)

        # The search begins with the newest, so that its cost follows the prompt's length and not the memory's.
        prompt = showing(kept := min(most, _FEW))
        while prompt.fits and kept < most:
            prompt = showing(kept := min(most, 2 * kept))
        if not prompt.fits:
            prompt = showing(bisect_left(range(1, kept), True, key=lambda count: not showing(count).fits))
        if not prompt.tokens:
            raise InputError(f"the prompt {template.path} is empty in episode {situation.episode}.")
        return prompt

    @abstractmethod
    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        """The exact prompt for a rendered template. An `earlier` one saves work, and changes nothing."""

    def choices(self, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
        """A reply for each action, if replies are limited to these."""
        return ()

    @abstractmethod
    def stop_tokens(self, phase: Phase) -> frozenset[int]: ...

    @abstractmethod
    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        """The text of the action or note."""

    @abstractmethod
    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        """The reply that gives this action, or this note, which begins with the game's opener."""


class Direct(Style):
    """The model continues plain text: with a legal action, or with the rest of a note's sentence."""

    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        return self.tokenizer.plain_prompt(text, earlier)

    def choices(self, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
        return spell_choices(self.tokenizer, actions)

    def stop_tokens(self, phase: Phase) -> frozenset[int]:
        return self.tokenizer.line_ends if phase == "play" else self.tokenizer.sentence_ends

    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        line = reply.split("\n")[0].rstrip()
        if not line:
            return None
        return line.strip() if phase == "play" else self.spec.texts["note_opener"] + line

    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        tokens = self.tokenizer.encode(
            f" {answer}" if phase == "play" else answer.removeprefix(self.spec.texts["note_opener"])
        )
        if prompt.choices:
            return tokens if tokens in prompt.choices else (*tokens, self.tokenizer.end)
        return tokens if tokens[-1] in self.stop_tokens(phase) else tokens + self.tokenizer.encode("\n")


class Reasoning(Style):
    """The model answers a chat message freely, and puts its action or note in a tag."""

    def frame(self, text: str, situation: Situation, earlier: Spelled | None) -> tuple[str, Tokens]:
        return self.tokenizer.chat_prompt(text, self.spec.thinking, earlier)

    def stop_tokens(self, phase: Phase) -> frozenset[int]:
        return self.tokenizer.ends

    def read(self, phase: Phase, prompt: str, reply: str) -> str | None:
        return last_tag(reply, TAGS[phase], bool(closer_for(prompt)))

    def write(self, phase: Phase, prompt: Prompt, answer: str, thought: str = "") -> Tokens:
        thought = respell_thinking(thought).replace(THINK_OPEN, "").replace(THINK_CLOSE, "").strip()
        lines = (thought, closer_for(prompt.text), f"<{TAGS[phase]}>{answer}</{TAGS[phase]}>")
        return (*self.tokenizer.encode("\n".join(filter(None, lines))), self.tokenizer.end)


def spell_alternatives(
    tokenizer: Tokenizer, reply: Tokens, said: str, action: str, actions: Sequence[str]
) -> tuple[Tokens, tuple[Tokens, ...]] | None:
    """A place just before a free reply names its action, and its next tokens with each of the actions put there.

    The others are spelled in the reply's own manner, so that they are what the model would have written.
    """
    text, opening = tokenizer.decode(reply), rf"(?i)(?:^|<{TAGS['play']}>)\s*({re.escape(said)})"
    if not (found := [*re.finditer(opening, text)]):
        return None
    start, end = found[-1].span(1)
    if named := re.search(rf"(?i)(?<!\w){re.escape(action)}(?!\w)", said):
        start, end = start + named.start(), start + named.end()
    first, last = (_tokens_before(tokenizer, reply, len(text) - offset) for offset in (start, end))
    # The text on either side may share a token with an action, and what follows tells "bet" from "bet big".
    place = max(first - 1, 0)
    ends_cleanly = text[end:].strip().lower() in ("", _CLOSE)  # The pull then keeps that ending up.
    own, tail = reply[place : None if ends_cleanly else last + 1], tokenizer.decode(reply[place:])
    lead, close = tail[: len(tail) - len(text) + start], text[end : end + len(_CLOSE) + 1]
    case = next((case for case in (str, str.capitalize, str.upper, str.lower) if case(action) == text[start:end]), str)
    spelled = (tokenizer.encode(lead + case(other) + close) for other in actions if other != action)
    others = [tokens for spelling in spelled if (tokens := (*spelling, tokenizer.end))[: len(own)] != own]
    return ((place,), (own, *others)) if others else None


def _tokens_before(tokenizer: Tokenizer, reply: Tokens, characters: int) -> int:
    """The place of the token in which the reply's last `characters` begin."""
    return bisect_left(range(len(reply)), True, key=lambda place: len(tokenizer.decode(reply[place:])) < characters) - 1


def last_tag(reply: str, tag: str, is_thinking: bool = False) -> str | None:
    """The content of the last complete tag outside the model's thinking, in which the reply may begin."""
    said = spoken(reply, is_thinking)
    found: Sequence[str] = re.findall(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", said, re.IGNORECASE | re.DOTALL)
    return (found[-1].strip() or None) if found else None


@lru_cache(maxsize=4096)
def spell_choices(tokenizer: Tokenizer, actions: tuple[str, ...]) -> tuple[Tokens, ...]:
    spelled = [tokenizer.encode(f" {action}") for action in actions]
    prefixes = {tokens[:length] for tokens in spelled for length in range(len(tokens))}
    # "bet" beside "bet big" needs a token that says it is complete.
    return tuple((*tokens, tokenizer.end) if tokens in prefixes else tokens for tokens in spelled)
