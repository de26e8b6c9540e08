import json
from pathlib import Path

import pytest
from pytest import approx
from support import SMALL, credited_steps, make_experiment, make_policy, merged
from typer.testing import CliRunner

from mage_pipeline.cli import app
from mage_pipeline.training.metrics import rollout_metrics
from mage_pipeline.report.progress import TrainingProgress

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def estimate(*flags, **sections):
    Path("params.yaml").write_text(json.dumps(merged(SMALL, **sections)))
    result = CliRunner().invoke(app, ["estimate", *flags])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


@pytest.mark.parametrize("flags", [(), ("--groups", "1"), ("--groups", "99")])
def test_one_iteration_is_scaled_to_the_run_and_nothing_is_kept(flags):
    cost = estimate("--json", *flags, trial={"memory": "history"}, train={"iterations": 1000})
    assert cost["sampled_tokens"] == 1000 * 3 * 4 * 3  # Groups, trials and throws of one token.
    assert cost["training_hours"] >= 1000 * (cost["sampling_seconds"] + cost["update_seconds"]) / 3600 > 0
    assert cost["checkpoint_gigabytes"] * 1e9 == approx(3 * 4 * 2 * 16 * (128 + 96 + 128 + 192), rel=0.1)
    assert cost["memory_gigabytes"] > 0.1
    assert (cost["engine"], cost["warnings"]) == ("transformers", [])
    assert list(Path("outputs/.work").iterdir()) == []


def test_replies_that_are_cut_off_get_a_warning():
    text = estimate(rollout={"style": "reasoning"}, env={"max_turns": 1})
    assert "hours for 40 iterations" in text
    assert "of the steps were cut off. Raise rollout.max_reply_tokens" in text


def test_training_warns_each_time_that_the_samplers_mismatch_has_grown(capsys):
    steps, warned = credited_steps(make_experiment(), make_policy()), []
    progress = TrainingProgress(5)
    for iteration, gap in enumerate([0.01, 0.06, 0.07, 0.13, 0.02], 1):
        progress.show(iteration, rollout_metrics([], steps, 3) | {"sampler_gap": gap}, steps)
        warned.append("from the learner's" in capsys.readouterr().err)
    assert warned == [False, True, False, True, False]
