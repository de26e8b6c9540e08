"""A batch of trials, as far as it has been played."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mage_pipeline.storage import tables
from mage_pipeline.storage.parquet import Table
from mage_pipeline.storage.tables import (
    CreditedStep,
    Episode,
    Failure,
    LentMemory,
    LinkedNote,
    Matchup,
    Step,
    as_exchange,
)

ALL = "all"
"""In results and metrics, the name that stands for every opponent."""

_FILES: dict[str, tuple[str, Table[Any]]] = {
    "matchups": ("", tables.MATCHUPS),
    "episodes": ("", tables.EPISODES),
    "steps": ("", tables.STEPS),
    "advantages": ("", tables.ADVANTAGES),
    "failures": ("", tables.FAILURES),
    "lent": ("", tables.MEMORIES),
    "opponent_episodes": ("opponents", tables.EPISODES),
    "opponent_notes": ("opponents", tables.STEPS),
    "linked_notes": ("", tables.NOTES),
}
"""For each field of `Rollouts`, its subfolder and table."""


@dataclass(frozen=True)
class Rollouts:
    """The rows of a batch of trials. They are all its state, so no live game needs to outlast an episode."""

    matchups: Sequence[Matchup] = ()
    episodes: Sequence[Episode] = ()
    steps: Sequence[Step] = ()
    """The agent's replies: its actions and its notes."""
    advantages: Sequence[CreditedStep] = ()
    """The steps again, once credit has been assigned."""
    failures: Sequence[Failure] = ()
    lent: Sequence[LentMemory] = ()
    """For a control: the memories that its trials are shown in place of their own."""
    opponent_episodes: Sequence[Episode] = ()
    """The episodes as opponents with a memory saw them. Neither these nor their notes are trained on."""
    opponent_notes: Sequence[Step] = ()
    linked_notes: Sequence[LinkedNote] = ()
    """All the notes of A-MEM, once those of these trials have joined."""

    def __add__(self, later: "Rollouts") -> "Rollouts":
        added = vars(later) | {"failures": [self._with_earlier_steps(failure) for failure in later.failures]}
        return Rollouts(**{name: [*rows, *added[name]] for name, rows in vars(self).items()})

    def _with_earlier_steps(self, failure: Failure) -> Failure:
        """A failure takes its trial's steps into its transcript, since they will be dropped from the tables."""
        earlier = [as_exchange(s, s.episode, s.turn, s.phase) for s in self.steps if s.trial == failure.trial]
        if failure.transcript is None or failure.transcript[: len(earlier)] == earlier:
            return failure
        return replace(failure, transcript=[*earlier, *failure.transcript])

    def continues(self, earlier: "Rollouts") -> bool:
        """Whether these were made by adding rows to `earlier`, in this process."""
        tables = zip(vars(self).values(), vars(earlier).values(), strict=True)
        return all(len(own) >= len(old) and own[len(old) - 1] is old[-1] for own, old in tables if old)

    def since(self, earlier: "Rollouts") -> "Rollouts":
        """The rows that have been added to `earlier`."""
        return Rollouts(**{name: rows[len(vars(earlier)[name]) :] for name, rows in vars(self).items()})

    def without_failed(self) -> Self:
        """The rollouts without the episodes and steps of any trial that failed."""
        failed = {failure.trial for failure in self.failures}
        return replace(
            self,
            episodes=[episode for episode in self.episodes if episode.trial not in failed],
            steps=[step for step in self.steps if step.trial not in failed],
        )

    def save(self, folder: Path) -> None:
        """Write a table for each field that has rows."""
        for name, (subfolder, table) in _FILES.items():
            if rows := getattr(self, name):
                table.write(folder / subfolder / table.file, rows)

    @classmethod
    def load(cls, folder: Path) -> Self:
        files = {name: (folder / subfolder / table.file, table) for name, (subfolder, table) in _FILES.items()}
        return cls(**{name: table.read(file) for name, (file, table) in files.items() if file.exists()})


def whole_trials(episodes: Iterable[Episode], length: int) -> dict[tuple[str, int], list[Episode]]:
    """`length` episodes for each opponent and trial.

    A trial that has stopped keeps its last result. Dropping it would leave only the hard ones in later episodes.
    """
    by_trial: dict[tuple[str, int], list[Episode]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: (episode.opponent, episode.trial, episode.episode)):
        by_trial[episode.opponent, episode.trial].append(episode)
    return {key: trial + trial[-1:] * (length - len(trial)) for key, trial in by_trial.items()}
