"""What an agent's notes have come to mean: when it writes each, what it then does, and whether they are true."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mage_pipeline.config.forms import WORDS
from mage_pipeline.core.types import Episode, Trial, finished
from mage_pipeline.evaluation.behaviour import behaviour_in

_NOTES, _NAMES = 12, 3
"""So many of the commonest notes are described, each with so many of its commonest opponents and facts."""


class Note(NamedTuple):
    text: str
    about: Episode
    following: Episode


def notes_of(trials: Iterable[Trial]) -> Iterator[Note]:
    """The agent's own notes. A form's is that of its last field."""
    for trial in finished(trials):
        written = {step.episode: step.answer for step in trial.agent.steps if step.phase == "reflect" and step.answer}
        yield from (Note(text, *trial.agent.episodes[number - 1 : number + 1]) for number, text in written.items())


def true_share(trials: Iterable[Trial]) -> float | None:
    """The share of notes that hold their episode's fact, word for word. None without facts, or words to say one."""
    able = (trial for trial in trials if (spec := trial.agent.player.spec) and spec.fields is not WORDS)
    agrees = [_words(note.about.fact) in _words(note.text) for note in notes_of(able) if note.about.fact]
    return fmean(agrees) if agrees else None


def _words(text: str) -> str:
    return f" {' '.join(re.findall(r'[^ .,;:!?]+', ' '.join(text.casefold().split())))} "


def describe_notes(trials: Sequence[Trial]) -> dict[str, Any] | None:
    """None if there are no notes. Each trial counts once, whatever its opponent's weight."""
    by_text: dict[str, list[Note]] = defaultdict(list)
    for note in notes_of(trials):
        by_text[note.text].append(note)
    if not (count := sum(map(len, by_text.values()))):
        return None
    commonest = sorted(by_text.values(), key=len, reverse=True)[:_NOTES]
    return {
        "written": count,
        "distinct": len(by_text),
        "true_share": true_share(trials),
        "commonest": [_describe(notes) | {"share": len(notes) / count} for notes in commonest],
    }


def _describe(notes: Sequence[Note]) -> dict[str, Any]:
    return {
        "note": notes[0].text,
        "opponents": _commonest([note.about.opponent for note in notes]),
        "facts": _commonest([note.about.fact for note in notes]),
        "before": _play([note.about for note in notes]),
        "after": _play([note.following for note in notes]),
    }


def _commonest(names: Sequence[str]) -> dict[str, float]:
    return {name: count / len(names) for name, count in Counter(filter(None, names)).most_common(_NAMES)}


def _play(episodes: Sequence[Episode]) -> dict[str, Any]:
    return {"reward": fmean(episode.reward for episode in episodes), **behaviour_in(episodes)._asdict()}
