import json
from pathlib import Path

import pytest
from pytest import approx
from support import command, write_params

from mage_pipeline.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def estimate(*flags, **sections):
    write_params(**sections)
    printed = command("estimate", *flags)
    return json.loads(printed) if "--json" in flags else printed


@pytest.mark.parametrize("flags", [(), ("--groups", "1"), ("--groups", "99")])
def test_one_iteration_is_scaled_to_the_run_and_nothing_is_kept(flags):
    cost = estimate("--json", *flags, trial={"memory": "history"}, train={"iterations": 1000})
    assert cost["sampled_tokens"] == 1000 * 3 * 4 * 3  # Groups, trials and throws of one token.
    assert cost["training_hours"] >= 1000 * (cost["sampling_seconds"] + cost["update_seconds"]) / 3600 > 0
    assert cost["checkpoint_gigabytes"] * 1e9 == approx(3 * 4 * 2 * 16 * (128 + 96 + 128 + 192), rel=0.1)
    assert cost["memory_gigabytes"] > 0.1
    assert (cost["engine"], len(cost["warnings"])) == ("transformers", "1" in flags)
    assert list(Path("outputs/.work").iterdir()) == []


@pytest.mark.parametrize(("engine", "played"), [("transformers", 2), ("vllm", 12), ("server", 12)])
def test_a_part_is_played_only_where_time_grows_with_the_batch(monkeypatch, engine, played):
    sizes = []

    def iterate(*arguments, real=Trainer.iterate):
        trials, metrics = real(*arguments)
        sizes.append(len(trials) // 4)
        return trials, metrics | {"seconds/sampling": 60, "seconds/update": 60}

    monkeypatch.setattr(Trainer, "iterate", iterate)
    monkeypatch.setattr("mage_pipeline.cli.estimate.choose_engine", lambda *_: engine)
    cost = estimate("--json", "--groups", "2", rollout={"groups": 12}, trial={"memory": "history"})
    assert sizes == [played]
    assert cost["sampling_seconds"] == cost["update_seconds"] == 60 * 12 / played
    assert cost["sampled_tokens"] == 150 * 12 * 4 * 3
    assert ("far too long" in str(cost["warnings"])) == (played < 12)


def test_validations_count_towards_the_hours(monkeypatch):
    def iterate(*arguments, real=Trainer.iterate):
        trials, metrics = real(*arguments)
        return trials, metrics | {"seconds/sampling": 3600_000, "seconds/update": 0}

    monkeypatch.setattr(Trainer, "iterate", iterate)
    pair = {"members": [{}, {}], "select_every": 3}
    cost = estimate("--json", learners=pair, validation={"every": 2, "trials": 12}, train={"iterations": 6})
    # Updates, selections, the leader alone, and the agent before RL.
    assert cost["training_hours"] == approx(1000 * (2 * 6 + 2 * 2 + 2 + 1), abs=1)


def test_replies_that_are_cut_off_get_a_warning():
    text = estimate(rollout={"style": "reasoning"}, env={"max_turns": 1})
    assert "hours for 150 iterations" in text
    assert "of the steps were cut off. Raise rollout.max_reply_tokens" in text
