"""What a player knows of a trial's earlier episodes. Within a trial, nothing else about it can change."""

from dataclasses import dataclass, field
from itertools import islice

from mage_pipeline.prompts import PastEpisode, Situation
from mage_pipeline.prompts.spec import AgentSpec


@dataclass
class Memory:
    """One player's records and notes, oldest first. Its spec says how much of them a prompt shows."""

    spec: AgentSpec | None
    episodes: list[PastEpisode] = field(default_factory=list)
    is_injected: bool = False
    """A control can give a player another memory than its own. The player then adds nothing to it."""

    @property
    def takes_notes(self) -> bool:
        return bool(self.spec and self.spec.reflects) and not self.is_injected

    def add(self, recap: str) -> None:
        if not self.is_injected:
            self.episodes.append(PastEpisode(len(self.episodes), recap, ""))

    def note(self, text: str) -> None:
        """Keep a note on the newest episode."""
        self.episodes[-1] = self.episodes[-1]._replace(note=text)

    def shown(self, episode: int) -> tuple[PastEpisode, ...]:
        """What the player is shown in that episode."""
        if not self.spec or self.spec.memory == "none":
            return ()
        earlier = (past for past in reversed(self.episodes) if past.episode < episode)
        if self.spec.memory == "reflection":
            earlier = (past._replace(recap="") for past in earlier)
        return tuple(islice((past for past in earlier if past.recap or past.note), self.spec.max_memories))[::-1]

    def looking_back(self) -> Situation:
        """What the writer of a note sees: the record of the newest episode, and its memory of those before."""
        last = self.episodes[-1]
        return Situation(last.episode + 1, self.shown(last.episode), recap=last.recap)
