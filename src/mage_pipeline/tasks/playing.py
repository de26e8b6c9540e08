"""The tasks that training and evaluation share. `played` is the matchups and then each task's output so far."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mage_pipeline.parquet import Table
from mage_pipeline.rollout import episode, reflection
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.tables import EPISODES, MATCHUPS, MEMORIES, STEPS
from mage_pipeline.tasks.caching import sharded
from mage_pipeline.tasks.run import Agent, Ref, Run

RowT = TypeVar("RowT")


@sharded
def play_episode(run: Run, into: Path, agent: Agent, played: Sequence[Ref]) -> None:
    episodes, steps = episode.play_episode(run.experiment, run.seat(agent), trials_so_far(run, played))
    EPISODES.write(into / EPISODES.file, episodes)
    STEPS.write(into / STEPS.file, steps)


@sharded
def synthesize_reflections(run: Run, into: Path, agent: Agent, played: Sequence[Ref]) -> None:
    notes = reflection.reflect(run.experiment.settings.trial, run.seat(agent), trials_so_far(run, played))
    STEPS.write(into / STEPS.file, notes)


def rows(run: Run, table: Table[RowT], refs: Sequence[Ref]) -> Iterator[RowT]:
    for ref in refs:
        if (file := run.path(ref) / table.file).exists():
            yield from table.recall(file)


def trials_so_far(run: Run, played: Sequence[Ref]) -> Trials:
    reflections = [ref for ref in played if ref.task == synthesize_reflections.__name__]
    lent = rows(run, MEMORIES, played) if (run.path(played[0]) / MEMORIES.file).exists() else None
    trials = Trials(run.shard.take(list(rows(run, MATCHUPS, played))), lent)
    trials.record(rows(run, EPISODES, played), rows(run, STEPS, reflections))
    return trials
