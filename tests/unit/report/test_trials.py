from dataclasses import replace

import pytest
from support import STORED

from mage_pipeline.core.types import Episode
from mage_pipeline.errors import InputError
from mage_pipeline.report.trials import Selection, select_trials
from mage_pipeline.tables import EPISODES, FAILURES, STEPS, DroppedTrial, Exchange

STEP = STEPS.read(STORED / STEPS.file)[0]
TURNS, WORST, SLOPPY = 120, 37, 38


def step(trial, turn):
    invalid = {"status": "illegal", "answer": None} if (trial, turn) == (SLOPPY, 60) else {}
    return replace(STEP, trial=trial, episode=0, turn=turn, phase="play", prompt=f"Trial {trial}, {turn}.", **invalid)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Forty long trials against four opponents, and one that failed."""
    episodes = [Episode(n, n, f"o{n // 10}", 0, 0, -(n == WORST) - n / 100, False, "", "", [], []) for n in range(40)]
    said = {name: getattr(step(40, 0), name) for name in Exchange.__annotations__}
    failure = DroppedTrial(40, "o1", 0, None, "Traceback", 0, [said])
    steps = [step(trial, turn) for trial in range(40) for turn in range(TURNS)]
    folder = tmp_path_factory.mktemp("trials")
    for table, rows in ((EPISODES, episodes), (STEPS, steps), (FAILURES, [failure])):
        table.save(folder, rows)
    return folder


def listed(trials, name):
    return [trial["trial"] for trial in sorted(trials, key=lambda t: t["ranks"].get(name, 0)) if name in trial["ranks"]]


def prompts(trial):
    texts = [""]
    for _, shared, _, _, _, added, *_ in trial["steps"]:
        texts.append(texts[-1][:shared] + added)
    return texts[1:]


def test_trials_are_ranked_among_all_and_not_among_the_first(folder):
    trials = select_trials(folder, [], [], Selection(8))
    assert listed(trials, "first") == [0, 1, 10, 11, 20, 21, 30, 31]
    assert (listed(trials, "worst"), listed(trials, "worst_by_opponent")) == ([WORST, 39], [WORST, 29])
    assert (listed(trials, "invalid"), listed(trials, "failed")) == ([SLOPPY], [40])


def test_a_long_trial_keeps_its_ends_and_its_invalid_replies(folder):
    trials = {trial["trial"]: trial for trial in select_trials(folder, [], [], Selection(8))}
    assert prompts(trials[SLOPPY]) == [f"Trial {SLOPPY}, {turn}." for turn in (*range(6), 60, *range(114, 120))]
    assert sum(1 + skipped for skipped, *_ in trials[SLOPPY]["steps"]) == TURNS
    assert prompts(trials[40]) == ["Trial 40, 0."]


def test_one_opponents_trials_can_be_had_whole(folder):
    trials = select_trials(folder, [], [], Selection(4, "o2", whole=True))
    assert {trial["trial"]: len(trial["steps"]) for trial in trials} == dict.fromkeys([20, 21, 22, 23, 29], TURNS)
    with pytest.raises(InputError, match="no trial against 'o9'"):
        select_trials(folder, [], [], Selection(4, "o9"))


def test_the_trials_of_format_1_are_shown():
    assert [len(trial["steps"]) for trial in select_trials(STORED, [], [], Selection())] == [3] * 4


def test_an_agent_that_had_no_turn_has_trials_without_steps(tmp_path):
    EPISODES.save(tmp_path, [Episode(0, 0, "o", 0, 0, 1, True, "They left.", "", [], [])])
    [trial] = select_trials(tmp_path, [], [], Selection())
    assert (trial["episodes"], trial["steps"]) == ([[0, 1, "They left."]], [])
