"""What a player knows of a trial's earlier episodes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from mage_pipeline.rollout.prompts import PastEpisode, Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.storage.tables import Episode, Step


@dataclass
class Memory:
    """One player's records and notes, oldest first. Its spec says how much of them a prompt shows."""

    spec: AgentSpec
    episodes: list[PastEpisode] = field(default_factory=list)

    def add(self, recap: str) -> None:
        self.episodes.append(PastEpisode(len(self.episodes), recap, ""))

    def note(self, text: str) -> None:
        """Keep a note on the newest episode."""
        self.episodes[-1] = self.episodes[-1]._replace(note=text)

    def shown(self, episode: int) -> tuple[PastEpisode, ...]:
        """What the player is shown in that episode."""
        earlier = (past for past in reversed(self.episodes) if past.episode < episode)
        if self.spec.memory not in ("history", "both"):
            earlier = (past._replace(recap="") for past in earlier)
        return tuple(islice((past for past in earlier if past.recap or past.note), self.spec.max_memories))[::-1]

    def looking_back(self) -> Situation:
        """What the writer of a note sees: the record of the newest episode, and its memory of those before."""
        last = self.episodes[-1]
        return Situation(last.episode + 1, self.shown(last.episode), recap=last.recap)


Pasts = defaultdict[int, list[PastEpisode]]
"""The episodes of each trial's `Memory`."""


def recall(episodes: Iterable[Episode], steps: Iterable[Step], pasts: Pasts | None = None) -> Pasts:
    """The memories in one player's stored rows. Given the `pasts` of its earlier rows, it adds to those."""
    pasts = defaultdict(list) if pasts is None else pasts
    for row in episodes:
        pasts[row.trial].append(PastEpisode(row.episode, row.recap, ""))
    # A note carries the number of the episode that it precedes. Of a form's steps, the last holds the whole note.
    for step in steps:
        if step.phase == "reflect" and step.answer:
            past = pasts[step.trial]
            past[step.episode - 1] = past[step.episode - 1]._replace(note=step.answer)
    return pasts
