"""The Trainer, through iterations with no Prefect."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from support import PlainRun, make_experiment, make_policy, merged, play, policy_player, shake
from transformers import AutoModelForCausalLM

from mage_pipeline.core.credit import Credit
from mage_pipeline.core.learner import Learner
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.errors import MageError
from mage_pipeline.experiment.trials import load_player
from mage_pipeline.extensions.bank import BANK
from mage_pipeline.league.entrants import publish
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.tasks.run import content
from mage_pipeline.training.state import Parts
from mage_pipeline.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def logits_of(checkpoint):
    policy = make_policy(adapter=False)
    policy.load(checkpoint)
    return policy.model(torch.arange(9)[None]).logits


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"name": "kuhn_poker"}, "trial": {"redeal": False, "stop_on_success": True, "memory": "both"}},
        {"env": {"name": "tic_tac_toe"}, "model": {"name": "tiny-qwen3"}},
        {"model": {"name": "tiny-qwen3"}, "rollout": {"style": "reasoning"}, "credit": {"length_penalty": 2}},
    ],
    ids=["kuhn-paper", "tic-tac-toe", "reasoning"],
)
def test_each_style_trains_on_exactly_what_was_sampled(sections):
    small = {"trial": {"episodes": 2}, "rollout": {"groups": 2, "group_size": 2}}
    run = PlainRun(make_experiment(**merged(small, **sections))).train(2)
    assert run.metrics["tokens/trained"] == sum(len(step.reply_ids) for step in run.played.steps) > 0
    assert run.metrics["sampler_mismatch"] < 1e-3


def test_where_no_prompt_fits_nothing_is_trained():
    run = PlainRun(make_experiment(rollout={"max_prompt_tokens": 2}))
    start = run.checkpoint.digest_weights()
    assert (run.train().metrics["tokens/trained"], run.checkpoint.digest_weights()) == (0, start)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_starts_from_an_existing_adapter(method):
    mine = make_policy()
    for seed in range(2):  # The second time, the folder has changed under the same name.
        shake(mine, seed)
        mine.save(Checkpoint(Path("mine")))
        run = PlainRun(make_experiment(train={"init_adapter": "mine", "method": method}), str(seed))
        assert torch.allclose(logits_of(run.checkpoint), mine.model(torch.arange(9)[None]).logits, atol=1e-4)


def test_a_fully_tuned_model_opens_in_plain_transformers():
    run = PlainRun(make_experiment(train={"method": "full", "kl": 0.1, "learning_rate": 1e-3})).train(2)
    assert run.metrics["kl"] > 0
    tuned = AutoModelForCausalLM.from_pretrained(run.checkpoint.whole_model)
    assert not any(map(torch.equal, tuned.parameters(), make_policy(adapter=False).model.parameters()))
    assert torch.allclose(tuned(torch.arange(9)[None]).logits, logits_of(run.checkpoint), atol=1e-5)


def test_between_kept_checkpoints_a_shared_model_is_not_written_and_only_its_learner_can_go_on():
    run = PlainRun(experiment := make_experiment(train={"method": "full"})).train()
    passing, kept = Checkpoint(Path("passing")), Checkpoint(Path("kept"))
    trials, parts = run.played.trials, Parts(experiment, run.checkpoint, run.engine)
    run.trainer.update(run.checkpoint, trials, parts, passing, keep=False)
    assert not list(passing.folder.rglob("*.safetensors"))
    with pytest.raises(MageError, match="from the last kept checkpoint"):
        Trainer(experiment, run.trainer.model).update(passing, trials, parts, kept)
    assert run.trainer.iterate(passing, kept)[1]["sampler_mismatch"] < 1e-3
    assert (kept.read_state().iteration, kept.optimizer.exists()) == (3, True)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_worker_keys_its_task_and_plays_without_reading_the_optimiser(method):
    run = PlainRun(experiment := make_experiment(train={"method": method})).train()
    run.checkpoint.optimizer.unlink()
    assert content(weights := Weights(run.trainer.model, run.checkpoint))[1]["files"]["optimizer.safetensors"]
    assert play(experiment.setup(), load_player(experiment.setup(), AutoEngine(experiment.settings), weights)).steps


def test_a_bank_grows_to_its_size_and_is_shown_while_the_weights_stay_as_they_were():
    experiment = make_experiment(trial={"memory": "history"}, bank={"size": 20, "shown": 2}, train={"learning_rate": 0})
    run = PlainRun(experiment)
    start = run.checkpoint.digest_weights()
    shown = [{step.prompt.count("Once before:") for step in run.train().played.steps} for _ in range(3)]
    assert (shown, run.checkpoint.digest_weights()) == ([{0}, {2}, {2}], start)
    cases = BANK.load(run.checkpoint.folder)
    assert (len(cases), cases[-1].recap) == (20, run.played.episodes[-1].recap)
    publish(experiment.setup(), run.checkpoint, "run")
    [entrant] = Path("league/inbox/rps").glob("*/")
    assert BANK.load(entrant) == cases


@pytest.mark.parametrize(("baseline", "level"), [("opponent_running", True), ("global", False)])
def test_only_running_statistics_keep_a_scaled_opponents_share_of_the_gradient_level(baseline, level):
    experiment = make_experiment(
        trial={"memory": "history"},
        rollout={"groups": 24, "group_size": 8},
        credit={"baseline": baseline, "divide_by_std": True},
        train={"entropy": 0},
    )
    policy = make_policy()
    learner = Learner(policy, experiment.settings.train)

    def share_of_rock(scale):
        played, norms = play(experiment.setup(), policy_player(experiment.setup(), policy)), {}
        for step in played.steps:
            step.reward *= scale if step.opponent == "rock_85" else 1
        Credit(experiment.settings.credit).assign(played.trials)
        for name in ("rock_85", "paper_85", "scissors_85"):
            policy.model.zero_grad()
            learner.backward(learner.packs([step for step in played.steps if step.opponent == name]))
            norms[name] = torch.cat([weight.grad.flatten() for weight in policy.trainable().values()]).norm().item()
        return norms["rock_85"] / sum(norms.values())

    plain, scaled = share_of_rock(1), share_of_rock(100)
    assert plain == approx(1 / 3, abs=0.12)
    assert scaled == approx(plain, abs=1e-4) if level else scaled > 0.85
