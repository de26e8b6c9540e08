"""Run by test_ray.py, in a network namespace of its own: the flows without Ray, and then on it while workers die."""

import fcntl
import json
import socket
import struct
from pathlib import Path

from flows.evaluate import evaluate
from flows.league import league
from flows.train import train
from mage_pipeline.tasks import cluster
from mage_pipeline.runtime.connection import prefect_api

SET_FLAGS, UP = 0x8914, 1
rounds, workers, games, plain_run = [], [], {}, cluster.Cluster.run


def run_and_kill(self, tasks):
    import ray

    results = plain_run(self, tasks)
    rounds.append(len(tasks))
    workers.append(ray.get([each.__ray_call__.remote(describe_worker) for each in self.workers]))
    if len(rounds) == 4:
        self.workers[0].__ray_call__.remote(die_in_next_call)
        Path("kill-a-task").touch()
    return results


def describe_worker(_):
    import os

    from mage_pipeline.models import loading

    return os.getpid(), [id(policy) for policy in loading._policies.values()]


def die_in_next_call(_):
    import os
    import signal

    from mage_pipeline.engines import selection

    selection.open_engine = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    cluster.Cluster.run = run_and_kill
    with prefect_api(Path(), ".prefect", meanwhile=lambda: None):
        for name in ("alone", "ray"):
            train(f"{name}.yaml", name)
            evaluate(f"{name}.yaml", name)
            games[name] = len(Path("games.log").read_text().split()) - sum(games.values())
        cluster.Cluster.run = plain_run
        for name in ("alone", "ray"):
            league(f"{name}.yaml", name)
    Path("seen.json").write_text(json.dumps({"rounds": rounds, "workers": workers, "games": games}))
