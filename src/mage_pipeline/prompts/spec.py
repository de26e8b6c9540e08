"""How an agent plays, apart from its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mage_pipeline.config.forms import REVIEW, WORDS, Fields, read_fields
from mage_pipeline.config.sections import WITH_NOTES, Hyperparameters, MemoryKind, Settings
from mage_pipeline.config.validation import parse
from mage_pipeline.prompts import Template, compile_template

_KEYS = {
    "trial": ("memory", "max_memories"),
    "bank": ("shown", "embedder"),
    "rollout": ("style", "thinking", "max_prompt_tokens", "max_reply_tokens", "max_note_chars", "note_form"),
}
"""The params keys that a spec holds, by section."""


@dataclass(frozen=True)
class AgentSpec:
    """An agent's prompts, reply style and kind of memory. A checkpoint stores it, and so needs no game to load."""

    templates: Mapping[str, Template]
    """The prompt of each phase: `play` and `reflect`."""
    memory: MemoryKind
    max_memories: int | None
    shown: int
    """How many of the bank's cases a prompt shows."""
    embedder: str
    style: str
    thinking: bool
    max_prompt_tokens: int
    max_reply_tokens: int
    max_note_chars: int
    note_form: bool | str | Fields

    @property
    def reflects(self) -> bool:
        return self.memory in WITH_NOTES

    @property
    def writes_free_notes(self) -> bool:
        return self.reflects and not self.note_form

    @property
    def fields(self) -> Fields:
        """Those of a note, if it is a form. The game's own come before the built-in ones."""
        if isinstance(self.note_form, dict) or not self.note_form:
            return self.note_form or {}
        if own := self.texts.get("note_fields"):
            return read_fields(own)
        return WORDS if self.note_form == "words" else REVIEW

    @classmethod
    def from_settings(cls, settings: Settings, templates: Mapping[str, Template]) -> Self:
        values = {key: getattr(getattr(settings, section), key) for section, keys in _KEYS.items() for key in keys}
        values["max_reply_tokens"] = settings.rollout.reply_limit
        return cls(templates, **values)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls.from_settings(parse(Settings, record["settings"]), _compile(record["prompts"], record["texts"]))

    def to_record(self) -> dict[str, Any]:
        return {
            "settings": {section: {key: getattr(self, key) for key in keys} for section, keys in _KEYS.items()},
            "prompts": {phase: template.source for phase, template in self.templates.items()},
            "texts": dict(self.texts),
        }

    def with_hyperparameters(self, hyperparameters: Hyperparameters) -> Self:
        """The spec of one learner of a population, which may have prompts of its own."""
        own = _compile(hyperparameters.get("prompts", {}), self.texts)
        return replace(self, templates={**self.templates, **own})

    @property
    def texts(self) -> Mapping[str, Any]:
        """The game's fixed texts, such as its rules."""
        return self.templates["play"].texts


def _compile(prompts: Mapping[str, str], texts: Mapping[str, Any]) -> dict[str, Template]:
    return {phase: compile_template(source, Path(f"stored for {phase}"), texts) for phase, source in prompts.items()}
