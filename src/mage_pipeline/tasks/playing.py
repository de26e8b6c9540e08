"""The tasks that training and evaluation share. `played` is the matchups and then each task's output so far."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mage_pipeline.files import remove
from mage_pipeline.parquet import Table
from mage_pipeline.rollout import episode, reflection
from mage_pipeline.rollout.faults import review_failures
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.tables import EPISODES, FAILURES, MATCHUPS, MEMORIES, STEPS, Episode, Step
from mage_pipeline.tasks.caching import sharded
from mage_pipeline.tasks.run import Agent, Ref, Run

RowT = TypeVar("RowT")
TrialRowT = TypeVar("TrialRowT", Episode, Step)
_RIVALS = "rivals"
"""Holds what snapshots saw and wrote. None of it is trained on."""


@sharded
def play_episode(run: Run, into: Path, agent: Agent, played: Sequence[Ref]) -> None:
    trials = trials_so_far(run, played)
    earlier = trials.failures
    episodes, steps = episode.play_episode(run.experiment, run.seat(agent), trials, run.seat_snapshots(agent))
    if failures := [each for each in trials.failures if each not in earlier]:
        FAILURES.write(into / FAILURES.file, failures)
    EPISODES.write(into / EPISODES.file, episodes)
    STEPS.write(into / STEPS.file, steps)
    finished = {each.trial for each in episodes}
    if seen := [each.rival.episodes[-1] for each in trials if each.rival and each.matchup.trial in finished]:
        EPISODES.write(into / _RIVALS / EPISODES.file, seen)


@sharded
def synthesize_reflections(run: Run, into: Path, agent: Agent, played: Sequence[Ref]) -> None:
    settings, trials = run.experiment.settings.trial, trials_so_far(run, played)
    STEPS.write(into / STEPS.file, reflection.reflect(settings, run.seat(agent), trials))
    if notes := reflection.reflect_as_rivals(settings, run.seat_snapshots(agent), trials):
        STEPS.write(into / _RIVALS / STEPS.file, notes)


def rows(run: Run, table: Table[RowT], refs: Sequence[Ref], folder: str = "") -> Iterator[RowT]:
    for ref in refs:
        if (file := run.path(ref) / folder / table.file).exists():
            yield from table.recall(file)


def kept_rows(run: Run, table: Table[TrialRowT], played: Sequence[Ref]) -> list[TrialRowT]:
    """Those of the trials that never failed."""
    lost = {failure.trial for failure in rows(run, FAILURES, played)}
    return [row for row in rows(run, table, played) if row.trial not in lost]


def review_trials(run: Run, played: Sequence[Ref]) -> None:
    """Report the failed ones, or stop if they are too many."""
    failures, matchups = list(rows(run, FAILURES, played)), list(rows(run, MATCHUPS, played))
    review_failures(failures, matchups, run.experiment.settings.env, by_opponent=run.evaluating)


def forget_failures(run: Run) -> None:
    """Their cause may have passed, or a time limit been raised, so a new flow run plays them again."""
    for file in list(run.scratch.glob(f"*/{FAILURES.file}")):
        remove(file.parent)


def trials_so_far(run: Run, played: Sequence[Ref]) -> Trials:
    reflections = [ref for ref in played if ref.task == synthesize_reflections.__name__]
    lent = rows(run, MEMORIES, played) if (run.path(played[0]) / MEMORIES.file).exists() else None
    matchups = list(rows(run, MATCHUPS, played))
    trials = Trials(run.shard.take(matchups), lent, out_of=len(matchups))
    trials.record(rows(run, EPISODES, played), rows(run, STEPS, reflections), rows(run, FAILURES, played))
    trials.record(rows(run, EPISODES, played, _RIVALS), rows(run, STEPS, reflections, _RIVALS), of_rivals=True)
    return trials
