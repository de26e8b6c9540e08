"""Supervised steps that teach a small model to write true notes. They never teach an action."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mage_pipeline.config import TrainConfig
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.envs.registry import random_player
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.learner.optimizer import Optimizer
from mage_pipeline.learner.scoring import Pack, plan_packs
from mage_pipeline.learner.team import local_team
from mage_pipeline.models.policy import Policy
from mage_pipeline.models.text import Tokens
from mage_pipeline.population.sampling import sample_groups
from mage_pipeline.rollout.agents import seat_model
from mage_pipeline.rollout.episode import play_episode
from mage_pipeline.rollout.players import ModelPlayer, ScriptedPlayer
from mage_pipeline.rollout.reflection import looking_back
from mage_pipeline.rollout.trial import Trials


class Lesson(NamedTuple):
    prompt_ids: Tokens
    reply_ids: Tokens
    choices: Sequence[Tokens] = ()
    temperature: float = 1.0


def warm_up(experiment: Experiment, policy: Policy) -> Iterator[float]:
    """Yields the loss of each step as it is taken."""
    settings = experiment.settings
    optimizer = Optimizer(policy, settings.train.model_copy(update={"learning_rate": settings.warmup.learning_rate}))
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    writer = seat_model(experiment, engine, policy.codec)
    for step in range(settings.warmup.steps):
        lessons = list(make_lessons(experiment, writer, step))
        if not lessons:
            raise InputError(
                "warmup.steps: there are no notes to learn from. The warm-up needs a game with a `fact` method, "
                "trials that go past one episode, and prompts within rollout.max_prompt_tokens."
            )
        loss = _accumulate(policy, lessons, settings.train)
        optimizer.step()
        yield loss


def _accumulate(policy: Policy, lessons: Sequence[Lesson], settings: TrainConfig) -> float:
    tokens, team = sum(len(lesson.reply_ids) for lesson in lessons), local_team(policy, settings.gradient_checkpointing)

    def work(indices: list[int]) -> tuple[Tensor, float]:
        loss = -Pack(policy, lessons, indices).score().logprob.sum() / tokens
        return loss, loss.item()

    with policy.recomputing(settings.gradient_checkpointing):
        return sum(team.backpropagate(work, plan_packs(policy, lessons, settings.pack_tokens, team.size)))


def make_lessons(experiment: Experiment, writer: ModelPlayer, step: int) -> Iterator[Lesson]:
    """Random play against the training pool, with a factual note after each episode."""
    settings = experiment.settings
    trials = Trials(sample_groups(experiment, settings.warmup.trials, 1, "warmup", step))
    for episode in range(settings.trial.episodes - 1):
        played, _ = play_episode(experiment, ScriptedPlayer(random_player(experiment.game)), trials)
        trials.record(played)
        for trial in trials.ongoing(settings.trial):
            prompt, fact = writer.prompt("reflect", looking_back(trial, settings.trial)), trial.episodes[-1].fact
            if fact and prompt.fits:
                trial.notes[episode] = f"{experiment.game.note_opener} {fact}"
                yield Lesson(prompt.tokens, writer.style.note_reply(fact))
