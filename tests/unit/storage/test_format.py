"""What format 1 stored must open in every release."""

import pyarrow.parquet as pq
import pytest
from pytest import approx
from safetensors.torch import load_file, save
from support import STORED, plain_logprobs

from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.core.learner import Learner
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.results import RESULTS
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.models.loading import load_policy
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import read_json, write_json
from mage_pipeline.tables import ADVANTAGES, EPISODES, MATCHUPS, STEPS

CHECKPOINT = Checkpoint(STORED / "checkpoint")


@pytest.mark.parametrize(("table", "rows"), [(MATCHUPS, 4), (EPISODES, 8), (ADVANTAGES, 12), (STEPS, 6), (RESULTS, 4)])
def test_tables_open(table, rows):
    assert len(table.read(STORED / table.file)) == rows


def test_the_checkpoint_opens_whole_and_plays_as_it_did():
    state = CHECKPOINT.read_state()
    assert (state.iteration, state.pool[0]["name"], list(state.parts["running"]["step"])) == (1, "rock_85", ["rock_85"])
    policy = load_policy(state.model, ModelConfig(device="cpu"))
    policy.load(CHECKPOINT)

    step = STEPS.read(STORED / STEPS.file)[0]
    assert list(policy.tokenizer.plain_prompt(step.prompt)[1]) == step.prompt_ids
    logprobs = plain_logprobs(policy.model, step.prompt_ids, step.reply_ids, step.choices)
    assert logprobs[logprobs.isfinite()].tolist() == approx([-0.84319, -0.84561, -1.96346], abs=1e-4)

    learner = Learner(policy, load_experiment(STORED / "params.yaml").settings.train)
    learner.load_state_dict(load_file(CHECKPOINT.optimizer))
    moments = {name: value for name, value in learner.state_dict().items() if name != "action_bonus"}
    assert save(moments) == CHECKPOINT.optimizer.read_bytes()


@pytest.mark.parametrize(("found", "message"), [(2, "has format 2, .* Upgrade"), ("x", "is damaged")])
def test_another_format_is_refused(tmp_path, found, message):
    write_json(tmp_path / "state.json", read_json(STORED / "checkpoint/state.json") | {"format": found})
    with pytest.raises(InputError, match=message):
        Checkpoint(tmp_path).read_state()
    table = pq.read_table(STORED / STEPS.file).replace_schema_metadata({"table": "steps", "format": str(found)})
    pq.write_table(table, tmp_path / STEPS.file)
    with pytest.raises(InputError, match=message):
        STEPS.read(tmp_path / STEPS.file)
