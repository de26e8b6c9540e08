"""A copy of the project, run as a user runs it."""

import json
import os
import re
import shutil
import subprocess
import sys

from support import ROOT, SMALL, merged

from mage_pipeline.storage.files import digest_path

PARAMS = merged(
    SMALL,
    prompts={"play": "play.j2"},
    warmup={"steps": 2},
    train={"iterations": 16, "learning_rate": 0.001},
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
        for name in ("Makefile", "dvc.yaml", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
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

    @property
    def checkpoint(self):
        return digest_path(self.folder / "outputs/train/checkpoint")


def stages_run(output):
    return re.findall(r"Running stage '(\w+)'", output)


def iterations_run(output):
    return [int(number) for number in re.findall(r"Iteration +(\d+)/", output)]
