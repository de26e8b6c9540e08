"""A trial so far, and what the agent remembers of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from mage_pipeline.config import TrialConfig
from mage_pipeline.pools import SNAPSHOT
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
    rival: "Trial | None" = None
    """Against a snapshot: the same trial as that sees and remembers it."""

    def goes_on(self, settings: TrialConfig) -> bool:
        return not (self.failure or (settings.stop_on_success and any(episode.success for episode in self.episodes)))

    def memory(self, settings: TrialConfig, before: int | None = None) -> tuple[Memory, ...]:
        episodes = self.episodes[:before]
        if self.lent is not None:
            return remembered([entry for entry in self.lent if entry.episode < len(episodes)], settings)
        return remembered(
            [Memory(past.episode, past.recap, self.notes.get(past.episode, "")) for past in episodes], settings
        )


def remembered(episodes: Iterable[Memory], settings: TrialConfig) -> tuple[Memory, ...]:
    """What the memory mode shows of them."""
    shown = (each if settings.memory in ("history", "both") else each._replace(recap="") for each in episodes)
    return tuple(each for each in shown if each.recap or each.note)[-(settings.max_memories or 0) :]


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
        for trial in self:
            if (own := trial.matchup).opponent.startswith(SNAPSHOT):
                trial.rival = Trial(replace(own, seat=1 - own.seat, policy_seed=own.world_seed))

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._by_number.values())

    @property
    def failures(self) -> list[Failure]:
        return [trial.failure for trial in self if trial.failure]

    def record(
        self,
        episodes: Iterable[Episode] = (),
        steps: Iterable[Step] = (),
        failures: Iterable[Failure] = (),
        of_rivals: bool = False,
    ) -> None:
        trials = {each.matchup.trial: each.rival for each in self if each.rival} if of_rivals else self._by_number
        for failure in failures:
            trials[failure.trial].failure = failure
        for episode in episodes:
            trials[episode.trial].episodes.append(episode)
        for step in steps:
            if step.phase == "reflect" and step.answer:
                trials[step.trial].notes[step.episode - 1] = step.answer

    def ongoing(self, settings: TrialConfig) -> list[Trial]:
        return [trial for trial in self if trial.goes_on(settings)]
