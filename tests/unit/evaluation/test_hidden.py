"""Results by the values that a family drew."""

from pathlib import Path

import pytest
from support import SMALL, command, evaluated, make_experiment, write_params

from mage_pipeline.tables import EPISODES

pytestmark = pytest.mark.usefixtures("in_tmp_path")

FAVOURITE = {"one_of": ["rock", "paper", "scissors"]}


def pool(kind="biased", **options):
    return {"train": [{"name": "any", "kind": kind, "options": options}], "heldout": []}


def hidden(population):
    summary = evaluated(make_experiment(population=population, evaluate={"trials": 400}), "paper_100")
    return {entry["option"]: entry["values"] for entry in summary["hidden"]}


def test_each_listed_value_gets_the_rewards_and_play_of_its_own_trials():
    rows = hidden(pool(favourite=FAVOURITE, p=1))["favourite"]
    assert {row["value"]: row["rewards"] for row in rows} == {"rock": [1] * 3, "paper": [0] * 3, "scissors": [-1] * 3}
    assert sum(row["trials"] for row in rows) == 400
    assert all(row["actions"] == {"paper": 1} for row in rows)


def test_a_range_is_cut_into_equal_parts():
    rows = hidden(pool(favourite="rock", p={"between": [0, 1]}))["p"]
    assert [row["trials"] for row in rows] == [50] * 8
    assert [row["value"] for row in rows] == sorted(row["value"] for row in rows)
    assert all(sum(row["rewards"]) / 3 == pytest.approx(row["value"], abs=0.2) for row in rows)


def test_a_switch_names_the_part_that_was_drawn():
    then = {"kind": "biased", "options": {"favourite": FAVOURITE, "p": 1}}
    rows = hidden(pool("switching", first="rock_100", then=then))["then.favourite"]
    assert {row["value"]: row["rewards"][:2] for row in rows} == {"rock": [1, 1], "paper": [1, 0], "scissors": [1, -1]}


def test_the_values_are_stored_and_the_report_plots_them_only_where_there_are_some():
    for name, population in (("drawn", pool(favourite=FAVOURITE, p={"between": [0.5, 1]})), ("fixed", pool())):
        write_params(SMALL, population=population, evaluate={"trials": 16})
        command("eval", "--agent", "random", "--out", name)
    assert {(*row.hidden,) for row in EPISODES.load(Path("drawn/evaluation/trials"))} == {("favourite", "p")}
    assert "By what was hidden" in Path("drawn/report.html").read_text()
    assert "By what was hidden" not in Path("fixed/report.html").read_text()
