"""What the learners did in one iteration, and its record in the run's history."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mage_pipeline.experiment import TUNED
from mage_pipeline.files import read_json, write_json
from mage_pipeline.history import TIME_LIMIT
from mage_pipeline.models.checkpoint import PEERS, read_traits
from mage_pipeline.population.learners import Heir, diversity, select, validation_score
from mage_pipeline.report.metrics import reward_by_episode, rollout_metrics
from mage_pipeline.rollout.faults import timed_out
from mage_pipeline.seeds import derive
from mage_pipeline.tables import ADVANTAGES, EPISODES, FAILURES, MATCHUPS
from mage_pipeline.tasks.playing import kept_rows, rows
from mage_pipeline.tasks.run import Ref, Run


class Round(NamedTuple):
    """The outputs of one learner's tasks."""

    played: Sequence[Ref]
    advantages: Ref
    updated: Ref


class Selection(NamedTuple):
    leader: int
    heirs: Sequence[Heir]
    metrics: dict[str, float]


def judge(run: Run, iteration: int, rounds: Sequence[Round], validations: Sequence[Ref]) -> Selection:
    settings = run.experiment.settings
    episodes = [list(rows(run, EPISODES, [each])) for each in validations]
    scores = [validation_score(each) for each in episodes]
    traits = [read_traits(run.path(each.updated) / "checkpoint") for each in rounds]
    heirs = select(settings.learners, scores, traits, derive(settings.seed, "selection", iteration))
    metrics = {"learners/diversity": diversity(episodes)}
    for number, (score, heir) in enumerate(zip(scores, heirs, strict=True)):
        metrics |= {f"learners/{number}/validation": score, f"learners/{number}/parent": heir.parent}
    return Selection(scores.index(max(scores)), heirs, metrics)


def file_rounds(run: Run, rounds: Sequence[Round], selection: Selection, into: Path) -> dict[str, float]:
    """Like a checkpoint, the folder is the leader's and holds the others'. Returns the iteration's metrics."""
    folders = [into if number == selection.leader else into / PEERS / str(number) for number in range(len(rounds))]
    own = [_file_round(run, *pair) for pair in zip(rounds, folders, strict=True)]
    metrics = own[selection.leader] | selection.metrics
    if len(rounds) > 1:
        metrics["learners/leader"] = selection.leader
        for number, each in enumerate(rounds):
            traits = read_traits(run.path(each.updated) / "checkpoint")
            metrics |= {f"learners/{number}/{name}": traits[name] for name in TUNED if name in traits}
            metrics[f"learners/{number}/reward"] = reward_by_episode(own[number])[-1]
        write_json(into / "metrics.json", metrics)
    return metrics


def _file_round(run: Run, done: Round, into: Path) -> dict[str, float]:
    played, advantages, updated = done
    episodes, steps = kept_rows(run, EPISODES, played), list(rows(run, ADVANTAGES, [advantages]))
    seconds: dict[str, float] = defaultdict(float)
    for ref in (*played, advantages, updated):
        seconds[f"seconds/{ref.task}"] += ref.seconds / ref.shard[1]
    metrics: dict[str, float] = (
        rollout_metrics(episodes, steps, run.episodes) | read_json(run.path(updated) / "metrics.json") | seconds
    )
    failures = list(rows(run, FAILURES, played))
    metrics["failed_share"] = len(failures) / (len(failures) + len({each.trial for each in episodes}))
    if failures:
        FAILURES.write(into / FAILURES.file, failures)
    if any(map(timed_out, failures)):
        metrics[TIME_LIMIT] = run.experiment.settings.env.timeout
    EPISODES.write(into / EPISODES.file, episodes)
    shutil.copyfile(run.path(played[0]) / MATCHUPS.file, into / MATCHUPS.file)
    shutil.copyfile(run.path(advantages) / ADVANTAGES.file, into / ADVANTAGES.file)
    write_json(into / "metrics.json", metrics)
    return metrics
