"""Runs that start from other weights, that start over, and that should not go on."""

import re
from pathlib import Path

import pytest
from support import SMALL, STORED, command, merged, train_plainly, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.errors import MageError
from mage_pipeline.extensions.populations import learners_of
from mage_pipeline.pipeline import training_run
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import digest_path, read_json

pytestmark = pytest.mark.usefixtures("connected")
CHECKPOINT = Path("outputs/train/checkpoint")
BASE = merged(SMALL, trial={"episodes": 2}, population={"heldout": []}, evaluate={"trials": 8})


def test_after_a_change_one_line_says_why_and_its_advice_continues_the_run_whole(capsys):
    def learned(checkpoint):
        return [
            (
                own.digest_weights(),
                digest_path(own.optimizer),
                digest_path(own.folder / "snapshots"),
                own.peek()["running"],
            )
            for own in learners_of(Checkpoint(checkpoint))
        ]

    base = merged(
        BASE,
        credit={"baseline": "opponent_running"},
        snapshots={"every": 2},
        learners={"members": [{}, {"entropy": 0.2}], "select_every": 2, "trials": 4},
    )
    write_params(base, train={"iterations": 3})
    train_plainly("params.yaml", "unbroken")
    write_params(base, train={"iterations": 2})
    train_plainly()
    assert "Starting over" not in capsys.readouterr().err

    changed = merged(base, rollout={"max_note_chars": 999})  # No note is that long.
    write_params(changed, train={"iterations": 0})
    train_plainly()
    [advice] = re.findall(
        r"Starting over, since rollout\.max_note_chars changed\. .* iteration 2 .*train\.resume_from: (.*)",
        capsys.readouterr().err,
    )
    write_params(changed, train={"iterations": 3, "resume_from": advice})
    train_plainly()
    assert re.findall(r"Starting over|Iteration \d", capsys.readouterr().err) == ["Iteration 3"]
    assert learned(CHECKPOINT) == learned(Path("unbroken/train/checkpoint"))
    assert read_json(Path("outputs/train/run.json"))["origin"] == [{"resume_from": advice, "iteration": 2}]
    evaluate()
    assert [*read_json(Path("outputs/evaluation/controls.json"))][:3] == ["random", "base", "resumed"]
    assert "when resumed" in Path(command("report").strip()).read_text()


def test_a_checkpoint_of_format_1_continues_with_its_optimiser_pool_and_iteration():
    from safetensors.torch import load_file

    def steps_taken(folder):
        return {int(value) for name, value in load_file(Checkpoint(folder).optimizer).items() if name.endswith("/step")}

    write_params(BASE, train={"iterations": 2, "resume_from": str(STORED / "checkpoint")})
    train_plainly()
    state, stored = Checkpoint(CHECKPOINT).read_state(), Checkpoint(STORED / "checkpoint").read_state()
    assert (state.iteration, state.pool) == (2, stored.pool)
    assert (steps_taken(STORED / "checkpoint"), steps_taken(CHECKPOINT)) == ({1}, {1 + 4})


def test_a_revision_that_a_continued_run_could_not_use_is_refused(monkeypatch):
    other = Checkpoint(STORED / "checkpoint").read_state().model._replace(revision="newer")
    monkeypatch.setattr(training_run, "pin_model", lambda _: other)
    write_params(BASE, model={"revision": "newer"}, train={"resume_from": str(STORED / "checkpoint")})
    with pytest.raises(MageError, match=r"model\.revision: .* Leave this key out"):
        train_plainly()


SLOW_GAME = """
import time
from pathlib import Path
from mage_pipeline.envs.games.rps import RockPaperScissors

class Game(RockPaperScissors):
    def reset(self, seed):
        super().reset(seed)
        if seed > 100 and Path("slow").exists() and seed % 2 == int(Path("slow").read_text()):  # Not in a test play.
            Path("slow").unlink()
            time.sleep(600)
"""


def test_trials_dropped_under_a_time_limit_are_reported_and_played_once_it_is_raised(capsys):
    def run(timeout):
        write_params(BASE, env={"name": "game.py:Game", "timeout": timeout}, train={"iterations": 1})
        for parity, flow in enumerate((train, evaluate)):  # Training's seeds are even, and evaluation's odd.
            if timeout == 1:
                Path("slow").write_text(str(parity))
            flow()
        first = read_json(Path("outputs/evaluation/summary.json"))["results"][0]
        failed = read_json(Path("outputs/train/rollouts/000001/metrics.json"))["failed_share"]
        return (
            failed,
            first["trials"],
            re.findall("Dropped(?:, after|:)[^<]*", Path(command("report").strip()).read_text()),
        )

    Path("game.py").write_text(SLOW_GAME)
    assert run(1) == (
        1 / 12,
        23,
        [
            "Dropped, after training: 1 of 24 trials failed, and are left out.",
            "Dropped: 8.33% of the training trials failed, in 1 iterations, and are left out.",
        ],
    )
    assert run(60) == (0, 24, [])
    [kept] = re.findall(r"env\.timeout changed\. .*resume_from: (.*)", capsys.readouterr().err)
    assert Checkpoint(Path(kept)).read_state().iteration == 1


def test_a_run_that_stays_idle_stops_and_can_still_be_published(capsys):
    idle = merged(BASE, rollout={"style": "reasoning"}, trial={"episodes": 1})
    write_params(idle, train={"iterations": 999_999_999})
    with pytest.raises(MageError, match=r"in 5 iterations in a row, no reply was a valid .* train\.iterations to 5"):
        train_plainly()
    assert capsys.readouterr().err.count("no reply was a valid action") == 4
    write_params(idle, train={"iterations": 5})
    train_plainly()
    assert Checkpoint(CHECKPOINT).read_state().iteration == 5
