"""A sample of an evaluation's trials, as traces in MLflow."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mage_pipeline.config.games import prefix
from mage_pipeline.runtime.tracking import Tracker
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Episode, Step

_TRIALS, _EPISODES, _STEPS = 4, 5, 10
"""A span takes milliseconds to log. Of a long trial, only the first episodes and the first steps of each are kept."""


def log_traces(tracker: Tracker, game: str, rollouts: Rollouts) -> None:
    """Log a few trials at even steps, so that they are against several opponents."""
    import mlflow

    numbers = sorted({episode.trial for episode in rollouts.episodes})
    chosen = sorted({numbers[place * len(numbers) // _TRIALS] for place in range(_TRIALS)})
    run = tracker.client.get_run(tracker.run_id).info
    with _sending_to(tracker.client.tracking_uri):
        traces = [
            _log_trial(
                run.experiment_id,
                game,
                [episode for episode in rollouts.episodes if episode.trial == trial],
                [step for step in rollouts.steps if step.trial == trial],
            )
            for trial in chosen
        ]
        mlflow.flush_trace_async_logging()
        tracker.client.link_traces_to_run(traces, tracker.run_id)


@contextmanager
def _sending_to(store: str) -> Iterator[None]:
    """Spans go to the process's store, and not to a client's. Setting that also sets the environment variable."""
    from mlflow import set_tracking_uri

    before = os.environ.get("MLFLOW_TRACKING_URI")
    set_tracking_uri(store)
    try:
        yield
    finally:
        set_tracking_uri(None)  # type: ignore[arg-type]
        os.environ.update({"MLFLOW_TRACKING_URI": before} if before else {})


def _log_trial(experiment: str, game: str, episodes: Sequence[Episode], steps: Sequence[Step]) -> str:
    from mlflow import start_span_no_context as start

    first, by_episode = episodes[0], defaultdict[int, list[Any]](list)
    for step in steps:
        by_episode[step.episode].append(step)
    place = {"opponent": first.opponent, "seat": first.seat, "trial": first.trial}
    trial = start(f"against {prefix(game)}{first.opponent}", "AGENT", inputs=place, experiment_id=experiment)
    for episode in episodes[:_EPISODES]:
        span = start(f"episode {episode.episode + 1}", "CHAIN", trial)
        for step in by_episode[episode.episode][:_STEPS]:
            reply = start("note" if step.phase == "reflect" else "action", "LLM", span, inputs={"prompt": step.prompt})
            reply.end({"reply": step.reply, "answer": step.answer, "status": step.status})
        span.end({"record": episode.recap, "reward": episode.reward})
    trial.end({"rewards": [episode.reward for episode in episodes]})
    return str(trial.trace_id)
