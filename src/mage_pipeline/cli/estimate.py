"""The command that projects a run's cost from one real iteration, which is then thrown away."""

import json
import resource
import sys
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated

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

_TOLERATED_SHARE = 0.05


def estimate(
    params: Params = PARAMS,
    groups: Annotated[int | None, typer.Option(min=1, help="On a CPU, play so many groups and scale up.")] = None,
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


def _measure(experiment: Experiment, groups: int | None) -> Estimate:
    from mage_pipeline.evaluation.controls import memory_controls
    from mage_pipeline.models.loading import choose_device
    from mage_pipeline.training.trainer import Trainer

    settings, source = experiment.settings, base_model(experiment)
    rollout, iterations, members = settings.rollout, settings.train.iterations, len(experiment.members)
    # A GPU or a server takes as long as its slowest reply, so a part of a batch says nothing about the whole.
    grows = choose_device(settings.model) == "cpu" and choose_engine(settings, source) == "transformers"
    count = min(groups, rollout.groups) if groups and grows else rollout.groups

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
        say("Playing one iteration." if count == rollout.groups else f"Playing {count} of {rollout.groups} groups.")
        trials, metrics = trainer.iterate(first, into := Checkpoint(Path(folder, "next")), _part(experiment, count))
        checkpoint_bytes = sum(file.stat().st_size for file in into.folder.rglob("*") if file.is_file())

    scale = members * rollout.groups / count
    sampling, update = scale * metrics["seconds/sampling"], scale * metrics["seconds/update"]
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
    if count < rollout.groups:
        warnings.append("These times may be far too long, since the trials of a whole batch share more of their work.")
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


def _part(experiment: Experiment, count: int) -> list[Matchup]:
    """The groups to play are evenly spaced, since groups come in the order of their opponents."""
    chosen = {index * experiment.settings.rollout.groups // count for index in range(count)}
    return [matchup for matchup in training_matchups(experiment, 1) if matchup.group in chosen]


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
