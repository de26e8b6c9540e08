"""Run by test_ray.py, in a network namespace of its own: the flows without Ray, and then on it while workers die."""

import fcntl
import json
import os
import signal
import socket
import struct
from pathlib import Path

import ray

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline.runtime.connection import prefect_api
from mage_pipeline.runtime.ray_cluster import Cluster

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
    Path("seen.json").write_text(json.dumps({"rounds": rounds, "workers": workers, "games": games}))
