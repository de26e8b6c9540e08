"""The command that projects a run's cost from one real iteration, which is then thrown away."""

import json
import resource
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated, NamedTuple

import typer

from mage_pipeline.cli.options import PARAMS, AsJson, Params
from mage_pipeline.config import Settings
from mage_pipeline.core.types import Matchup, steps_of
from mage_pipeline.engines.auto import AutoEngine, choose_engine
from mage_pipeline.errors import exit_on_error
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.experiment.trials import evaluation_matchups, training_matchups
from mage_pipeline.log import say
from mage_pipeline.report.diagnosis import reply_faults
from mage_pipeline.report.progress import why_idle
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import remove

_TOLERATED_SHARE = 0.05
_TIMES, _QUICK_SECONDS = ("seconds/sampling", "seconds/update"), 5


def estimate(
    params: Params = PARAMS,
    groups: Annotated[int | None, typer.Option(min=1, help="Scale up from so many groups, or more if quick.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play and learn from one iteration, keep nothing, and project the run's hours, tokens and memory."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        cost = _measure(load_experiment(params), groups)
    print(json.dumps(vars(cost), indent=2) if as_json else _describe(cost))


@dataclass(frozen=True)
class Estimate:
    engine: str
    iterations: int
    sampling_seconds: float
    update_seconds: float
    training_hours: float
    evaluation_hours: float
    prompt_tokens: int
    sampled_tokens: int
    memory_gigabytes: float
    gpu_gigabytes: float | None
    checkpoint_gigabytes: float
    cut_off_share: float
    warnings: list[str]


class _Batch(NamedTuple):
    groups: int
    metrics: dict[str, float]


def _measure(experiment: Experiment, groups: int | None) -> Estimate:
    from mage_pipeline.evaluation.controls import memory_controls
    from mage_pipeline.training.trainer import Trainer

    settings, source = experiment.settings, base_model(experiment)
    rollout, iterations, members = settings.rollout, settings.train.iterations, len(experiment.members)
    batches: list[_Batch] = []

    (work := experiment.games[0].work).mkdir(parents=True, exist_ok=True)  # A vLLM server can read checkpoints there.
    with (
        TemporaryDirectory(prefix="estimate-", dir=work) as folder,
        closing(AutoEngine(settings)) as engine,
        closing(Trainer(experiment, source, [engine])) as trainer,
    ):
        started = perf_counter()
        trainer.start(first := Checkpoint(Path(folder, "first")))
        engine.load(Weights(source, first), rollout.max_prompt_tokens + rollout.reply_limit)
        starting = perf_counter() - started
        while count := _next_size(batches, groups or rollout.groups, rollout.groups):
            say("Playing one iteration." if count == rollout.groups else f"Playing {count} of {rollout.groups} groups.")
            into = Checkpoint(Path(folder, str(number := len(batches) + 1)))
            trials, metrics = trainer.iterate(first, into, _part(experiment, number, count))
            batches.append(_Batch(count, metrics))
            checkpoint_bytes = sum(file.stat().st_size for file in into.folder.rglob("*") if file.is_file())
            remove(into.folder)

    scale = members * rollout.groups / batches[-1].groups
    sampling, update = (members * _project(batches, key, rollout.groups) for key in _TIMES)
    trained = members * rollout.groups * rollout.group_size * settings.trial.episodes
    evaluated = settings.evaluation_episodes * sum(
        len(evaluation_matchups(setup)) * (2 + settings.warms_up + len(memory_controls(setup)))
        for setup in experiment.games
    )
    iterating = iterations * (max(sampling, update) if settings.train.overlap else sampling + update)
    validated = _count_validations(settings) * settings.validation_trials * settings.evaluation_episodes
    warnings = list(reply_faults(metrics, _TOLERATED_SHARE).values())
    if reason := why_idle(steps_of(trials), settings):
        warnings.append(f"In this iteration, {reason}")
    if settings.ray.address:
        warnings.append("These times are for one engine. Ray's workers divide those of sampling and evaluation.")
    return Estimate(
        engine=choose_engine(settings, source),
        iterations=iterations,
        sampling_seconds=sampling,
        update_seconds=update,
        training_hours=(starting + iterating + sampling * validated / trained) / 3600,
        evaluation_hours=sampling * evaluated / trained / 3600,
        prompt_tokens=round(iterations * scale * metrics["tokens/prompt"]),
        sampled_tokens=round(iterations * scale * metrics["tokens/sampled"]),
        memory_gigabytes=_peak_memory(settings.train.processes) / 1e9,
        gpu_gigabytes=metrics.get("gpu_gigabytes"),
        checkpoint_gigabytes=checkpoint_bytes / 1e9,
        cut_off_share=metrics["cut_off_share"],
        warnings=warnings,
    )


def _count_validations(settings: Settings) -> int:
    """The leader plays each validation, the other learners join it at a selection, and the first checkpoint once."""
    iterations, others = settings.train.iterations, len(settings.learners.members) - 1
    every, select_every = settings.validation.every, settings.learners.select_every
    selections = iterations // select_every if others else 0
    both = iterations // lcm(every, select_every) if every and others else 0
    count = (others + 1) * selections + (iterations // every if every else 0) - both
    return count + bool(count)


def _next_size(batches: Sequence[_Batch], asked: int, whole: int) -> int | None:
    """The groups to play next. The first batch pays for what is done only once, and the second shows the fixed cost."""
    if asked >= whole:
        return None if batches else whole
    if len(batches) < 3:
        return (1, 1, max(asked, 2))[len(batches)]
    # A quick batch is mostly fixed cost and noise, and its trials may share far more with a larger one.
    groups, metrics = batches[-1]
    return min(4 * groups, whole) if groups < whole and sum(metrics[key] for key in _TIMES) < _QUICK_SECONDS else None


def _part(experiment: Experiment, iteration: int, count: int) -> list[Matchup]:
    """The groups to play are evenly spaced, since groups come in the order of their opponents."""
    chosen = {index * experiment.settings.rollout.groups // count for index in range(count)}
    return [matchup for matchup in training_matchups(experiment, iteration) if matchup.group in chosen]


def _project(batches: Sequence[_Batch], key: str, whole: int) -> float:
    """The seconds for all groups, on the line through the last two batches. A fixed cost thus counts only once."""
    seconds, groups = batches[-1].metrics[key], batches[-1].groups
    if groups == whole:
        return seconds
    per_group = (seconds - batches[-2].metrics[key]) / (groups - batches[-2].groups)
    return seconds + (whole - groups) * min(max(per_group, 0), seconds / groups)


def _describe(cost: Estimate) -> str:
    gpu = f", and {cost.gpu_gigabytes:.1f} GB on each learner's GPU" if cost.gpu_gigabytes else ""
    lines = [
        f"Sampling      {cost.sampling_seconds:.1f} s an iteration, with {cost.engine}",
        f"Update        {cost.update_seconds:.1f} s an iteration",
        f"Training      {cost.training_hours:.2f} hours for {cost.iterations} iterations",
        f"Evaluation    {cost.evaluation_hours:.2f} hours, controls included",
        f"Tokens        {cost.sampled_tokens:,} sampled, after {cost.prompt_tokens:,} of prompts",
        f"Memory        {cost.memory_gigabytes:.1f} GB{gpu}",
        f"A checkpoint  {cost.checkpoint_gigabytes:.3f} GB",
    ]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in cost.warnings)])


def _peak_memory(processes: int) -> int:
    """The peak memory in bytes of this process, and of the learners that it has started."""
    own, child = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return (own + (processes * child if processes > 1 else 0)) * (1 if sys.platform == "darwin" else 1024)
