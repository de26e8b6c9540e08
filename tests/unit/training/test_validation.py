"""Validation: whom it meets, how it plays, and what depends on it."""

import pytest
from support import PlainRun, Played, make_experiment, validate

from mage_pipeline.envs.games.rps import RockPaperScissors
from mage_pipeline.errors import InputError
from mage_pipeline.experiment.heldout import unseen_by
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import validation_matchups
from mage_pipeline.pipeline.fingerprint import fingerprint
from mage_pipeline.storage.checkpoint import ModelSource

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ON = {"every": 1, "trials": 9}
MINE = {"name": "mine", "kind": "biased", "options": {"p": 0.33}}


def opponents(**sections):
    return {matchup.opponent for matchup in validation_matchups(make_experiment(validation=ON, **sections))}


def test_the_pool_is_the_users_or_the_games_or_the_training_pool(monkeypatch):
    pools = {"train": [{"name": "rock_85"}], "heldout": []}
    monkeypatch.setattr(RockPaperScissors, "validation_pool", [], raising=False)
    assert opponents(population=pools) == {"rock_85"}
    monkeypatch.setattr(RockPaperScissors, "validation_pool", RockPaperScissors.train_pool[1:2])
    assert opponents(population=pools) == {RockPaperScissors.train_pool[1].name} != {"rock_85"}
    assert opponents(population=pools | {"validation": []}) == {"rock_85"}
    assert opponents(population=pools | {"validation": [MINE, {"name": "rock_85"}]}) == {"mine", "rock_85"}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"population": {"validation": [MINE], "heldout": [MINE | {"name": "new"}]}}, "'mine' is also held out, as"),
        ({"population": {"validation": [RockPaperScissors.heldout_pool[0].model_dump()]}}, "is also held out"),
        ({"population": {"validation": [MINE | {"name": "rock_85"}]}}, "already the name of another opponent"),
        ({"population": {"validation": [MINE | {"weight": 0}]}}, "population.validation: needs an opponent"),
        ({"train": {"publish": "best"}}, "Set validation.every"),
        ({"validation": {"trials": 10**6}}, "validation.trials .* over the limit"),
    ],
)
def test_what_cannot_choose_a_checkpoint_fairly_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        make_experiment(**sections)


def test_it_plays_as_the_evaluation_does_on_the_same_trials_and_its_opponents_count_as_met():
    evaluate, pools = {"episodes": 2, "temperature": 0.3}, {"validation": [MINE], "heldout": []}
    run = PlainRun(make_experiment(validation=ON, evaluate=evaluate, population=pools))
    first, second = (Played(validate(run.trainer, run.engine, run.train().checkpoint)) for _ in range(2))
    assert first.matchups == second.matchups
    assert (len(first.episodes), {step.temperature for step in first.steps}) == (9 * 2, {0.3})
    later = make_experiment(population={"heldout": [MINE]})
    assert not unseen_by(run.checkpoint, later).setup().pool("heldout")


def test_a_run_depends_on_how_the_evaluation_plays_only_if_it_validates(monkeypatch):
    monkeypatch.setattr("mage_pipeline.pipeline.fingerprint.digest_code", lambda *_, **__: "")  # It is slow.

    def key(stage="train", **sections):
        inputs = fingerprint(experiment := make_experiment(**sections), stage)
        assert fingerprint(resolve(type(experiment.settings)(**inputs.params)), stage) == inputs
        return inputs.key(ModelSource("tiny-llama", "built-in"))

    cold, pools = {"temperature": 0.3}, {"validation": [MINE]}
    assert key() == key(evaluate=cold, population=pools)
    assert key("evaluate") == key("evaluate", validation=ON, population=pools)
    assert key(validation=ON) == key(validation=ON, evaluate={"trials": 7, "seed": 1}, train={"publish": "best"})
    assert len({key(validation=ON), key(validation=ON, evaluate=cold), key(validation=ON, population=pools)}) == 3
