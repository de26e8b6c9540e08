"""Imitation before RL: supervised steps on the lessons of the game's facts, a teacher and demonstrations."""

from collections.abc import Iterator, Sequence
from itertools import chain
from random import Random

from torch import Tensor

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
from mage_pipeline.training.executor import SERIAL
from mage_pipeline.training.lessons import replay, teach
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.scoring import Pack, plan_packs


def warm_up(experiment: Experiment, spec: AgentSpec, policy: Policy) -> Iterator[float]:
    """Yields the loss of each step as it is taken."""
    settings, warmup = experiment.settings, experiment.settings.warmup
    optimizer = Optimizer(policy, settings.train.model_copy(update={"learning_rate": warmup.learning_rate}))
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    student = ModelPlayer(spec, engine, policy.tokenizer, Sampling())
    shown = demonstrated(experiment, student)
    for step in range(settings.warmup_steps):
        drawn = Random(derive(settings.seed, "demonstrations", step)).sample(shown, min(len(shown), warmup.trials))
        taught = teach(experiment, student, step) if warmup.teacher or settings.teaches_facts else ()
        if not (lessons := [*taught, *chain.from_iterable(drawn)]):
            raise InputError(
                "warmup.steps: there are no notes or actions to learn from. Facts need a game with a `fact` method and "
                "trials that go past one episode, and all lessons need prompts within rollout.max_prompt_tokens."
            )
        loss = _accumulate(policy, lessons, settings.train)
        optimizer.step()
        yield loss


def demonstrated(experiment: Experiment, student: ModelPlayer) -> list[Sequence[Step]]:
    """The lessons of each demonstration."""
    lessons = []
    for number, shown in experiment.demonstrations.items():
        with blaming(f"warmup.demonstrations: {experiment.settings.warmup.demonstrations}, line {number}"):
            lessons.append(replay(experiment, student, shown))
    return lessons


def _accumulate(policy: Policy, lessons: Sequence[Step], settings: TrainConfig) -> float:
    tokens = sum(len(lesson.reply_ids) for lesson in lessons)

    def work(indices: list[int]) -> tuple[Tensor, float]:
        loss = -Pack(policy, lessons, indices).score().logprob.sum() / tokens
        return loss, loss.item()

    with policy.gradient_checkpointing(settings.gradient_checkpointing):
        return sum(SERIAL.backpropagate(work, plan_packs(policy, lessons, settings.pack_tokens)))
