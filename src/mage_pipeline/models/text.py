"""Between text and token ids."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

Tokens = tuple[int, ...]
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Codec:
    def __init__(self, tokenizer: Any, end_tokens: Iterable[int] = (), context: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.context = context or 1 << 30
        """The most tokens that the model takes."""
        self.end: int = tokenizer.eos_token_id
        self.ends = frozenset({self.end, *end_tokens})
        added = tokenizer.added_tokens_decoder.items()
        self._hidden = self.ends | {
            index for index, token in added if token.special and token.content not in (THINK_OPEN, THINK_CLOSE)
        }

    def plain_prompt(self, text: str) -> tuple[str, Tokens]:
        return text, tuple(self.tokenizer.encode(text, verbose=False))

    def chat_prompt(self, message: str, thinking: bool) -> tuple[str, Tokens]:
        """One user message in the model's chat format, if it has one."""
        if not self.tokenizer.chat_template:
            return self.plain_prompt(f"{message}\n")
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True, enable_thinking=thinking
        )
        return text, self.encode(text)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        """Without control tokens, which a note would otherwise carry into later prompts."""
        return str(self.tokenizer.decode([token for token in tokens if token not in self._hidden]))

    @cached_property
    def line_ends(self) -> frozenset[int]:
        return self.ends | {token for token, text in enumerate(self._spellings) if "\n" in text}

    @cached_property
    def sentence_ends(self) -> frozenset[int]:
        return self.line_ends | {token for token, text in enumerate(self._spellings) if text.endswith((".", "!", "?"))}

    @cached_property
    def _spellings(self) -> list[str]:
        return list(self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))]))
