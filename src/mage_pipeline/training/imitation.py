"""The warm-up: supervised steps that teach a small model to write true notes. They never teach an action."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.engines import Completion, Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.errors import InputError
from mage_pipeline.models.policy import Policy
from mage_pipeline.rollout.experiment import Experiment
from mage_pipeline.rollout.lineup import against_pool, load_player
from mage_pipeline.rollout.matchups import sample_groups
from mage_pipeline.rollout.speakers import ModelPlayer
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.trials import Referee, note_steps, play_trials
from mage_pipeline.storage.rollouts import Rollouts
from mage_pipeline.storage.tables import Step
from mage_pipeline.training.executor import SERIAL
from mage_pipeline.training.optimizer import Optimizer
from mage_pipeline.training.scoring import Pack, plan_packs


def warm_up(experiment: Experiment, spec: AgentSpec, policy: Policy) -> Iterator[float]:
    """Yields the loss of each step as it is taken."""
    settings = experiment.settings
    optimizer = Optimizer(policy, settings.train.model_copy(update={"learning_rate": settings.warmup.learning_rate}))
    engine = TransformersEngine(policy, settings.rollout.pack_tokens, settings.rollout.cache_tokens)
    student = ModelPlayer(spec, engine, policy.tokenizer, Sampling())
    for step in range(settings.warmup.steps):
        if not (lessons := make_lessons(experiment, student, step)):
            raise InputError(
                "warmup.steps: there are no notes to learn from. The warm-up needs a game with a `fact` method, "
                "trials that go past one episode, and prompts within rollout.max_prompt_tokens."
            )
        loss = _accumulate(policy, lessons, settings.train)
        optimizer.step()
        yield loss


def make_lessons(experiment: Experiment, student: ModelPlayer, step: int) -> Sequence[Step]:
    """The notes that the student should have written, after episodes of random play against the training pool."""
    settings, player = experiment.settings, load_player(experiment, student.engine, None)
    player.spec = student.spec  # It plays at random, but remembers as the student would.
    teacher, last = _Teacher(against_pool(experiment, player), student), settings.trial.episodes - 1
    matchups = sample_groups(experiment, settings.warmup.trials, 1, "warmup", step)
    return teacher.reflect(play_trials(teacher, Rollouts(matchups), last), last).steps


class _Teacher(NamedTuple):
    """The phases of a trial in which each note is the game's own `fact`, in the student's tokens."""

    referee: Referee
    student: ModelPlayer

    def play_episode(self, rollouts: Rollouts, episode: int) -> Rollouts:
        return self.referee.play_episode(rollouts, episode)

    def reflect(self, rollouts: Rollouts, episode: int) -> Rollouts:
        student, lessons = self.student, []
        for trial in self.referee.ongoing(rollouts):
            assert trial.agent.memory
            prompt, fact = student.prompt("reflect", trial.agent.memory.looking_back()), trial.episodes[-1].fact
            if fact and prompt.fits:
                note = f"{self.referee.game.environment.note_opener} {fact}"
                reply = student.reply(prompt, Completion(student.style.note_reply(fact), (), "stop"), note)
                lessons += note_steps(trial.matchup, trial.agent.seat, episode, [reply])
        return rollouts + Rollouts(steps=lessons)


def _accumulate(policy: Policy, lessons: Sequence[Step], settings: TrainConfig) -> float:
    tokens = sum(len(lesson.reply_ids) for lesson in lessons)

    def work(indices: list[int]) -> tuple[Tensor, float]:
        loss = -Pack(policy, lessons, indices).score().logprob.sum() / tokens
        return loss, loss.item()

    with policy.gradient_checkpointing(settings.gradient_checkpointing):
        return sum(SERIAL.backpropagate(work, plan_packs(policy, lessons, settings.pack_tokens)))
