"""Run by test_ray.py, in a network namespace of its own: the flows without Ray, and then on it while workers die."""

import fcntl
import json
import os
import signal
import socket
import struct
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

import ray

from benchmarks.streaming import stand_in
from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline.config import Settings
from mage_pipeline.engines import Request, Sampling
from mage_pipeline.engines.futures import wait
from mage_pipeline.log import warn
from mage_pipeline.models.source import pin_model
from mage_pipeline.pipeline.launch import prefect_api
from mage_pipeline.scale.ray_cluster import Cluster, open_cluster
from mage_pipeline.storage.checkpoint import Weights

SET_FLAGS, UP = 0x8914, 1
rounds, workers, games, plain_map = [], [], {}, Cluster.map


def map_and_kill(self, task, calls):
    results = plain_map(self, task, calls)
    rounds.append(len(calls))
    workers.append(ray.get([engine.worker.__ray_call__.remote(describe_worker) for engine in self.engines]))
    if len(rounds) == 4:
        self.engines[0].worker.__ray_call__.remote(die_in_next_call)
        Path("kill-a-task").touch()
    return results


def describe_worker(worker):
    return os.getpid(), id(worker.engine._engine.policy)


def die_in_next_call(worker):
    worker.engine.load = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def ask_a_server_through_a_worker():
    """The order in which replies arrive, and whether they are those of a batch."""
    requests, order = [Request((5, 6), seed, choices=((1, 1), (1, 2), (3,))) for seed in range(16)], []
    with stand_in(median_seconds=0.1) as url:
        settings = Settings().changed(
            model={"name": "tiny-llama"},
            rollout={"engine": "server"},
            vllm={"urls": [url]},
            ray={"address": "local", "workers": 1},
        )
        with open_cluster(settings) as cluster:
            [engine] = cluster.engines
            engine.load(Weights(pin_model(settings.model)), 64)
            for number, reply in enumerate(replies := engine.submit(requests, Sampling())):
                reply.arrival.add_done_callback(lambda _, number=number: order.append(number))
            as_in_a_batch = [*map(wait, replies)] == engine.generate(requests, Sampling())
            ray.get(engine.worker.__ray_call__.remote(lambda _: warn("it died.")))
            with redirect_stderr(StringIO()) as printed:
                cluster.map(None, [])
            return order, as_in_a_batch, printed.getvalue()


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    Cluster.map = map_and_kill
    with prefect_api(Path(), ".prefect", meanwhile=lambda: None):
        for name in ("alone", "ray"):
            train(f"{name}.yaml", name)
            evaluate(f"{name}.yaml", name)
            games[name] = len(Path("games.log").read_text().split()) - sum(games.values())
        Cluster.map = plain_map
        for name in ("alone", "ray"):
            league(f"{name}.yaml", name)
    seen = {"rounds": rounds, "workers": workers, "games": games, "streamed": ask_a_server_through_a_worker()}
    Path("seen.json").write_text(json.dumps(seen))
