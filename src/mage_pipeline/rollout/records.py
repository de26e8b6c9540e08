"""A batch's rows, sorted by trial. They are read once, however many episodes follow."""

from collections import defaultdict

from mage_pipeline.envs import Move
from mage_pipeline.rollout.memory import Pasts, recall
from mage_pipeline.rollout.prompts import PastEpisode
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode


class TrialRecords:
    """Every attribute is keyed by the trial's number."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._read = Rollouts()
        self.episodes: dict[int, list[Episode]] = defaultdict(list)
        self.moves: dict[int, list[list[Move]]] = defaultdict(list)
        self.succeeded: set[int] = set()
        self.own: Pasts = defaultdict(list)
        self.opponents: Pasts = defaultdict(list)
        self.lent: Pasts = defaultdict(list)

    def catch_up(self, rollouts: Rollouts) -> None:
        """Read the rows that are new, or all of them if these rollouts do not continue the last."""
        if not rollouts.continues(self._read):
            self._clear()
        new, self._read = rollouts.since(self._read), rollouts
        for episode in new.episodes:
            self.episodes[episode.trial].append(episode)
            self.moves[episode.trial].append(list(map(Move, episode.movers, episode.actions)))
        self.succeeded.update(episode.trial for episode in new.episodes if episode.success)
        for row in new.lent:
            self.lent[row.trial].append(PastEpisode(row.episode, row.recap, row.note))
        recall(new.episodes, new.steps, self.own)
        recall(new.opponent_episodes, new.opponent_notes, self.opponents)
