"""A turn costs what it adds, and no saving changes what is played."""

from pathlib import Path

import pytest
from pytest import approx
from support import BACKEND, ROOT, TOKENIZER, make_experiment, make_policy, plain_logprobs, play, puppet_player

from mage_pipeline import log
from mage_pipeline.engines import Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.rollout import records
from mage_pipeline.rollout.lineup import against_pool
from mage_pipeline.rollout.matchups import sample_matchups
from mage_pipeline.rollout.prompts import Situation, compile_template
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import STEPS


def dilemma(rounds, episodes=1, **trial):
    env = {"name": f"{ROOT}/benchmarks/dilemma.py:Dilemma", "options": {"rounds": rounds}}
    return make_experiment(env=env, trial={"memory": "history", "episodes": episodes, **trial})


def counted(experiment, cache_tokens=None):
    """A player, and a list that gets the number of tokens in each of its model's passes."""
    policy, passes = make_policy(), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return ModelPlayer(experiment.spec, TransformersEngine(policy, 1024, cache_tokens), TOKENIZER, Sampling()), passes


def test_a_turn_computes_and_tokenises_only_its_new_tokens(monkeypatch):
    experiment, tokenised, encode = dilemma(40), [], BACKEND.encode
    player, passes = counted(experiment)
    monkeypatch.setattr(BACKEND, "encode", lambda text, **how: tokenised.append(text) or encode(text, **how))
    steps = play(experiment, ModelPlayer(experiment.spec, player.engine, Tokenizer(BACKEND), Sampling())).steps
    assert sum(passes) < 8 * len(steps)  # A space and two letters, a full stop, a new line, "I" and a space.
    assert sum(map(len, tokenised)) < 5 * len(steps)
    for step in steps[39::40]:
        assert list(step.prompt_ids) == encode(step.prompt)
        expected = plain_logprobs(player.engine.policy.model, step.prompt_ids, step.reply_ids, step.choices)
        assert step.logprobs == approx(expected[range(len(expected)), step.reply_ids].tolist(), abs=1e-4)


def test_trials_that_overflow_the_cache_are_played_a_few_at_a_time():
    experiment = dilemma(20, episodes=2)
    (roomy, few), (cramped, more) = counted(experiment), counted(experiment, cache_tokens=900)
    assert play(experiment, cramped).episodes == play(experiment, roomy).episodes
    assert sum(few) < sum(more) < 2.5 * sum(few)


def test_an_episode_gives_the_same_bits_whatever_the_engine_did_before():
    experiment = dilemma(6, episodes=2)
    used, fresh = (against_pool(experiment, counted(experiment)[0]) for _ in range(2))
    first = used.play_episode(Rollouts(sample_matchups(experiment, 1)), 0)
    assert used.play_episode(first, 1) == fresh.play_episode(first, 1) == used.play_episode(first, 1)


def test_each_episode_is_read_once(monkeypatch):
    experiment, read, recall = dilemma(1, episodes=30, max_memories=2), [], records.recall
    monkeypatch.setattr(records, "recall", lambda episodes, *rest: read.extend(episodes) or recall(episodes, *rest))
    rollouts = play(experiment, puppet_player(experiment, lambda _: " defect"))
    assert read == rollouts.episodes[:-12]


def test_four_times_the_rounds_take_less_than_six_times_the_bytes(tmp_path):
    sizes = []
    for experiment in map(dilemma, (10, 40)):
        STEPS.write(tmp_path / "steps", play(experiment, counted(experiment)[0]).steps)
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
    experiment = dilemma(2)
    monkeypatch.setattr(log, "_QUIET_SECONDS", 0)
    play(experiment, puppet_player(experiment, lambda _: " defect"))
    assert capsys.readouterr().err.endswith("Episode 1, after 48 moves. Games over: 12 of 12\n")
