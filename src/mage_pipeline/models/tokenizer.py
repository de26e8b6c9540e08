"""A model's tokenizer, as prompts and replies need it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from mage_pipeline.errors import InputError
from mage_pipeline.models.thinking import MARKERS, THINK_CLOSE, THINK_OPEN, respell_thinking

Tokens = tuple[int, ...]
Spelled = tuple[str, Sequence[int]]
"""A prompt's text and its tokens."""

_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f"|replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in [*"aAbBdeHIjmMpSyYFT", "-d", "-m"])
    + " }}{% endmacro %}{{ '' }}"
)
"""Hides the clock that transformers gives a chat template, so that a prompt is the same on any day."""
_LEAD = "a"
"""Stands for the text that came before."""


class Tokenizer:
    def __init__(self, backend: Any, end_tokens: Iterable[int] = (), context: int | None = None) -> None:
        self.backend = backend
        """The tokenizer of transformers."""
        self.context = context or 1 << 30
        """The most tokens that the model takes."""
        self.end: int = backend.eos_token_id
        self.ends = frozenset({self.end, *end_tokens})
        # Many trials meet the same prompts, and add the same words to them.
        self._encode, self._spell = lru_cache(1024)(self._encode_uncached), lru_cache(1024)(self._spell_uncached)
        self.encode = lru_cache(4096)(self._continue)
        self._lead = self._encode(_LEAD)
        added = backend.added_tokens_decoder
        control = {index: token.content for index, token in added.items() if token.special}
        markers = [*MARKERS, *MARKERS.values()]
        self._marks = {index: text for index, text in control.items() if any(text in marker for marker in markers)}
        """The control tokens that mark thinking, or are a part of such a mark."""
        self._hidden = self.ends | (control.keys() - self._marks.keys())
        own = (MARKERS[opener] for token in added.values() for opener in MARKERS if opener.startswith(token.content))
        self.think_close: str = next(own, THINK_CLOSE)

    def plain_prompt(self, text: str, earlier: Spelled | None = None) -> tuple[str, Tokens]:
        """The text and its tokens. What it shares with an `earlier` prompt is not tokenised again."""
        return text, self._amend(earlier, text) or self._encode(text, special=True)

    def chat_prompt(self, message: str, thinking: bool, earlier: Spelled | None = None) -> tuple[str, Tokens]:
        """One user message in the model's chat format, if it has one."""
        if not self.backend.chat_template:
            return self.plain_prompt(f"{message}\n", earlier)
        text = self._chat(self._as_content(message), thinking)
        return text, self._amend(earlier, text) or self._encode(text)

    def _amend(self, earlier: Spelled | None, text: str) -> Tokens | None:
        """The earlier tokens with a new end, or None. A whole word of overlap shows that the two ends fit."""
        old, tokens = earlier or ("", ())
        overlap_end = _word_start(old, len(old))
        while overlap_end and not text.startswith(old[: overlap_end + 1]):
            overlap_end = _word_start(old, overlap_end)
        if not (cut := _word_start(old, overlap_end)):
            return None
        old_end, new_end = self.encode(old[cut:]), self.encode(text[cut:])
        fits = old_end[:1] == new_end[:1] and tuple(tokens[-len(old_end) :]) == old_end
        return tuple(tokens[: -len(old_end)]) + new_end if fits else None

    def tool_prompt(self, messages: Sequence[Any], tools: Sequence[Any], thinking: bool) -> tuple[str, Tokens]:
        text = self.conversation(messages, tools, thinking)
        return text, self._encode(text)

    def _chat(self, content: object, thinking: bool) -> str:
        return self.conversation([{"role": "user", "content": content}], None, thinking)

    def conversation(self, messages: Sequence[Any], tools: Sequence[Any] | None, thinking: bool) -> str:
        return str(
            self.backend.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
                chat_template=_FIXED_CLOCK + self.backend.get_chat_template(tools=tools),
            )
        )

    @cached_property
    def _as_content(self) -> Callable[[str], object]:
        """Wraps a message as the chat template needs it. Some vision models' templates silently drop plain text."""
        probe = "Is this shown?"
        for form in (str, lambda text: [{"type": "text", "text": text}]):
            with suppress(TemplateError, TypeError):
                if probe in self._chat(form(probe), True):
                    return form
        raise InputError("model.name: its chat template does not show a user's message. Use rollout.style 'direct'.")

    def _continue(self, text: str) -> Tokens:
        """Encode a text that continues another. SentencePiece would put a space before one that stands alone."""
        alone = self._encode(text)
        if self._spell(alone) == text:
            return alone
        for lead in ("\n", _LEAD):
            before, joined = self._encode(lead), self._encode(lead + text)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return alone

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode a reply without its control tokens, which a note would otherwise carry into later prompts."""
        text = self._spell(tuple(token for token in tokens if token not in self._hidden))
        if marks := {self._marks[token] for token in tokens if token in self._marks} - {THINK_OPEN, THINK_CLOSE}:
            text = respell_thinking(text)
            for mark in sorted(marks):
                text = text.replace(mark, "")
        return text

    def _encode_uncached(self, text: str, special: bool = False) -> Tokens:
        return tuple(self.backend.encode(text, add_special_tokens=special, verbose=False))

    def _spell_uncached(self, tokens: Tokens) -> str:
        """Decode tokens that continue a text. SentencePiece would drop the space before the first word."""
        text = self.backend.decode([*self._lead, *tokens], clean_up_tokenization_spaces=False)
        return str(text).partition(_LEAD)[2]

    @cached_property
    def line_ends(self) -> frozenset[int]:
        return self.ends | {token for token, text in enumerate(self._spellings) if "\n" in text}

    @cached_property
    def sentence_ends(self) -> frozenset[int]:
        return self.line_ends | {token for token, text in enumerate(self._spellings) if text.endswith((".", "!", "?"))}

    @cached_property
    def _spellings(self) -> list[str]:
        return list(self.backend.batch_decode([[token] for token in range(len(self.backend))]))


def _word_start(text: str, end: int) -> int:
    """The last place before `end` at which a space follows a word, or 0."""
    while (end := text.rfind(" ", 0, end)) > 0:
        if not text[end - 1].isspace():
            return end
    return 0
