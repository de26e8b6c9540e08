"""Trials that go on as their own replies arrive, against trials in lock step, with a stand-in for a vLLM server."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from statistics import median
from threading import Thread
from typing import Any

from benchmarks.long_trials import workload
from benchmarks.timing import seconds
from mage_pipeline.config.sections import ModelConfig, Settings
from mage_pipeline.core.rollout import play_episode
from mage_pipeline.core.types import episodes_of, steps_of
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.server_engine import ServerEngine
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import new_trials, training_matchups
from mage_pipeline.models.source import pin_model
from mage_pipeline.storage.checkpoint import Weights

_MODEL, _SEEDS = "tiny-llama", range(3)
_MEDIAN_SECONDS, _SPREAD = 0.2, 1.0
"""A reply's time is log-normal: one in a hundred takes ten times the median."""


def measure(model: ModelConfig) -> dict[str, Any]:
    with stand_in(_MEDIAN_SECONDS) as url:
        times = [compare(url, seed) for seed in _SEEDS]
    return {"vs_lock_step": median(theirs / ours for ours, theirs in times), "vs_lock_step_seconds": times}


def compare(url: str, seed: int, groups: int = 16) -> tuple[float, float]:
    """The seconds of one ten-turn episode, streamed and in lock step. Raises unless both gave the same rows."""
    settings = Settings.model_validate(workload(_MODEL) | {"seed": seed}).changed(rollout={"groups": groups})
    experiment, weights, played = resolve(settings), Weights(pin_model(settings.model)), []

    def play(engine: Engine) -> None:
        trials = new_trials(experiment.games, engine, weights, training_matchups(experiment, 1), evaluating=False)
        play_episode(trials, 0)
        played.append((steps_of(trials), episodes_of(trials)))

    with closing(ServerEngine(settings.changed(vllm={"urls": [url]}), weights.model)) as engine:
        streamed, in_step = seconds(partial(play, engine)), seconds(partial(play, _LockStep(engine)))
    if played[0] != played[1]:
        raise RuntimeError("the order of arrival changed the trials")
    return streamed, in_step


class _LockStep(Engine):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        return self._engine.generate(requests, sampling)


@contextmanager
def stand_in(median_seconds: float) -> Iterator[str]:
    """Yields the URL of a server that draws each choice, and its delay, from the request's seed."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer({"data": [{"id": _MODEL}]})

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            rng = Random(body.get("seed", 0))
            time.sleep(median_seconds * rng.lognormvariate(0, _SPREAD) if "seed" in body else 0)
            drawn = {"token_ids": [rng.choice(body["allowed_token_ids"])], "logprobs": {"token_logprobs": [0]}}
            self._answer({"choices": [drawn | {"finish_reason": "length"}]})

        def _answer(self, value: object) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
