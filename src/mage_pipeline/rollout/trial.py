"""A trial so far, and what the agent remembers of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mage_pipeline.config import TrialConfig
from mage_pipeline.prompts import Memory
from mage_pipeline.tables import Episode, Failure, LentMemory, Matchup, Step


@dataclass
class Trial:
    matchup: Matchup
    episodes: list[Episode] = field(default_factory=list)
    notes: dict[int, str] = field(default_factory=dict)
    """By the episode that each is about."""
    lent: list[Memory] | None = None
    """For a control: what it remembers in place of its own episodes."""
    failure: Failure | None = None

    def goes_on(self, settings: TrialConfig) -> bool:
        return not (self.failure or (settings.stop_on_success and any(episode.success for episode in self.episodes)))

    def memory(self, settings: TrialConfig, before: int | None = None) -> tuple[Memory, ...]:
        if self.lent is not None:
            return tuple(entry for entry in self.lent if entry.episode < len(self.episodes[:before]))
        recaps = settings.memory in ("history", "both")
        entries = (
            Memory(past.episode, past.recap if recaps else "", self.notes.get(past.episode, ""))
            for past in self.episodes[:before]
        )
        return tuple(entry for entry in entries if entry.recap or entry.note)


class Trials:
    """A batch of trials. It can be rebuilt from stored rows, so no live game needs to outlast an episode."""

    def __init__(self, matchups: Iterable[Matchup], lent: Iterable[LentMemory] | None = None, out_of: int = 0) -> None:
        """`out_of`: the size of the whole batch, if this is a shard of it."""
        memories: dict[int, list[Memory]] = defaultdict(list)
        for entry in lent or ():
            memories[entry.trial].append(Memory(entry.episode, entry.recap, entry.note))
        self._by_number = {
            each.trial: Trial(each, lent=None if lent is None else memories[each.trial]) for each in matchups
        }
        self.out_of = out_of or len(self._by_number)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._by_number.values())

    @property
    def failures(self) -> list[Failure]:
        return [trial.failure for trial in self if trial.failure]

    def record(
        self, episodes: Iterable[Episode] = (), steps: Iterable[Step] = (), failures: Iterable[Failure] = ()
    ) -> None:
        for failure in failures:
            self._by_number[failure.trial].failure = failure
        for episode in episodes:
            self._by_number[episode.trial].episodes.append(episode)
        for step in steps:
            if step.phase == "reflect" and step.answer:
                self._by_number[step.trial].notes[step.episode - 1] = step.answer

    def ongoing(self, settings: TrialConfig) -> list[Trial]:
        return [trial for trial in self if trial.goes_on(settings)]
