"""An external memory: episodes of past trials, recalled by how like the present their start was."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mage_pipeline.rollout.memory import Memory, recall
from mage_pipeline.rollout.prompts import PastEpisode, Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Case


class Bank:
    def __init__(self, cases: Sequence[Case], shown: int) -> None:
        from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import, and most runs have no bank.

        # A stable sort by similarity then leaves the better, and then the newer, of equally similar cases first.
        self._cases, self._shown = sorted(cases, key=lambda case: case.reward)[::-1], shown
        self._words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), alternate_sign=False)
        self._vectors = self._words.transform([case.known for case in self._cases])
        self.recall = lru_cache(maxsize=1024)(self._recall)  # Many trials meet the same situation.

    def _recall(self, situation: Situation) -> tuple[str, ...]:
        """The recaps of the nearest cases, by the cosine of their words and pairs of words."""
        query = self._words.transform([known_text(situation.memory, situation.observation)])
        nearest = np.argsort(-(self._vectors @ query.T).toarray()[:, 0].round(9), kind="stable")
        return tuple(dict.fromkeys(self._cases[index].recap for index in nearest))[: self._shown]


def grow_bank(cases: Sequence[Case], rollouts: Rollouts, spec: AgentSpec, size: int) -> list[Case]:
    """The newest `size` distinct cases, once those of the rollouts' episodes have joined. The oldest come first."""
    pasts = recall(rollouts.episodes, rollouts.steps)
    openings = {
        (step.trial, step.episode): step.anchor for step in rollouts.steps if (step.phase, step.turn) == ("play", 0)
    }
    added = [
        Case(known_text(Memory(spec, pasts[row.trial]).shown(row.episode), opening), row.recap, row.reward)
        for row in sorted(rollouts.episodes, key=lambda row: row.trial)
        if (opening := openings.get((row.trial, row.episode))) is not None
    ]
    newest_first = {(case.known, case.recap): case for case in reversed([*cases, *added])}
    return [*newest_first.values()][:size][::-1]


def known_text(memory: Sequence[PastEpisode], observation: str) -> str:
    return " ".join(filter(None, [*(text for past in memory for text in (past.recap, past.note)), observation]))
