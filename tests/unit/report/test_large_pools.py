import re

import pytest
from pytest import approx
from support import alone, kuhn_pool, make_setup, trials_of

from mage_pipeline.core.types import Episode, episodes_of
from mage_pipeline.evaluation.results import score
from mage_pipeline.report import page, plot, wording
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.metrics import evaluation_metrics
from mage_pipeline.report.text import print_bounds, print_findings
from mage_pipeline.training.metrics import rollout_metrics

SIZE = 41
SEAT = {
    "seat": 0,
    "uniform": 2.25,
    "memoryless": 3.03,
    "best_response": 3.62,
    "best_response_by_opponent": {f"o{n}": 3 + n / 100 for n in range(SIZE)},
    "best_member": 2.81,
    "best_member_name": "MEM2",
}


def played(episodes, gain):
    """Every trial starts at 2, and then gains `gain` times the opponent's number."""
    rows = [
        Episode(0, 2 * n + trial, f"o{n}", 0, number, 2 + gain * n * (number == episodes - 1), True, "", "", [0], ["x"])
        for n in range(SIZE)
        for trial in range(2)
        for number in range(episodes)
    ]
    return trials_of(make_setup(), rows)


def found(episodes, controls):
    settings = make_setup(
        env={"name": "kuhn_poker"}, population=kuhn_pool(SIZE), trial={"episodes": episodes}, evaluate={"trials": 2}
    ).settings
    own = played(episodes, 0.05)
    agents = {"trained": own} | {name: played(episodes, gain) for name, gain in controls.items()}
    summaries = {name: score(settings, trials, own) | {"exploitability": None} for name, trials in agents.items()}
    return Findings(settings, summaries.pop("trained"), summaries, {"train": {"episodes": episodes, "seats": [SEAT]}})


@pytest.fixture(scope="module")
def findings():
    return found(2, {"no_memory": 0, "swapped": -0.01})


def test_the_terminal_gives_the_spread_and_the_extremes_with_their_controls(findings, capsys):
    print_findings(findings)
    printed = capsys.readouterr().out
    assert re.findall(r"\bo(\d+)", printed) == [*map(str, (40, 39, 38, 37, 36, 4, 3, 2, 1, 0))]
    assert re.findall(r"[+-][\d.]+", re.search(r"1\. o40.*", printed)[0]) == [
        "+2.00",
        "+4.00",
        "+2.00",
        "+2.00",
        "+1.60",
    ]
    assert "worst +2.00, lower quartile +2.50, median +3.00, upper quartile +3.50, best +4.00" in printed
    assert "the pool's best (MEM2) +2.81, best without memory +3.03, opponent known +3.62" in printed


def test_the_pages_table_has_every_opponent_and_colours_that_follow_the_rewards(findings):
    grid = page.opponent_grid(findings, "train")
    row = {title: cell.value for title, cell in zip(grid.header[1:], grid.rows["o20"], strict=True)}
    assert len(grid.rows) == SIZE
    assert (
        row.items() >= {"memory removed": 2, "memory swapped": 1.8, "owed to memory": 1, "opponent known": 3.2}.items()
    )
    assert (grid.rows["o40"][1].heat, grid.rows["o40"][0].heat) == (1, 0)
    assert grid.rows["o40"][4].heat < 0


def test_mlflow_gets_quartiles_in_place_of_each_opponent(findings):
    setup = make_setup(env={"name": "kuhn_poker"}, population=kuhn_pool(SIZE), trial={"episodes": 2})
    trials = trials_of(setup, episodes_of(played(2, 0.05)))
    evaluated, trained = evaluation_metrics(findings), rollout_metrics(alone(setup), trials)
    assert not [name for name in evaluated | trained if re.search(r"/o\d", name)]
    assert evaluated["evaluation/swapped/train/opponents/worst"] == approx(1.6)
    assert (trained["opponents/median"], trained["reward/all/episode_1"]) == approx((3, 3))
    labels = plot.learning([trained | {"iteration": 1}]).axes[1].get_legend_handles_labels()[1]
    assert labels == ["worst to best", "middle half", "median"]


def test_the_histogram_counts_every_opponent(findings):
    assert sum(bar.get_height() for bar in plot.distribution(findings, "train").axes[0].containers[0]) == SIZE


def test_one_episode_has_no_gain_and_its_agents_stand_side_by_side():
    findings = found(1, {"warmup": 0.01})
    assert wording.reward_sheet(findings, "train").header == ["Training opponents", "reward", "agent's lead"]
    [axes] = plot.adaptation(findings).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["after\nimitation", "after\ntraining"]
    assert "the pool's best" in axes.get_legend_handles_labels()[1]


def test_bounds_prints_the_yardsticks_that_there_are(capsys):
    print_bounds({"episodes": 3, "seats": [SEAT]})
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("the pool's best (MEM2)", "+3.0300", "o40", "31 more"))
    assert not any(text in printed for text in ("best possible", "Pass@", "o20"))
