"""Opponents that gain weight, and the agent's earlier selves."""

from collections import Counter, defaultdict
from pathlib import Path

import pytest
from pytest import approx
from support import PlainRun, make_experiment
from transformers import AutoModelForCausalLM

from mage_pipeline.core.iteration import train_iteration
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.trials import new_trials
from mage_pipeline.extensions.snapshots import snapshots_of
from mage_pipeline.models import loading
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.storage.files import digest_path
from mage_pipeline.training.state import Parts, sample_population

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    "sections",
    [
        {"trial": {"seats": [0]}},
        {"env": {"name": "doors"}},
        {"model": {"name": "some/model"}, "train": {"method": "full"}, "rollout": {"engine": "vllm"}},
    ],
)
def test_snapshots_need_two_trained_seats_and_an_engine_that_holds_them(sections):
    with pytest.raises(InputError, match=r"snapshots\.every"):
        make_experiment(snapshots={"every": 1}, **sections)


@pytest.mark.parametrize(("focus", "share"), [(0, 1 / 2), (3, 4 / 5)])
def test_focus_favours_the_opponent_that_the_agent_does_worst_against(focus, share):
    experiment = make_experiment(
        env={"name": "kuhn_poker"},
        population={"train": [{"name": "folder"}, {"name": "aggressive"}]},
        trial={"episodes": 1},
        sampling={"focus": focus},
        rollout={"groups": 200, "group_size": 2},
    )
    run = PlainRun(experiment).train()
    batches = (run.played.matchups, sample_population(experiment, run.checkpoint, 2))
    shares = [Counter(matchup.opponent for matchup in batch)["aggressive"] / 400 for batch in batches]
    assert shares == approx([0.5, share], abs=0.01)


def test_snapshots_join_stay_frozen_and_remember_their_own_side(monkeypatch):
    experiment = make_experiment(
        env={"name": "kuhn_poker"},
        trial={"memory": "both"},
        snapshots={"every": 1, "keep": 2, "share": 0.5},
        rollout={"groups": 8, "group_size": 2},
        train={"learning_rate": 0.01},
    )
    run = PlainRun(experiment).train(2)
    second, asked, real = run.checkpoint, defaultdict(list), ModelPlayer.act

    def act(player, turns):
        asked[player.weights.checkpoint] += [turn.situation for turn in turns]
        return real(player, turns)

    monkeypatch.setattr(ModelPlayer, "act", act)
    monkeypatch.setattr(loading, "_load_model", None)  # The one that is loaded must serve all.
    third = run.train().checkpoint
    assert [*snapshots_of(third)] == ["snapshot-2", "snapshot-3"]
    assert snapshots_of(third)["snapshot-2"].digest_weights() == second.digest_weights() != third.digest_weights()
    assert "snapshot-1" not in third.read_state().parts["standing"]
    met = Counter((matchup.opponent, matchup.seat) for matchup in run.played.matchups)
    assert [met[f"snapshot-{number}", seat] for number in (1, 2) for seat in (0, 1)] == [2] * 4

    # Only the agent's own steps are trained on.
    assert sum(step.phase == "play" for step in run.played.steps) == len(asked[second])
    assert run.metrics["sampler_mismatch"] < 1e-3

    # A snapshot's record of a hand has the other result, and it has a note of its own.
    memories = [seen.memory for seen in asked[snapshots_of(second)["snapshot-2"]] if seen.episode == 2]
    assert {len(memory) for memory in memories} == {2}
    assert any(past.note for memory in memories for past in memory)
    first_hands = [hand for hand in run.played.episodes if (hand.opponent, hand.episode) == ("snapshot-2", 0)]
    assert {memory[0].recap.split(". ")[-1] for memory in memories} == {
        f"I {'lost' if hand.reward > 0 else 'won'} {abs(hand.reward):.0f}." for hand in first_hands
    }


def test_snapshots_of_a_whole_model_are_read_once_and_need_no_kept_checkpoint(monkeypatch):
    experiment = make_experiment(
        model={"name": "scratch"},
        trial={"episodes": 2, "memory": "history"},
        snapshots={"every": 2, "keep": 2, "share": 0.7},
        rollout={"groups": 4, "group_size": 2},
        train={"learning_rate": 0.01},
    )
    unbroken = PlainRun(experiment, "unbroken").train(8)
    assert unbroken.metrics["sampler_mismatch"] < 1e-3
    assert {"snapshot-4", "snapshot-6"} < {matchup.opponent for matchup in unbroken.played.matchups}

    loading._shared_policy.cache_clear()
    run, read, real = PlainRun(experiment), [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda folder, **rest: read.append(folder) or real(folder, **rest)
    )
    before = run.checkpoint
    for iteration in range(1, 9):
        matchups, after = sample_population(experiment, before, iteration), Checkpoint(Path(str(iteration)))
        trials = new_trials(experiment.games, run.engine, Weights(run.trainer.model, before), matchups, False)
        parts = Parts(experiment, before, run.engine)
        train_iteration(trials, 2, parts.credit, update=list)
        run.trainer.update(before, trials, parts, after, keep=iteration == 8)
        before = after
    assert digest_path(after.folder) == digest_path(unbroken.checkpoint.folder)
    assert [int(folder.parent.name) for folder in read] == [2, 4, 6]
