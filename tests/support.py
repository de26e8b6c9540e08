"""Builders that several test files share."""

import json
from pathlib import Path
from random import Random

import pytest
import torch
from typer.testing import CliRunner

from mage_pipeline.cli import app
from mage_pipeline.config.sections import LoraConfig, Settings
from mage_pipeline.config.validation import parse
from mage_pipeline.engines import Completion, Engine, Sampling
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.models import tiny
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.rollout.base_model import base_model
from mage_pipeline.rollout.experiment import resolve
from mage_pipeline.rollout.lineup import against_pool, choose_sampling
from mage_pipeline.rollout.matchups import sample_matchups
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.training.advantages import add_advantages
from mage_pipeline.training.iteration import train_iteration
from mage_pipeline.training.learner import Learner

ROOT = Path(__file__).parent.parent
NEGOTIATION = f"{ROOT}/examples/negotiation.py:Negotiation"
GAMES = [*BUILT_IN, "leduc_poker", "connect_four", "liars_dice", "TicTacToe-v0", "GuessTheNumber-v0", NEGOTIATION]
TINY_PRESET = ROOT / "presets/tiny-rps.yaml"
THROWS = ["rock", "paper", "scissors"]
STORED = ROOT / "tests/data/format-1"
BACKEND = tiny.build_tokenizer()
TOKENIZER = Tokenizer(BACKEND, context=tiny.CONTEXT)
CHOICES = tuple(TOKENIZER.encode(text) for text in (" rock", " paper and X", " paper and O", " paper then 1"))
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
    train = [{"name": f"o{number}", "kind": "probabilistic", "options": odds} for number, odds in enumerate(options)]
    return {"train": train, "heldout": []}


def case(game, *more):
    """Parameters for a test of a game or its preset. One that needs an extra is left to `make test-all`."""
    needs_extra = any(word in game for word in ("alfworld", "dilemma", "webshop", "-v0"))
    return pytest.param(game, *more, marks=[pytest.mark.extra] * needs_extra, id=game.rpartition(":")[2])


def command(*arguments, status=0, typed=None):
    """What `mage-pipeline` prints: its output, or for a failure, its message."""
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def write_params(base=SMALL, **sections):
    Path("params.yaml").write_text(json.dumps(merged(base, **sections)))


def make_policy(architecture="llama", adapter=True, **config):
    """With an adapter that is not zero, so that it matters and all its weights get gradients."""
    model = tiny.build_model(architecture, BACKEND, **config)
    policy = Policy(model, TOKENIZER, ModelSource(f"tiny-{architecture}", "built-in"))
    if adapter:
        policy.new_adapter(LoraConfig(rank=4, alpha=8), seed=0)
        shake(policy, seed=1)
    return policy


def save_tiny_model(folder, architecture="llama"):
    """As a folder, which vLLM needs, and with heads as wide as its kernels need."""
    tiny.build_model(architecture, BACKEND, head_dim=64).save_pretrained(folder)
    BACKEND.save_pretrained(folder)
    return folder


def shake(policy, seed):
    draws = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight.normal_(0, 0.05, generator=draws)
    policy.mark_changed()


def policy_player(experiment, policy, evaluating=False):
    engine, sampling = TransformersEngine(policy, 1024, 16384), choose_sampling(experiment.settings, evaluating)
    return ModelPlayer(experiment.spec, engine, policy.tokenizer, sampling)


def play(experiment, agent):
    """The rollouts of the first iteration's trials, without those that failed."""
    matchups = Rollouts(sample_matchups(experiment, 1))
    return against_pool(experiment, agent).play(matchups, experiment.settings.trial.episodes).without_failed()


def play_series(agent, theirs, episodes=3):
    """An `Agent`'s throws, in a user's own loop against an opponent with one throw."""
    own = []
    for _ in range(episodes):
        own.append(agent.act("", THROWS))
        result = ["We drew.", "I won.", "I lost."][THROWS.index(own[-1]) - THROWS.index(theirs)]
        agent.end_episode(f"I played {own[-1]}, they played {theirs}. {result}")
        agent.reflect()
    return own


def credited_steps(experiment, policy):
    return add_advantages(experiment, play(experiment, policy_player(experiment, policy)), {}).advantages


class PlainRun:
    """Training with no Prefect. Each iteration's checkpoint is in `folder`, under its number."""

    def __init__(self, experiment, folder="run", member=0):
        self.engine, self.folder, self.done = AutoEngine(experiment.settings), Path(folder).absolute(), 0
        self.learner = Learner(experiment, base_model(experiment), [self.engine])
        self.learner.start(self.checkpoint, member)

    @property
    def checkpoint(self):
        return Checkpoint(self.folder / str(self.done))

    def train(self, iterations=1):
        """Leaves the last iteration's `rollouts` and `metrics`."""
        for _ in range(iterations):
            before, self.done = self.checkpoint, self.done + 1
            self.rollouts, self.metrics = train_iteration(self.learner, self.engine, before, self.checkpoint)
        return self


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


class Puppet(Engine):
    """An engine that replies as told: `say(prompt)` gives text, or token ids."""

    def __init__(self, say):
        self.say, self.requests = say, []

    def generate(self, requests, sampling):
        self.requests += requests
        return [self._complete(request) for request in requests]

    def _complete(self, request):
        said = self.say(BACKEND.decode(request.prompt))
        tokens = TOKENIZER.encode(said) if isinstance(said, str) else said
        if request.choices:
            return Completion(tokens, (-1.0,) * len(tokens), "choice")
        kept = tokens[: request.max_tokens]
        return Completion(kept, (-1.0,) * len(kept), "stop" if kept == tokens else "length")


def puppet_player(experiment, say, context=4096):
    return ModelPlayer(experiment.spec, Puppet(say), Tokenizer(BACKEND, context=context), Sampling())
