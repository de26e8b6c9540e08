"""Builders that several test files share."""

import json
from importlib.util import find_spec
from pathlib import Path
from random import Random

import pytest
import torch
from typer.testing import CliRunner

from mage_pipeline.cli import app
from mage_pipeline.config import LoraConfig, Settings
from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.experiment import resolve
from mage_pipeline.learner.advantages import credit_steps
from mage_pipeline.models import tiny
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.source import ModelSource
from mage_pipeline.models.text import Codec
from mage_pipeline.population.sampling import sample_matchups
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.players import ModelPlayer
from mage_pipeline.rollout.series import play_trials
from mage_pipeline.rollout.trial import Trials
from mage_pipeline.validation import parse

ROOT = Path(__file__).parent.parent
NEGOTIATION = f"{ROOT}/examples/negotiation.py:Negotiation"
GAMES = [*BUILT_IN, "leduc_poker", "connect_four", "liars_dice", "TicTacToe-v0", "GuessTheNumber-v0", NEGOTIATION]
TINY_PRESET = ROOT / "presets/tiny-rps.yaml"
TOKENIZER = tiny.build_tokenizer()
CODEC = Codec(TOKENIZER, context=tiny.CONTEXT)
CHOICES = tuple(CODEC.encode(text) for text in (" rock", " paper and X", " paper and O", " paper then 1"))
SMALL = {
    "model": {"name": "tiny-llama", "device": "cpu"},
    "rollout": {"groups": 3, "group_size": 4, "max_reply_tokens": 4},
}


def merged(base, **sections):
    return base | {
        name: base.get(name, {}) | keys if isinstance(keys, dict) else keys for name, keys in sections.items()
    }


def make_experiment(**sections):
    return resolve(parse(Settings, merged(SMALL, **sections)))


def kuhn_pool(size):
    rng = Random(0)
    options = ({key: [round(rng.random(), 2) for _ in range(3)] for key in ("bet", "call")} for _ in range(size))
    train = [{"name": f"o{number}", "kind": "probabilistic", "options": each} for number, each in enumerate(options)]
    return {"train": train, "heldout": []}


def needs_extra(game):
    """Skips the test if the game's extra is not installed."""
    for word, module in {"alfworld": "alfworld", "webshop": "bm25s", "-v0": "textarena"}.items():
        if word in game and not find_spec(module):
            pytest.skip("run `make install-games`")


def command(*arguments, status=0, typed=None):
    """What `mage-pipeline` prints: its output, or for a failure, its message."""
    result = CliRunner().invoke(app, [str(each) for each in arguments], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def write_params(base=SMALL, **sections):
    Path("params.yaml").write_text(json.dumps(merged(base, **sections)))


def make_policy(architecture="llama", adapter=True, **config):
    """With an adapter that is not zero, so that it matters and all its weights get gradients."""
    model = tiny.build_model(architecture, TOKENIZER, **config)
    policy = Policy(model, CODEC, ModelSource(f"tiny-{architecture}", "built-in"))
    if adapter:
        policy.new_adapter(LoraConfig(rank=4, alpha=8), seed=0)
        shake(policy, seed=1)
    return policy


def save_tiny_model(folder, architecture="llama"):
    """As a folder, which vLLM needs, and with heads as wide as its kernels need."""
    tiny.build_model(architecture, TOKENIZER, head_dim=64).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def shake(policy, seed):
    draws = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight.normal_(0, 0.05, generator=draws)
    policy.mark_changed()


def seat_policy(experiment, policy):
    return seat_model(experiment, TransformersEngine(policy, 1024, 16384), policy.codec)


def play(experiment, agent):
    return play_trials(experiment, agent, Trials(sample_matchups(experiment, 1)), experiment.settings.trial.episodes)


def credited_steps(experiment, policy):
    return credit_steps(experiment, play(experiment, seat_policy(experiment, policy))[1], {})


def plain_logprobs(model, prompt, reply, choices=(), temperature=1.0):
    """The reference: one unpadded row through the model's own forward pass. [reply token, vocabulary]"""
    logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1] / temperature
    barred = torch.zeros_like(logits, dtype=torch.bool)
    for done in range(len(reply) if choices else 0):
        barred[done] = True
        barred[done, [choice[done] for choice in choices if list(choice[:done]) == list(reply[:done])]] = False
    return logits.masked_fill(barred, -torch.inf).log_softmax(1)


def assert_replies_end_as_asked(requests, replies):
    assert {reply.stop for reply in replies} == {"choice", "stop", "length"}
    for request, reply in zip(requests, replies, strict=True):
        if request.choices:
            assert reply.tokens in request.choices
        else:
            assert not request.stop & set(reply.tokens[:-1])
            assert reply.tokens[-1] in request.stop if reply.stop == "stop" else len(reply.tokens) == request.max_tokens


class Puppet:
    """An engine that replies as told: `say(prompt)` gives text, or token ids."""

    def __init__(self, say):
        self.say, self.requests = say, []

    def generate(self, requests, sampling):
        self.requests += requests
        return [self._complete(request) for request in requests]

    def _complete(self, request):
        said = self.say(TOKENIZER.decode(request.prompt))
        tokens = CODEC.encode(said) if isinstance(said, str) else said
        if request.choices:
            return Completion(tokens, (-1.0,) * len(tokens), "choice")
        kept = tokens[: request.max_tokens]
        return Completion(kept, (-1.0,) * len(kept), "stop" if kept == tokens else "length")


def puppet_player(experiment, say, context=4096):
    return ModelPlayer(experiment, Puppet(say), Codec(TOKENIZER, context=context), Sampling())
