"""Population-based training."""

import shutil
from pathlib import Path

import pytest
from pytest import approx
from support import SMALL, TINY_PRESET, command, make_experiment, merged, write_params

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.config.sections import LearnersConfig
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.storage.checkpoint import CheckpointState, digest_weights
from mage_pipeline.config.params import read_params
from mage_pipeline.population import learners
from mage_pipeline.training.population import learners_in, select
from mage_pipeline.training.metrics import by_learner
from mage_pipeline.report.page import read_history
from mage_pipeline.report.plot import lineage
from mage_pipeline.storage.tables import ADVANTAGES, MATCHUPS, STEPS
from mage_pipeline.runtime import training_run

CHECKPOINT = Path("outputs/train/checkpoint")
THREE = merged(
    SMALL,
    trial={"episodes": 2},
    credit={"baseline": "opponent_running"},
    snapshots={"every": 2},
    learners={
        "members": [{"temperature": 0.5}, {"entropy": 0.2}, {"prompts": {"play": "own.j2"}}],
        "select_every": 2,
        "trials": 32,
    },
    train={"iterations": 4, "learning_rate": 0.01},
    evaluate={"trials": 2},
)


def flows(test):
    return pytest.mark.slow(pytest.mark.usefixtures("connected")(test))


def test_the_weakest_copy_the_strongest_and_move_each_setting_one_step():
    traits = [{"entropy": 2.0**n, "learning_rate": 1.0, "prompts": {"play": str(n)}} for n in range(8)]
    scores, parents, rates = [3, 7, 0, 5, 6, 1, 4, 2], set(), set()
    for seed in range(20):
        heirs = select(LearnersConfig(), scores, traits, seed)
        assert [number for number, heir in enumerate(heirs) if heir != (number, traits[number])] == [2, 5]
        parent, own = heirs[2]
        assert own["prompts"] == traits[parent]["prompts"]
        assert own["entropy"] / traits[parent]["entropy"] in (approx(0.8), approx(1.25))
        parents.add(parent)
        rates.add(own["learning_rate"])
    assert (parents, rates) == ({1, 4}, {0.8, 1.25})


@pytest.mark.parametrize(("scores", "share"), [([1, 1], 0.5), ([0, 1], 0), ([1], 0.5)])
def test_nobody_is_replaced_by_an_equal_or_with_a_share_of_0(scores, share):
    heirs = select(LearnersConfig(replace=share), scores, [{}] * len(scores), 0)
    assert [heir.parent for heir in heirs] == list(range(len(scores)))


def test_a_members_missing_prompt_is_named():
    with pytest.raises(InputError, match=r"learners.members\[1\].prompts.play: cannot read"):
        make_experiment(learners={"members": [{}, {"prompts": {"play": "missing.j2"}}]})


@flows
def test_selection_replaces_a_learner_whose_learning_rate_is_useless():
    members = [{"learning_rate": 1e-9}, {}]
    write_params(
        read_params(TINY_PRESET).model_dump(mode="json"),
        learners={"members": members, "select_every": 20, "trials": 512},
    )
    train()
    history = read_history(Path("outputs/train"))
    useless, sound = by_learner(history[19], "validation")
    assert useless == approx(0, abs=0.15)
    assert sound > 0.3
    assert by_learner(history[19], "parent") == [1, 1]
    assert by_learner(history[20], "learning_rate")[0] in (approx(0.003 * 1.25), approx(0.003 / 1.25))
    assert min(by_learner(history[-1], "validation")) > 0.4
    assert history[19]["learners/diversity"] > history[-1]["learners/diversity"] > 0

    scores = by_learner(history[-1], "validation")
    assert CheckpointState.read(CHECKPOINT).learner == scores.index(max(scores))
    tree = lineage(history).axes[0]
    assert ((20, 0), (20, 1)) in [(arrow.xy, arrow.xyann) for arrow in tree.texts]
    assert "The population" in Path(command("report").strip()).read_text()


@flows
def test_each_learner_has_its_own_settings_and_statistics_and_all_survive_a_resume(monkeypatch):
    Path("own.j2").write_text("Now I play")
    write_params(THREE, train={"iterations": 1})
    train()
    rollouts = Path("outputs/train/rollouts/000001")
    steps = [ADVANTAGES.read(each / ADVANTAGES.file) for each in (rollouts, rollouts / "peers/1", rollouts / "peers/2")]
    assert [{step.temperature for step in each} for each in steps] == [{0.5}, {1}, {1}]
    assert [each[0].prompt == "Now I play" for each in steps] == [False, False, True]
    states = [CheckpointState.read(each) for each in learners_in(CHECKPOINT)]
    assert len({str(state.running) for state in states}) == 3

    # Only the published folder is left, as in a fresh clone, and then a selection is cut short.
    shutil.rmtree("outputs/.work")
    write_params(THREE)
    with monkeypatch.context() as patched:
        patched.setattr(training_run, "gather", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train()
    train()
    train("params.yaml", "unbroken")
    assert digest_path(CHECKPOINT) == digest_path(Path("unbroken/train/checkpoint"))
    resumed, unbroken = (
        [
            {name: value for name, value in row.items() if "learners/" in name}
            for row in read_history(Path(out, "train"))
        ]
        for out in ("outputs", "unbroken")
    )
    assert resumed == unbroken
    assert any(by_learner(row, "parent") not in ([], [0, 1, 2]) for row in resumed)


@flows
def test_validation_meets_training_opponents_on_seeds_of_its_own(monkeypatch):
    met, real = [], learners.play_trials
    monkeypatch.setattr(
        learners, "play_trials", lambda *given: met.append([t.matchup for t in given[2]]) or real(*given)
    )
    write_params(learners={"members": [{}, {}], "select_every": 1, "trials": 9}, train={"iterations": 1})
    train()
    assert met[0] == met[1]
    assert {each.opponent for each in met[0]} == {"rock_85", "paper_85", "scissors_85"}
    trained = MATCHUPS.read(Path("outputs/train/rollouts/000001") / MATCHUPS.file)
    assert not {each.world_seed for each in met[0]} & {each.world_seed for each in trained}
    assert {each.world_seed % 2 for each in met[0]} == {0}  # Those of evaluation are odd.
    assert read_json(Path("outputs/train/rollouts/000001/metrics.json"))["learners/diversity"] == 0


@flows
def test_a_member_learns_and_is_evaluated_as_a_plain_run_with_its_settings():
    Path("own.j2").write_text("Now I play")
    common = merged(SMALL, train={"iterations": 2}, evaluate={"trials": 2})
    member = {"temperature": 0.8, "entropy": 0.3, "learning_rate": 0.01, "prompts": {"play": "own.j2"}}
    write_params(common, learners={"members": [member, {}], "select_every": 9})
    train()
    evaluate()
    steps = STEPS.read(Path("outputs/evaluation/trials") / STEPS.file)
    assert {step.prompt for step in steps if step.phase == "play"} == {"Now I play"}
    write_params(
        common, rollout={"temperature": 0.8}, train={"entropy": 0.3, "learning_rate": 0.01}, prompts={"play": "own.j2"}
    )
    train("params.yaml", "plain")
    assert digest_weights(CHECKPOINT) == digest_weights(Path("plain/train/checkpoint"))
