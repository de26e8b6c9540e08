"""A turn costs what it adds, and no saving changes what is played."""

from pathlib import Path

import pytest
from pytest import approx
from support import (
    BACKEND,
    ROOT,
    alone,
    engine_player,
    make_policy,
    make_setup,
    plain_logprobs,
    play,
    puppet_player,
)

from mage_pipeline import log
from mage_pipeline.core.rollout import play_episode
from mage_pipeline.core.types import steps_of
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.experiment.trials import against_pool, training_matchups
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.prompts import Situation, compile_template
from mage_pipeline.tables import STEPS


def dilemma(rounds, episodes=1, **trial):
    env = {"name": f"{ROOT}/benchmarks/dilemma.py:Dilemma", "options": {"rounds": rounds}}
    return make_setup(env=env, trial={"memory": "history", "episodes": episodes, **trial})


def counted(setup, cache_tokens=None):
    """A player, and a list that gets the number of tokens in each of its model's passes."""
    policy, passes = make_policy(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return engine_player(setup, TransformersEngine(policy, 1024, cache_tokens)), passes


def test_a_turn_computes_and_tokenises_only_its_new_tokens(monkeypatch):
    setup, tokenised, encode = dilemma(40), [], BACKEND.encode
    player, passes = counted(setup)
    monkeypatch.setattr(BACKEND, "encode", lambda text, **how: tokenised.append(text) or encode(text, **how))
    steps = play(setup, engine_player(setup, player.engine, Tokenizer(BACKEND))).steps
    assert sum(passes) < 8 * len(steps)  # A space and two letters, a full stop, a new line, "I" and a space.
    assert sum(map(len, tokenised)) < 5 * len(steps)
    for step in steps[39::40]:
        assert list(step.prompt_ids) == encode(step.prompt)
        expected = plain_logprobs(player.engine.policy.model, step.prompt_ids, step.reply_ids, step.choices)
        assert step.logprobs == approx(expected[range(len(expected)), step.reply_ids].tolist(), abs=1e-4)


def test_trials_that_overflow_the_cache_are_played_a_few_at_a_time():
    setup = dilemma(20, episodes=2)
    (roomy, few), (cramped, more) = counted(setup), counted(setup, cache_tokens=900)
    assert play(setup, cramped).episodes == play(setup, roomy).episodes
    assert sum(few) < sum(more) < 2.5 * sum(few)


def test_an_episode_gives_the_same_bits_whatever_the_engine_did_before():
    setup = dilemma(6, episodes=2)
    matchups, used = training_matchups(alone(setup), 1), counted(setup)[0]

    def second_episode(player):
        trials = against_pool(setup, used, matchups)
        play_episode(trials, 0)
        for trial in trials:
            trial.agent.player = player
        play_episode(trials, 1)
        return steps_of(trials)

    assert second_episode(used) == second_episode(counted(setup)[0]) == second_episode(used)


def test_four_times_the_rounds_take_less_than_six_times_the_bytes(tmp_path):
    sizes = []
    for setup in map(dilemma, (10, 40)):
        STEPS.write(tmp_path / "steps", play(setup, counted(setup)[0]).steps)
        sizes.append((tmp_path / "steps").stat().st_size)
    assert sizes[1] < 6 * sizes[0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% if observation %}<{{ observation }}>{% endif %}{{ observation }} ", "<Ab c>Ab c"),
        ("{{ observation | upper }}", "AB C"),
        ("{% filter upper %}{{ observation }}{% endfilter %}", "AB C"),
        ("{% set seen %}{{ observation }}{% endset %}{{ seen[:2] }}", "Ab"),
        ("{% set seen = observation %}{{ seen[:2] }}", "Ab"),
        ("{% for letter in observation %}{{ letter }}.{% endfor %}", "A.b. .c."),
        ("{% if 'b' in observation %}yes{% else %}no{% endif %}", "yes"),
    ],
)
def test_a_template_may_do_anything_with_the_observation(source, expected):
    template = compile_template(source, Path("own.j2"), {})
    template.render(Situation(0, observation="another"))
    assert template.render(Situation(0, observation="Ab c")) == expected


def test_a_long_episode_shows_progress(monkeypatch, capsys):
    setup = dilemma(2)
    monkeypatch.setattr(log, "_QUIET_SECONDS", 0)
    play(setup, puppet_player(setup, lambda _: " defect"))
    assert capsys.readouterr().err.endswith("Episode 1, after 48 moves. Games over: 12 of 12\n")
