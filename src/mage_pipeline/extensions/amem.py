"""A-MEM (Xu et al., arXiv 2502.12110): notes on past episodes, which the model describes and links to each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.core.rollout import fresh
from mage_pipeline.core.types import Trial, finished
from mage_pipeline.envs.seeds import derive
from mage_pipeline.extensions.forms import fill_fields
from mage_pipeline.prompts import Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.prompts.styles import Prompt
from mage_pipeline.storage.parquet import Count, Table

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


@dataclass(frozen=True)
class LinkedNote:
    """An episode in A-MEM, with what the model has written about it."""

    number: Count
    content: str
    keywords: str = ""
    tags: str = ""
    context: str = ""
    links: Sequence[int] = ()
    """The numbers of older notes."""


NOTES = Table("notes", LinkedNote, ["number"])


class LinkedNotes:
    """The newest `size` notes, oldest first. To add to them it needs a `writer`, and a seed for that."""

    def __init__(self, spec: AgentSpec, size: int = 0, writer: ModelPlayer | None = None, seed: int = 0) -> None:
        self.spec, self.size, self.writer, self.seed, self.notes = spec, size, writer, seed, list[LinkedNote]()

    def index(self) -> Callable[[str], Iterable[str]]:
        """Finds the notes nearest to a text, and then those that they link to."""
        nearest, by_number = _nearest(self.notes, self.spec.embedder), {note.number: note for note in self.notes}

        def search(text: str) -> Iterable[str]:
            found = nearest(text, len(by_number))[: self.spec.shown]
            found += [by_number[number] for note in found for number in note.links]
            return dict.fromkeys(f"{note.content} {note.context}".strip() for note in found)

        return search

    def learn(self, trials: Sequence[Trial]) -> None:
        """Give a note to each episode that is unlike all before."""
        pasts = (past for trial in finished(trials) for past in trial.agent.memory.episodes)
        contents, known = (f"{past.recap} {past.note}".strip() for past in pasts), {note.content for note in self.notes}
        new = [content for content in dict.fromkeys(contents) if content and content not in known][-self.size :]
        described = self._ask([_DESCRIBE.format(new=content) for content in new], _DESCRIPTION, "describe")
        first = self.notes[-1].number + 1 if self.notes else 0
        added = [
            LinkedNote(first + n, content, keywords, tags, context)
            for n, (content, (keywords, tags, context)) in enumerate(zip(new, described, strict=True))
        ]
        kept = {note.number: note for note in [*self.notes, *added][-self.size :]}
        if added:
            self._link(kept, added)
        self.notes = [replace(note, links=[link for link in note.links if link in kept]) for note in kept.values()]

    def _link(self, notes: dict[int, LinkedNote], added: Sequence[LinkedNote]) -> None:
        """Set each added note against its nearest older ones, which it may link to and have rewritten."""
        nearest, pairs, questions = _nearest([*notes.values()], self.spec.embedder), [], []
        for place, new in enumerate(added, len(notes) - len(added)):
            near = nearest(_in_full(new), place)[:NEIGHBOURS]
            listed = "\n".join(f"- {_in_full(old)}" for old in near)
            pairs += [(new, old) for old in near]
            questions += [_DECIDE.format(new=_in_full(new), near=listed, old=_in_full(old)) for old in near]
        rewrites = {}
        for (new, old), (link, rewrite) in zip(pairs, self._ask(questions, _DECISION, "link"), strict=True):
            if link == "yes.":
                notes[new.number] = replace(notes[new.number], links=[*notes[new.number].links, old.number])
            if rewrite == "yes.":
                rewrites[old.number] = _REWRITE.format(old=_in_full(old), new=_in_full(new))
        rewritten = self._ask([*rewrites.values()], {"Tags": (), "Context": ()}, "rewrite")
        for number, (tags, context) in zip(rewrites, rewritten, strict=True):
            old = notes[number]
            notes[number] = replace(old, tags=tags or old.tags, context=context or old.context)

    def _ask(self, questions: Sequence[str], fields: Mapping[str, Sequence[str]], work: str) -> list[list[str]]:
        """The fields of each answer. They are empty for a question that is too long."""
        assert self.writer
        room, seed = min(self.spec.max_prompt_tokens, self.writer.style.max_tokens), derive(self.seed, work)
        framed = (self.writer.style.frame(question, Situation(0), None) for question in questions)
        prompts = [Prompt(text, tokens, fits=len(tokens) < room) for text, tokens in framed]
        with fresh([self.writer]):
            forms = fill_fields(self.writer, prompts, fields, [derive(seed, n) for n in range(len(prompts))])
        return [[*form.said.values()] for form in forms]

    def state_dict(self) -> dict[Any, Any]:
        return {NOTES: self.notes}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self.notes = state[NOTES]


def _nearest(notes: Sequence[LinkedNote], embedder: str) -> Callable[[str, int], list[LinkedNote]]:
    """Ranks so many of the oldest notes by how like a text they are."""
    from mage_pipeline.models.embeddings import embed  # Scripted players need not wait for torch.

    vectors = embed(embedder, [*map(_in_full, notes)])
    return lambda text, among: [
        notes[n] for n in np.argsort(-vectors[:among] @ embed(embedder, [text])[0], kind="stable")
    ]


def _in_full(note: LinkedNote) -> str:
    return f"{note.content} Keywords: {note.keywords} Tags: {note.tags} Context: {note.context}"
