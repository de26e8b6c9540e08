from dataclasses import replace

import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import STORED, credited_steps, make_policy, make_setup

from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.results import RESULTS
from mage_pipeline.tables import ADVANTAGES, EPISODES


@pytest.fixture(scope="module")
def steps():
    return credited_steps(make_setup(), make_policy())


@pytest.fixture
def file(tmp_path, steps):
    ADVANTAGES.write(tmp_path / "table.parquet", steps)
    return tmp_path / "table.parquet"


def test_tokens_and_numbers_come_back_exactly(file, steps):
    def essentials(step):
        return [*step.prompt_ids], [*step.reply_ids], [*step.logprobs], [*map(list, step.choices)], step.answer

    assert list(map(essentials, ADVANTAGES.read(file))) == list(map(essentials, steps))
    assert list(pd.read_parquet(file).advantage) == [step.advantage for step in steps]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"advantage": float("nan")}, "advantage is finite"),
        ({"reward": float("inf")}, "reward is finite"),
        ({"phase": "think"}, "phase is one of"),
        ({"logprobs": ()}, "one logprob per reply token"),
        ({"episode": -1}, "episode is at least 0"),
        ({"anchor": None}, "no value is missing"),
    ],
)
def test_a_bad_row_is_refused_by_its_rule_and_the_old_file_stays(file, steps, change, rule):
    with pytest.raises(InputError, match=f"(?s)breaks the schema.*{rule}"):
        ADVANTAGES.write(file, [replace(steps[0], **change)])
    assert len(ADVANTAGES.read(file)) == len(steps)


def test_a_share_cannot_exceed_one(tmp_path):
    result = RESULTS.read(STORED / RESULTS.file)[0]
    with pytest.raises(InputError, match="success is at most 1"):
        RESULTS.write(tmp_path / RESULTS.file, [replace(result, success=1.5)])


def test_a_step_cannot_be_stored_twice(file, steps):
    with pytest.raises(InputError, match="no two rows have the same trial, episode, phase, turn"):
        ADVANTAGES.write(file, steps[:1] * 2)


def test_reading_checks_kind_schema_format_and_damage(file):
    with pytest.raises(InputError, match="not a table of episodes"):
        EPISODES.read(file)
    table = pq.read_table(file)
    pq.write_table(table.drop_columns("anchor"), file)
    with pytest.raises(InputError, match="breaks the schema"):
        ADVANTAGES.read(file)
    pq.write_table(table.replace_schema_metadata({"table": "advantages", "format": "2"}), file)
    with pytest.raises(InputError, match="format 2"):
        ADVANTAGES.read(file)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match="cannot read"):
        ADVANTAGES.read(file)
