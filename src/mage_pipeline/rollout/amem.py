"""A-MEM (Xu et al., arXiv 2502.12110): notes on past episodes, which the model describes and links to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from mage_pipeline.envs.seeds import derive
from mage_pipeline.rollout.bank import known_text
from mage_pipeline.rollout.form import fill_fields
from mage_pipeline.rollout.memory import recall
from mage_pipeline.rollout.players import rested
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.styles import Prompt
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import LinkedNote

if TYPE_CHECKING:
    from mage_pipeline.rollout.speakers import ModelPlayer

NEIGHBOURS = 5
_DESCRIPTION = {"Keywords": (), "Tags": (), "Context": ()}
_DECISION = {"Link them": ("yes", "no"), "Rewrite the older note": ("yes", "no")}
_DESCRIBE = (
    "You keep notes on the games that you have played. Here is a new one:\n{new}\n\n"
    "Give its keywords, a few tags to file it under, and one sentence of context."
)
_DECIDE = (
    "You keep notes on the games that you have played. Here is a new one:\n{new}\n\nThe nearest older ones are:\n{near}"
    "\n\nConsider this older one:\n{old}\n\nShould the two be linked? Does the new one call for other tags or context?"
)
_REWRITE = (
    "You keep notes on the games that you have played. Here is an older one:\n{old}\n\nYou have since noted:\n{new}"
    "\n\nIn that light, give the older one better tags, and one sentence of context."
)


class LinkedNotes:
    def __init__(self, notes: Sequence[LinkedNote], spec: AgentSpec) -> None:
        from mage_pipeline.models.embeddings import embed  # Scripted players need not wait for torch.

        self._notes, self._spec, self._embed = notes, spec, embed
        self._by_number = {note.number: note for note in notes}
        self._vectors = embed(spec.embedder, [*map(_in_full, notes)])
        self.recall = lru_cache(maxsize=1024)(self._recall)  # Many trials meet the same situation.

    def nearest(self, text: str, count: int, among: int | None = None) -> list[LinkedNote]:
        """The notes that are most like the text, of all or `among` so many of the oldest."""
        likeness = self._vectors[:among] @ self._embed(self._spec.embedder, [text])[0]
        return [self._notes[index] for index in np.argsort(-likeness, kind="stable")[:count]]

    def _recall(self, situation: Situation) -> tuple[str, ...]:
        """The nearest notes, and then those that they link to."""
        nearest = self.nearest(known_text(situation.memory, situation.observation), self._spec.shown)
        linked = [self._by_number[number] for note in nearest for number in note.links]
        return tuple(dict.fromkeys(f"{note.content} {note.context}".strip() for note in (*nearest, *linked)))


def grow_notes(
    writer: ModelPlayer, notes: Sequence[LinkedNote], rollouts: Rollouts, size: int, seed: int
) -> list[LinkedNote]:
    """The newest `size` notes, once each episode that is unlike all before has one. The oldest come first."""
    pasts, known = recall(rollouts.episodes, rollouts.steps), {note.content for note in notes}
    contents = (f"{past.recap} {past.note}".strip() for trial in sorted(pasts) for past in pasts[trial])
    fresh = [content for content in dict.fromkeys(contents) if content and content not in known][-size:]
    described = _ask(
        writer, [_DESCRIBE.format(new=content) for content in fresh], _DESCRIPTION, derive(seed, "describe")
    )
    first = notes[-1].number + 1 if notes else 0
    added = [
        LinkedNote(first + n, content, keywords, tags, context)
        for n, (content, (keywords, tags, context)) in enumerate(zip(fresh, described, strict=True))
    ]
    kept = {note.number: note for note in [*notes, *added][-size:]}
    if added:
        _link(writer, kept, added, seed)
    return [replace(note, links=[number for number in note.links if number in kept]) for note in kept.values()]


def _link(writer: ModelPlayer, notes: dict[int, LinkedNote], added: Sequence[LinkedNote], seed: int) -> None:
    """Set each added note against its nearest older ones, which it may link to and have rewritten."""
    store, pairs, questions = LinkedNotes([*notes.values()], writer.spec), [], []
    for place, new in enumerate(added, len(notes) - len(added)):
        near = store.nearest(_in_full(new), NEIGHBOURS, among=place)
        listed = "\n".join(f"- {_in_full(old)}" for old in near)
        pairs += [(new, old) for old in near]
        questions += [_DECIDE.format(new=_in_full(new), near=listed, old=_in_full(old)) for old in near]
    rewrites = {}
    for (new, old), (link, rewrite) in zip(
        pairs, _ask(writer, questions, _DECISION, derive(seed, "link")), strict=True
    ):
        if link == "yes.":
            notes[new.number] = replace(notes[new.number], links=[*notes[new.number].links, old.number])
        if rewrite == "yes.":
            rewrites[old.number] = _REWRITE.format(old=_in_full(old), new=_in_full(new))
    rewritten = _ask(writer, [*rewrites.values()], {"Tags": (), "Context": ()}, derive(seed, "rewrite"))
    for number, (tags, context) in zip(rewrites, rewritten, strict=True):
        notes[number] = replace(
            notes[number], tags=tags or notes[number].tags, context=context or notes[number].context
        )


def _ask(
    writer: ModelPlayer, questions: Sequence[str], fields: Mapping[str, Sequence[str]], seed: int
) -> list[list[str]]:
    """The fields of each answer. They are empty for a question that is too long."""
    framed = (writer.style.frame(question, Situation(0), None) for question in questions)
    prompts = [
        Prompt(text, tokens, fits=len(tokens) < min(writer.spec.max_prompt_tokens, writer.max_tokens))
        for text, tokens in framed
    ]
    with rested([writer]):
        forms = fill_fields(writer, prompts, fields, [derive(seed, number) for number in range(len(prompts))])
    return [[*form.said.values()] for form in forms]


def _in_full(note: LinkedNote) -> str:
    return f"{note.content} Keywords: {note.keywords} Tags: {note.tags} Context: {note.context}"
