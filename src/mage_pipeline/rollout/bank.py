"""An external memory: episodes of past trials, recalled by how like the present their start was."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from mage_pipeline.config import Settings
from mage_pipeline.models import checkpoint
from mage_pipeline.prompts import Memory, Situation
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.tables import BANK, Case, Step


class Bank:
    def __init__(self, cases: Sequence[Case], shown: int) -> None:
        from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import, and most runs have no bank.

        # A stable sort by similarity then leaves the better, and then the newer, of equally similar cases first.
        self._cases, self._shown = sorted(cases, key=lambda case: case.reward)[::-1], shown
        self._words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), alternate_sign=False)
        self._vectors = self._words.transform([case.known for case in self._cases])

    def recall(self, situation: Situation) -> tuple[str, ...]:
        """The recaps of the nearest cases, by the cosine of their words and pairs of words."""
        query = self._words.transform([_known(situation.memory, situation.observation)])
        nearest = np.argsort(-(self._vectors @ query.T).toarray()[:, 0].round(9), kind="stable")
        return tuple(dict.fromkeys(self._cases[index].recap for index in nearest))[: self._shown]


def open_bank(folder: Path | None, shown: int) -> Bank | None:
    cases = _read(folder) if folder else []
    return Bank(cases, shown) if cases else None


def grow_bank(settings: Settings, before: Path, after: Path, trials: Trials, steps: Iterable[Step]) -> None:
    """The checkpoint `after` gets the bank of the one before it, and the episodes between them. The oldest give way."""
    openings = {(step.trial, step.episode): step.anchor for step in steps if step.phase == "play" and step.turn == 0}
    added = [
        Case(_known(trial.memory(settings.trial, before=each.episode), opening), each.recap, each.reward)
        for trial in trials
        for each in trial.episodes
        if (opening := openings.get((each.trial, each.episode))) is not None
    ]
    newest_first = {(case.known, case.recap): case for case in reversed([*_read(before), *added])}
    BANK.write(after / checkpoint.BANK, reversed([*newest_first.values()][: settings.bank.size]))


def _read(folder: Path) -> list[Case]:
    return BANK.recall(file) if (file := folder / checkpoint.BANK).exists() else []


def _known(memory: Sequence[Memory], observation: str) -> str:
    return " ".join(filter(None, [*(text for past in memory for text in (past.recap, past.note)), observation]))
