"""Runs that start from other weights, that start over, and that should not go on."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import ROOT, SMALL, command, make_experiment, merged, play, puppet_player, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.runtime.history import History
from mage_pipeline.training.advantages import credit_steps
from mage_pipeline.storage.checkpoint import OPTIMIZER, CheckpointState, digest_weights
from mage_pipeline.training.population import learners_in
from mage_pipeline.report.idling import why_idle

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CHECKPOINT, STORED = Path("outputs/train/checkpoint"), ROOT / "tests/data/format-1"
BASE = merged(SMALL, trial={"episodes": 2}, population={"heldout": []}, evaluate={"trials": 8})


def flows(test):
    return pytest.mark.slow(pytest.mark.usefixtures("connected")(test))


def leads():
    controls = read_json(Path("outputs/evaluation/controls.json"))
    return {name: {row["difference"] for row in each["lead"]} for name, each in controls.items()}


@flows
def test_after_a_change_one_line_says_why_and_its_advice_continues_the_run_whole(capsys):
    def learned(checkpoint):
        return [
            (digest_weights(each), digest_path(each / OPTIMIZER), digest_path(each / "snapshots"), state.running)
            for each in learners_in(checkpoint)
            for state in [CheckpointState.read(each)]
        ]

    base = merged(
        BASE,
        credit={"baseline": "opponent_running"},
        snapshots={"every": 2},
        learners={"members": [{}, {"entropy": 0.2}], "select_every": 2, "trials": 4},
    )
    write_params(base, train={"iterations": 3})
    train("params.yaml", "unbroken")
    write_params(base, train={"iterations": 2})
    train()
    assert "Starting over" not in capsys.readouterr().err

    changed = merged(base, rollout={"max_note_chars": 999})  # No note is that long.
    write_params(changed, train={"iterations": 0})
    train()
    [advice] = re.findall(
        r"Starting over, since rollout\.max_note_chars changed\. .* iteration 2 .*train\.resume_from: (.*)",
        capsys.readouterr().err,
    )
    write_params(changed, train={"iterations": 3, "resume_from": advice})
    train()
    assert re.findall(r"Starting over|Iteration \d", capsys.readouterr().err) == ["Iteration 3"]
    assert learned(CHECKPOINT) == learned(Path("unbroken/train/checkpoint"))
    assert read_json(Path("outputs/train/run.json"))["origin"] == [{"resume_from": advice, "iteration": 2}]
    evaluate()
    assert [*leads()][:3] == ["random", "base", "resumed"]
    assert "when resumed" in Path(command("report").strip()).read_text()


@flows
def test_a_checkpoint_of_format_1_continues_with_its_optimiser_pool_and_iteration():
    from safetensors.torch import load_file

    def steps_taken(folder):
        return {int(value) for name, value in load_file(folder / OPTIMIZER).items() if name.endswith("/step")}

    write_params(BASE, train={"iterations": 2, "resume_from": str(STORED / "checkpoint")})
    train()
    state, stored = CheckpointState.read(CHECKPOINT), CheckpointState.read(STORED / "checkpoint")
    assert (state.iteration, state.pool) == (2, stored.pool)
    assert (steps_taken(STORED / "checkpoint"), steps_taken(CHECKPOINT)) == ({1}, {2})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"iterations": 0}}, "is at iteration 1. Raise train.iterations"),
        ({"train": {"method": "full"}}, "train.method is full here, and was lora"),
        ({"model": {"name": "tiny-qwen3"}}, "model.name is tiny-qwen3 here"),
        ({"learners": {"members": [{}, {}]}}, "learners.members is 2 here, and was 1"),
    ],
)
def test_what_cannot_be_continued_is_refused(sections, message):
    with pytest.raises(InputError, match=f"train.resume_from: .*{message}"):
        make_experiment(**merged({"train": {"resume_from": str(STORED / "checkpoint")}}, **sections))


@flows
def test_before_training_is_the_adapter_that_the_run_started_from():
    def before_training():
        printed = json.loads(command("eval", "--agent", CHECKPOINT, "--controls", "--json"))["controls"]["base"]
        assert printed == read_json(Path("outputs/evaluation/controls.json"))["base"]
        return printed["results"]

    write_params(BASE, train={"iterations": 2, "learning_rate": 0.05})
    train()
    evaluate()
    adapter = read_json(Path("outputs/evaluation/summary.json"))["results"]
    assert before_training() != adapter
    shutil.copytree(CHECKPOINT, "mine")
    for warmup in (0, 2):
        write_params(
            BASE, train={"iterations": 0, "init_adapter": "mine"}, warmup={"steps": warmup, "learning_rate": 0.1}
        )
        train()
        evaluate()
        assert before_training() == adapter


SLOW_GAME = """
import time
from pathlib import Path
from mage_pipeline.envs.games.rps import RockPaperScissors

class Game(RockPaperScissors):
    def reset(self, seed):
        super().reset(seed)
        if Path("slow").exists() and seed % 2 == int(Path("slow").read_text()) and seed > 2:
            Path("slow").unlink()
            time.sleep(600)
"""


@flows
def test_trials_dropped_under_a_time_limit_are_reported_and_played_once_it_is_raised(capsys):
    def run(timeout):
        write_params(BASE, env={"name": "game.py:Game", "timeout": timeout}, train={"iterations": 1})
        for parity, flow in enumerate((train, evaluate)):  # Training's seeds are even, and evaluation's odd.
            if timeout == 1:
                Path("slow").write_text(str(parity))
            flow()
        random = read_json(Path("outputs/evaluation/controls.json"))["random"]["results"][0]
        failed = read_json(Path("outputs/train/rollouts/000001/metrics.json"))["failed_share"]
        return failed, random["trials"], re.findall("Dropped[^<]*", Path(command("report").strip()).read_text())

    Path("game.py").write_text(SLOW_GAME)
    assert run(1) == (
        1 / 12,
        23,
        [
            "Dropped, random play: 1 of 24 trials failed, and are left out.",
            "Dropped: 8.33% of the training trials failed, in 1 iterations, and are left out.",
        ],
    )
    assert run(60) == (0, 24, [])
    [kept] = re.findall(r"dropped under a shorter env\.timeout\. .*resume_from: (.*)", capsys.readouterr().err)
    assert CheckpointState.read(Path(kept)).iteration == 1


def test_the_newest_checkpoint_is_found_without_counting_down_to_it():
    assert History(Path()).newest(up_to=10**18) == 0


@pytest.mark.parametrize(
    ("reply", "rollout", "reason"),
    [
        ("Hm", {}, "no reply was a valid action. The model does not keep to the format"),
        ("Hm " * 99, {}, "no reply was a valid action. The replies were cut off"),
        ("Hm", {"max_prompt_tokens": 2}, "no reply was a valid action. The prompts did not fit"),
        ("<action>rock</action>", {}, "every advantage was 0. The trials of each group played alike"),
    ],
)
def test_an_idle_iteration_gets_its_likely_cause(reply, rollout, reason):
    experiment = make_experiment(
        trial={"episodes": 1}, rollout={"style": "reasoning", "max_reply_tokens": 40} | rollout
    )
    steps = credit_steps(experiment, play(experiment, puppet_player(experiment, lambda _: reply))[1], {})
    assert why_idle(steps, experiment.settings).startswith(reason)


@flows
def test_a_run_that_stays_idle_stops_and_can_still_be_published(capsys):
    idle = merged(BASE, rollout={"style": "reasoning"}, trial={"episodes": 1})
    write_params(idle, train={"iterations": 999_999_999})
    with pytest.raises(MageError, match=r"in 5 iterations in a row, no reply was a valid .* train\.iterations to 5"):
        train()
    assert capsys.readouterr().err.count("no reply was a valid action") == 4
    write_params(idle, train={"iterations": 5})
    train()
    assert CheckpointState.read(CHECKPOINT).iteration == 5
