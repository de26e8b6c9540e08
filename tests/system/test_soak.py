"""Long runs, for `pytest -m soak`."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from statistics import median

import psutil
import pytest
from project import TRAIN, Project, assert_nothing_runs_in, assert_one_record, iterations_run, processes_in

from mage_pipeline.storage.files import read_json

pytestmark = pytest.mark.soak


@pytest.mark.parametrize(
    ("sections", "train"),
    [
        ({}, {}),
        ({"model": {"name": "scratch"}, "env": {"name": "kuhn_poker"}}, {"overlap": True, "checkpoint_every": 3}),
    ],
    ids=["adapter", "scratch_overlapped"],
)
def test_twenty_kills_at_random_moments(tmp_path, sections, train):
    """Each comes a random time after a line of the output, so that the short stages get their share."""
    reference, project, rng = Project(tmp_path / "reference").create(), Project(tmp_path / "killed").create(), Random(0)
    for copy in (reference, project):
        copy.edit(**sections, train={"iterations": 240, **train}, evaluate={"trials": 128})
    reference.run("git", "init")
    reference.run("dvc", "repro", "evaluate")
    for phase, longest in (
        [("Running stage", 3)] * 2
        + [("Running stage 'train'", 20)] * 6
        + [("Iteration", 2)] * 7
        + [("Evaluating", 2)] * 4
        + [("Running stage 'report'", 1)]
    ):
        with project.start() as process:
            seen = ""
            while phase not in seen:
                seen += (line := process.stdout.readline())
                assert line, seen
            time.sleep(rng.uniform(0, longest))
            assert process.poll() is None
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        psutil.wait_procs(family, timeout=30)  # DVC takes a process that is not yet reaped for a live one.
        assert_nothing_runs_in(project.folder)
    project.run()
    assert project.checkpoint == reference.checkpoint
    summary = Path("outputs/evaluation/summary.json")
    assert read_json(project.folder / summary) == read_json(reference.folder / summary)
    assert_one_record(f"sqlite:///{project.folder}/outputs/mlflow.db", 240)
    with closing(sqlite3.connect(project.folder / "outputs/.prefect/prefect.db")) as prefect:
        assert {state for (state,) in prefect.execute("SELECT state_type FROM flow_run")} <= {"COMPLETED", "CRASHED"}


def test_a_thousand_iterations_keep_memory_flat_and_checkpoints_bounded(tmp_path):
    project = Project(tmp_path / "project").create()
    project.edit(train={"iterations": 1000})
    megabytes = {}
    with project.start(*TRAIN) as process:
        for line in process.stdout:
            for iteration in iterations_run(line):
                megabytes[iteration] = sum(member.memory_info().rss for member in processes_in(project.folder)) / 1e6
                assert len(list(project.folder.glob("outputs/.work/train/*/checkpoints/[0-9]*"))) <= 5
    assert process.returncode == 0
    early, late = (median(megabytes[number] for number in span) for span in (range(100, 200), range(900, 1000)))
    print(f"{early:.0f} MB in iterations 100 to 199, and {late:.0f} MB in 900 to 999")
    assert late < 1.05 * early
    assert len(list(project.folder.glob("league/inbox/rps/*/"))) == 8
