"""What a run will cost, projected from one real iteration that is then thrown away."""

import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from mage_pipeline.engines.selection import choose_engine, open_engine
from mage_pipeline.evaluation.controls import memory_controls
from mage_pipeline.experiment import Experiment
from mage_pipeline.learner.advantages import credit_steps
from mage_pipeline.learner.checkpoints import first_checkpoint, next_checkpoint
from mage_pipeline.models.loading import check_learners, load_codec
from mage_pipeline.models.source import pin_model
from mage_pipeline.population.sampling import evaluation_matchups, sample_matchups
from mage_pipeline.report.idling import why_idle
from mage_pipeline.report.metrics import rollout_metrics
from mage_pipeline.report.progress import say, step_warnings
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.rollout.trial import Trials

_TOLERATED_SHARE = 0.05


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


def estimate(experiment: Experiment, groups: int | None = None) -> Estimate:
    """`groups`: play only so many, and scale up."""
    check_learners(experiment.settings)
    settings, source = experiment.settings, pin_model(experiment.settings.model)
    rollout, iterations = settings.rollout, settings.train.iterations
    matchups = sample_matchups(experiment, 1)
    # Evenly spaced, since groups come in the order of their opponents.
    count = min(groups or rollout.groups, rollout.groups)
    chosen = {index * rollout.groups // count for index in range(count)}
    scale = len(experiment.learners) * rollout.groups / count

    experiment.work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="estimate-", dir=experiment.work) as folder:  # Where a vLLM server can read it.
        first, second = Path(folder, "first"), Path(folder, "second")
        started = perf_counter()
        first_checkpoint(experiment, source, first, say)
        agent = seat_model(experiment, open_engine(settings, source, first), load_codec(source))
        say("Playing one iteration.")
        ready = perf_counter()
        episodes, steps = play_trials(
            experiment, agent, Trials(each for each in matchups if each.group in chosen), settings.trial.episodes
        )
        played = perf_counter()
        credited = credit_steps(experiment, steps, {})
        metrics = next_checkpoint(settings, first, credited, {}, second)
        sampling, update = scale * (played - ready), scale * (perf_counter() - played)
        checkpoint_bytes = sum(file.stat().st_size for file in second.rglob("*") if file.is_file())

    metrics |= rollout_metrics(episodes, credited, settings.trial.episodes)
    agents = 2 + settings.warms_up + len(memory_controls(experiment))
    evaluated = len(evaluation_matchups(experiment)) * settings.evaluation_episodes * agents
    warnings = list(step_warnings(metrics, _TOLERATED_SHARE).values())
    if reason := why_idle(credited, settings):
        warnings.append(f"In this iteration, {reason}")
    if settings.ray.address:
        warnings.append("These times are for one engine. Ray's workers divide those of sampling and evaluation.")
    return Estimate(
        engine=choose_engine(settings, source),
        iterations=iterations,
        sampling_seconds=sampling,
        update_seconds=update,
        training_hours=(ready - started + iterations * (sampling + update)) / 3600,
        evaluation_hours=sampling
        * evaluated
        / (len(experiment.learners) * len(matchups) * settings.trial.episodes)
        / 3600,
        prompt_tokens=round(iterations * scale * metrics["tokens/prompt"]),
        sampled_tokens=round(iterations * scale * metrics["tokens/sampled"]),
        memory_gigabytes=_peak_memory(settings.train.processes) / 1e9,
        gpu_gigabytes=metrics.get("gpu_gigabytes"),
        checkpoint_gigabytes=checkpoint_bytes / 1e9,
        cut_off_share=metrics["cut_off_share"],
        warnings=warnings,
    )


def describe(cost: Estimate) -> str:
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
    """In bytes: this process, and the learners that it has started."""
    own, child = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return (own + (processes * child if processes > 1 else 0)) * (1 if sys.platform == "darwin" else 1024)
