"""A copy of the project, run as a user runs it."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import chdir, redirect_stderr
from pathlib import Path

import psutil
from mlflow import MlflowClient
from support import ROOT, SMALL, merged

from mage_pipeline.storage.files import digest_path

ITERATIONS = 10
TRAIN = ("python", "-m", "flows.train")
PARAMS = merged(
    SMALL,
    prompts={"play": "play.j2"},
    trial={"episodes": 2},
    warmup={"steps": 2},
    train={"iterations": ITERATIONS, "learning_rate": 0.001},
    evaluate={"trials": 4},
)
PROMPT = "{% for past in memory %}{{ past.note }}{% endfor %} I play"
MAKE_RUN = ["make", "run", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/installed"]


class Project:
    def __init__(self, folder, prefect_url=None):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "GIT_"))}
        self.env |= {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "DVC_SITE_CACHE_DIR": f"{folder}.site"}
        self.env |= {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
        if prefect_url:  # Saves the start of a server for each stage.
            self.env["PREFECT_API_URL"] = prefect_url

    def create(self):
        (self.folder / ".dvc").mkdir(parents=True)
        for name in ("Makefile", "dvc.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"):
            shutil.copy(ROOT / name, self.folder / name)
        # Its stages have never run, which must not disturb the project's own.
        shutil.copytree(
            ROOT / "experiments",
            self.folder / "experiments",
            ignore=shutil.ignore_patterns("*.lock", "outputs", "cache"),
        )
        self.edit()
        return self

    def edit(self, prompt=PROMPT, **sections):
        (self.folder / "params.yaml").write_text(json.dumps(merged(PARAMS, **sections)))
        (self.folder / "play.j2").write_text(prompt)

    def start(self, *command, stdout=subprocess.PIPE):
        return subprocess.Popen(
            command or MAKE_RUN,
            cwd=self.folder,
            env=self.env,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def start_training(self, *command):
        """Returns once an iteration is done."""
        process, seen = self.start(*command), ""
        while not iterations_run(seen):
            line = process.stdout.readline()
            assert line, seen
            seen += line
        [self.reached] = iterations_run(seen)
        return process

    def run(self, *command, status=0):
        process = self.start(*command)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == status, output
        return output

    def train_here(self):
        """Train as `python -m flows.train` does, but in this process, which has the libraries loaded."""
        from prefect.settings import PREFECT_API_URL, temporary_settings

        from flows.train import train
        from mage_pipeline.pipeline.launch import prefect_api

        with chdir(self.folder), redirect_stderr(io.StringIO()) as output:
            url = {PREFECT_API_URL: self.env.get("PREFECT_API_URL")}
            with temporary_settings(url), prefect_api(Path("outputs"), ".prefect", meanwhile=lambda: None):
                train()
        return output.getvalue()

    def outdated(self):
        """The stages that `dvc status` names."""
        return list(json.loads(self.run("dvc", "status", "--json").splitlines()[-1]))

    @property
    def checkpoint(self):
        return digest_path(self.folder / "outputs/train/checkpoint")


def stages_run(output):
    return re.findall(r"Running stage '(\S+)'", output)


def iterations_run(output):
    return [int(number) for number in re.findall(r"Iteration +(\d+)/", output)]


def processes_in(folder):
    everything = psutil.process_iter(["cwd"])
    return [process for process in everything if process.info["cwd"] == str(folder) and process.pid != os.getpid()]


def assert_nothing_runs_in(folder):
    deadline = time.monotonic() + 30
    while left := processes_in(folder):
        assert time.monotonic() < deadline, left
        time.sleep(0.2)


def assert_one_record(store, iterations=ITERATIONS):
    client = MlflowClient(store)
    [run] = client.search_runs([client.get_experiment_by_name("mage").experiment_id], "tags.`mage.key` LIKE '%'")
    assert run.info.status == "FINISHED"
    for name in run.data.metrics:
        steps = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, name))
        assert steps == (list(range(1, iterations + 1)) if name == "loss" else sorted({*steps}))
