"""An external memory: episodes of past trials, recalled by how like the present their start was."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from mage_pipeline.core.players import Wrapper
from mage_pipeline.core.types import Decision, Player, Trial, Turn, finished
from mage_pipeline.engines.futures import Future
from mage_pipeline.prompts import PastEpisode, Situation
from mage_pipeline.storage.parquet import Table


@dataclass(frozen=True)
class Case:
    """An episode in the bank: what the agent knew as it began, and how it went."""

    known: str
    recap: str
    reward: float


BANK = Table("bank", Case, ["known", "recap"])


class Bank:
    """The newest `size` distinct cases, oldest first."""

    def __init__(self, shown: int, size: int = 0) -> None:
        self.shown, self.size, self.cases = shown, size, list[Case]()

    def learn(self, trials: Sequence[Trial]) -> None:
        added = [
            Case(known_text(trial.agent.memory.shown(step.episode), step.anchor), episode.recap, episode.reward)
            for trial in finished(trials)
            for step in trial.agent.steps
            if (step.phase, step.turn) == ("play", 0)
            for episode in [trial.agent.episodes[step.episode]]
        ]
        newest_first = {(case.known, case.recap): case for case in reversed([*self.cases, *added])}
        self.cases = [*newest_first.values()][: self.size][::-1]

    def index(self) -> Callable[[str], Iterable[str]]:
        """Finds the recaps of the cases nearest to a text, by the cosine of their words and pairs of words."""
        from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import, and most runs have no bank.

        # A stable sort by similarity then leaves the better, and then the newer, of equally similar cases first.
        cases = sorted(self.cases, key=lambda case: case.reward)[::-1]
        words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), alternate_sign=False)
        vectors = words.transform([case.known for case in cases])

        def search(text: str) -> Iterable[str]:
            nearest = np.argsort(-(vectors @ words.transform([text]).T).toarray()[:, 0].round(9), kind="stable")
            return islice(dict.fromkeys(cases[index].recap for index in nearest), self.shown)

        return search

    def state_dict(self) -> dict[Any, Any]:
        return {BANK: self.cases}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self.cases = state[BANK]


class WithBank(Wrapper):
    """Shows a player, at each turn, what `search` finds for all that it knows."""

    def __init__(self, player: Player, search: Callable[[str], Iterable[str]]) -> None:
        super().__init__(player)
        self.recall = lru_cache(maxsize=1024)(lambda text: tuple(search(text)))  # Many trials meet the same situation.

    def act(self, turns: Sequence[Turn]) -> Iterable[Decision | Future[Decision]]:
        return self.player.act([replace(turn, situation=self._with_cases(turn.situation)) for turn in turns])

    def _with_cases(self, situation: Situation) -> Situation:
        return situation._replace(cases=self.recall(known_text(situation.memory, situation.observation)))


def known_text(memory: Sequence[PastEpisode], observation: str) -> str:
    return " ".join(filter(None, [*(text for past in memory for text in (past.recap, past.note)), observation]))
