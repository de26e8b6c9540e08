"""Imitation before RL: supervised steps on the lessons of the game's facts, a teacher and demonstrations."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from random import Random
from statistics import fmean

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.engines import Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs.seeds import derive
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.models.policy import Policy
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.storage.tables import Step
from mage_pipeline.training.lessons import replay, teach
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.scoring import Pack, indices_by_trial, plan_packs

_REPLAYED_STEPS = 16


def warm_up(experiment: Experiment, spec: AgentSpec, policy: Policy) -> Iterator[float]:
    """Yields the loss on each step's new lessons, as it is taken."""
    settings, warmup = experiment.settings, experiment.settings.warmup
    optimizer = Optimizer(policy, settings.train.model_copy(update={"learning_rate": warmup.learning_rate}))
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    student = ModelPlayer(spec, engine, policy.tokenizer, Sampling())
    shown, recent = demonstrated(experiment, student), deque[list[Pack]](maxlen=_REPLAYED_STEPS * warmup.minibatches)
    for step in range(settings.warmup_steps):
        rng = Random(derive(settings.seed, "demonstrations", step))
        trials = _by_trial(teach(experiment, student, step)) if warmup.teacher or settings.teaches_facts else []
        if not (trials := [*trials, *filter(None, rng.sample(shown, min(len(shown), warmup.trials)))]):
            raise InputError(
                "warmup.steps: there are no notes or actions to learn from. Facts need a game with a `fact` method and "
                "trials that go past one episode, and all lessons need prompts within rollout.max_prompt_tokens."
            )
        count = min(warmup.minibatches, len(trials))
        fresh = [_pack(policy, [*chain(*trials[first::count])], settings.train) for first in range(count)]
        recent.extend(fresh)
        optimizer.set_rate(warmup.learning_rate * (1 - warmup.decay * step / settings.warmup_steps))
        minibatches = fresh + rng.choices(recent, k=warmup.replays * count)
        losses = [_learn(policy, optimizer, packs, settings.train) for packs in minibatches]
        yield fmean(losses[:count])


def demonstrated(experiment: Experiment, student: ModelPlayer) -> list[Sequence[Step]]:
    """The lessons of each demonstration."""
    lessons = []
    for number, shown in experiment.demonstrations.items():
        with blaming(f"warmup.demonstrations: {experiment.settings.warmup.demonstrations}, line {number}"):
            lessons.append(replay(experiment, student, shown))
    return lessons


def _by_trial(lessons: Sequence[Step]) -> list[Sequence[Step]]:
    return [[lessons[index] for index in trial] for trial in indices_by_trial(lessons)]


def _pack(policy: Policy, lessons: Sequence[Step], settings: TrainConfig) -> list[Pack]:
    return [Pack(policy, lessons, indices) for indices in plan_packs(policy, lessons, settings.pack_tokens)]


def _learn(policy: Policy, optimizer: Optimizer, packs: Sequence[Pack], settings: TrainConfig) -> float:
    """Take one optimiser step, and return the mean loss of a reply token."""
    tokens, total = sum(pack.reply_tokens for pack in packs), 0.0
    with policy.gradient_checkpointing(settings.gradient_checkpointing):
        for pack in packs:
            loss = -pack.score().logprob.sum() / tokens
            loss.backward()
            total += loss.item()
    optimizer.step()
    return total
