"""Builders that several test files share."""

import json
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
import torch
from typer.testing import CliRunner

from mage_pipeline.cli import app
from mage_pipeline.config.params import read_yaml
from mage_pipeline.config.sections import LoraConfig, Settings
from mage_pipeline.config.validation import parse
from mage_pipeline.core.credit import Credit
from mage_pipeline.core.iteration import train_iteration
from mage_pipeline.core.matchups import sample_groups
from mage_pipeline.core.players import ModelPlayer, ScriptedPlayer
from mage_pipeline.core.rollout import play_trials
from mage_pipeline.core.types import Matchup, Trial, episodes_of, steps_of
from mage_pipeline.engines import Completion, Engine
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs.registry import BUILT_IN
from mage_pipeline.evaluation.evaluate import evaluate_games, find_player
from mage_pipeline.experiment import Experiment
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.loading import resolve
from mage_pipeline.experiment.trials import (
    against_pool,
    choose_sampling,
    new_trials,
    style_for,
    training_matchups,
    validation_matchups,
    with_extensions,
)
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.models import tiny
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.pipeline.training_run import Outcome, open_training
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource, Weights
from mage_pipeline.tables import dropped
from mage_pipeline.training.trainer import Trainer
from mage_pipeline.training.warmup import teach

ROOT = Path(__file__).parent.parent
NEGOTIATION = f"{ROOT}/tests/haggling.py:Negotiation"
BARGAINING = f"{ROOT}/examples/bargaining/bargaining.py:Bargaining"
GAMES = [*BUILT_IN, "leduc_poker", "connect_four", "liars_dice", "TicTacToe-v0", "GuessTheNumber-v0", NEGOTIATION]
TINY_PRESET = ROOT / "presets/tiny-rps.yaml"
THROWS = ["rock", "paper", "scissors"]
STORED = ROOT / "tests/data/format-1"
BACKEND = tiny.build_tokenizer()
TOKENIZER = Tokenizer(BACKEND, context=tiny.CONTEXT)
CHOICES = tuple(TOKENIZER.encode(text) for text in (" rock", " paper and X", " paper and O", " paper then 1"))
PAPER_CREDIT = {
    key.removeprefix("credit."): value
    for key, value in read_yaml(ROOT / "experiments/variants.yaml")["mage"].items()
    if key.startswith("credit.")
}
SMALL = {
    "model": {"name": "tiny-llama", "device": "cpu"},
    "trial": {"memory": "reflection"},
    "rollout": {"groups": 3, "group_size": 4, "max_reply_tokens": 4, "note_form": False},
    "warmup": {"steps": 0},
}


def merged(base, **sections):
    return base | {
        name: base.get(name, {}) | keys if isinstance(keys, dict) else keys for name, keys in sections.items()
    }


WITH_STATE = merged(
    SMALL,
    trial={"episodes": 2},
    credit={"baseline": "opponent_running"},
    warmup={"steps": 2},
    snapshots={"every": 2},
    train={"iterations": 3, "minibatch_steps": 20, "keep_checkpoints": 2},
)
"""A run whose checkpoints carry statistics and snapshots."""


def make_experiment(**sections):
    return resolve(parse(Settings, merged(SMALL, **sections)))


def make_setup(**sections):
    return make_experiment(**sections).setup()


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


def policy_player(setup, policy, evaluating=False):
    return engine_player(setup, TransformersEngine(policy, 1024, 16384), policy.tokenizer, evaluating)


def engine_player(setup, engine, tokenizer=TOKENIZER, evaluating=False):
    return ModelPlayer(style_for(setup.spec, tokenizer), engine, choose_sampling(setup.settings, evaluating))


class Played:
    """Trials, and the agent's rows in those that have not failed."""

    def __init__(self, trials):
        self.trials, self.steps, self.episodes = trials, steps_of(trials), episodes_of(trials)
        self.matchups, self.failures = [trial.matchup for trial in trials], dropped(trials)


def alone(setup):
    """The experiment that has only this game."""
    return Experiment(setup.settings, [setup], [{}], {}, {})


def play(setup, agent, matchups=None, episodes=None):
    """The first iteration, up to its update. A model gets the game's tools and the spec's form, as in a run."""
    if isinstance(agent, ModelPlayer):
        agent = offer_tools(with_extensions(agent), setup.game)
    trials = against_pool(setup, agent, matchups or training_matchups(alone(setup), 1))
    train_iteration(trials, episodes or setup.settings.trial.episodes, Credit(setup.settings.credit), update=list)
    return Played(trials)


def trials_of(setup, episodes):
    """Trials that have had those episodes."""
    trials = {}
    for row in episodes:
        matchup = Matchup(row.group, row.trial, "train", row.opponent, row.seat, 0, 0)
        nobody = ScriptedPlayer(None)
        trials.setdefault(row.trial, Trial(matchup, setup.game, nobody, nobody)).agent.add_episode(row)
    return [*trials.values()]


def taught_in(experiment, label=""):
    """The examples that the first step of a warm-up draws in that game."""
    setup, settings = experiment.setup(label), experiment.settings
    matchups = sample_groups(experiment.pool("train"), settings.warmup.trials, 1, (settings.seed, "warmup", 0))
    own = [matchup for matchup in matchups if matchup.opponent.startswith(setup.game.prefix)]
    return [step for steps in teach(setup, policy_player(setup, make_policy()), own) for step in steps]


def evaluated(experiment, name, controls=False):
    """The summary of a player or a checkpoint, in an experiment of one game."""
    summary, others, _ = evaluate_games(experiment, find_player(experiment, str(name), "--agent"), controls)[""]
    return summary | ({"controls": others} if controls else {})


def play_series(agent, theirs, episodes=3):
    """An `Agent`'s throws, in a user's own loop against an opponent with one throw."""
    own = []
    for _ in range(episodes):
        own.append(agent.act("", THROWS))
        result = ["We drew.", "I won.", "I lost."][THROWS.index(own[-1]) - THROWS.index(theirs)]
        agent.end_episode(f"I played {own[-1]}, they played {theirs}. {result}")
        agent.reflect()
    return own


def credited_steps(setup, policy):
    return play(setup, policy_player(setup, policy)).steps


class PlainRun:
    """Iterations with no Prefect and no records. Each one's checkpoint is in `folder`, under its number."""

    def __init__(self, experiment, folder="run", member=0):
        self.engine, self.folder, self.done = AutoEngine(experiment.settings), Path(folder).absolute(), 0
        self.trainer = Trainer(experiment, base_model(experiment), [self.engine])
        self.trainer.start(self.checkpoint, member)

    @property
    def checkpoint(self):
        return Checkpoint(self.folder / str(self.done))

    @property
    def weights(self):
        return Weights(self.trainer.model, self.checkpoint)

    def train(self, iterations=1):
        """Leaves what the last iteration `played`, and its `metrics`."""
        for _ in range(iterations):
            before, self.done = self.checkpoint, self.done + 1
            trials, self.metrics = self.trainer.iterate(before, self.checkpoint)
            self.played = Played(trials)
        return self


def validate(trainer, engine, checkpoint):
    experiment, agent = trainer.experiment, Weights(trainer.model, checkpoint)
    trials = new_trials(experiment.trained_games, engine, agent, validation_matchups(experiment), evaluating=True)
    play_trials(trials, experiment.settings.evaluation_episodes)
    return trials


def train_plainly(params="params.yaml", out="outputs", overrides=None):
    """What the training flow resumes, keeps and publishes, with no Prefect. A test holds the two equal."""
    with open_training(params, out, overrides, staged=False) as training, TemporaryDirectory(dir=out) as drafts:
        engine, members = AutoEngine(training.experiment.settings), range(len(training.experiment.members))
        trainer = Trainer(training.experiment, training.model, [engine])
        made = [Checkpoint(Path(drafts, str(member))) for member in members]
        if not training.started:
            for member in members:
                trainer.start(made[member], member)
            training.history.add_checkpoint(0, made)
        checkpoints = training.resume()
        for iteration in range(training.done + 1, training.iterations + 1):
            outcomes = []
            for member in members:
                into = Checkpoint(Path(drafts, f"{iteration}-{member}"))
                trials, metrics = trainer.iterate(checkpoints[member], into)
                outcomes.append(Outcome(trials, into, metrics))
            validations = {
                n: validate(trainer, engine, outcomes[n].checkpoint) for n in training.to_validate(iteration)
            }
            first = training.start_to_validate(iteration)
            checkpoints = training.record(outcomes, validations, first and validate(trainer, engine, first))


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


def puppet_player(setup, say, context=4096):
    return engine_player(setup, Puppet(say), Tokenizer(BACKEND, context=context))


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def damage_work(pattern, damage):
    """Damage those files of the resume state in `outputs`. There must be some."""
    files = list(Path("outputs/.work").glob(f"train/*/{pattern}"))
    assert files
    for file in files:
        damage(file)
