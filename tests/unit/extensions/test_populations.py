"""Population-based training."""

from pathlib import Path

import pytest
from pytest import approx
from support import PlainRun, Played, make_experiment, play, validate

from mage_pipeline.config.sections import LearnersConfig
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.trials import load_player
from mage_pipeline.extensions.populations import diversity, select

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_the_weakest_copy_the_strongest_and_move_each_setting_one_step():
    members = [{"entropy": 2.0**n, "learning_rate": 1.0, "prompts": {"play": str(n)}} for n in range(8)]
    scores, parents, rates = [3, 7, 0, 5, 6, 1, 4, 2], set(), set()
    for seed in range(20):
        children = select(LearnersConfig(), scores, members, seed)
        assert [number for number, child in enumerate(children) if child != (number, members[number])] == [2, 5]
        parent, own = children[2]
        assert own["prompts"] == members[parent]["prompts"]
        assert own["entropy"] / members[parent]["entropy"] in (approx(0.8), approx(1.25))
        parents.add(parent)
        rates.add(own["learning_rate"])
    assert (parents, rates) == ({1, 4}, {0.8, 1.25})


@pytest.mark.parametrize(("scores", "share"), [([1, 1], 0.5), ([0, 1], 0), ([1], 0.5)])
def test_nobody_is_replaced_by_an_equal_or_with_a_share_of_0(scores, share):
    children = select(LearnersConfig(replace=share), scores, [{}] * len(scores), 0)
    assert [child.parent for child in children] == list(range(len(scores)))


def test_a_members_missing_prompt_is_named():
    with pytest.raises(InputError, match=r"learners.members\[1\].prompts.play: cannot read"):
        make_experiment(learners={"members": [{}, {"prompts": {"play": "missing.j2"}}]})


def test_validation_meets_training_opponents_on_seeds_of_its_own():
    experiment = make_experiment(learners={"members": [{}, {}], "trials": 9})
    runs = [PlainRun(experiment, str(member), member).train() for member in (0, 1)]
    first, second = (Played(validate(run.trainer, run.engine, run.checkpoint)) for run in runs)
    assert first.matchups == second.matchups
    assert {matchup.opponent for matchup in first.matchups} == {"rock_85", "paper_85", "scissors_85"}
    seeds = {matchup.world_seed for matchup in first.matchups}
    assert not seeds & {matchup.world_seed for matchup in runs[0].played.matchups}
    assert {seed % 2 for seed in seeds} == {0}  # Those of evaluation are odd.
    assert diversity([first.trials, second.trials]) == 0


def test_a_member_learns_and_is_evaluated_as_a_plain_run_with_its_settings():
    Path("own.j2").write_text("Now I play")
    tuned, prompts = {"entropy": 0.3, "learning_rate": 0.01}, {"play": "own.j2"}
    experiment = make_experiment(learners={"members": [{"temperature": 0.8, "prompts": prompts, **tuned}, {}]})
    member = PlainRun(experiment).train(2)
    plain = PlainRun(make_experiment(rollout={"temperature": 0.8}, train=tuned, prompts=prompts), "plain").train(2)
    assert member.checkpoint.digest_weights() == plain.checkpoint.digest_weights()
    player = load_player(experiment.setup(), member.engine, member.weights)
    assert {step.prompt for step in play(experiment.setup(), player).steps if step.phase == "play"} == {"Now I play"}
