"""A `scratch` model trains with the default recipe until it adapts, in two games of rock-paper-scissors."""

from collections.abc import Iterator
from statistics import fmean

from benchmarks.gpu.workload import Row, Workload, at_least
from benchmarks.timing import fresh_policy, play
from mage_pipeline.config import Settings
from mage_pipeline.core.learner import Learner
from mage_pipeline.core.schedule import scheduled
from mage_pipeline.core.types import episodes_of, steps_of
from mage_pipeline.experiment.loading import resolve

_ADAPTED = 0.6
"""Without memory the best is 0, which a batch misses by about 0.07. With it, the best is 0.72."""


def check(workload: Workload) -> Iterator[Row]:
    model = {"name": "scratch", "device": workload.device}
    experiment = resolve(Settings().changed(model=model, trial={"episodes": 2}, train={"horizon": 40}))
    policy = fresh_policy(experiment.settings)
    learner, reward, iteration = Learner(policy, experiment.settings.train), 0.0, 0
    while reward < _ADAPTED and iteration < experiment.settings.train.iterations:
        settings = scheduled(experiment.settings, iteration := iteration + 1)
        trials = play(experiment, policy, settings.credit, iteration)
        reward = fmean(episode.reward for episode in episodes_of(trials) if episode.episode == 1)
        learner.settings, learner.optimizer.param_groups[0]["lr"] = settings.train, settings.train.learning_rate
        learner.update(steps_of(trials), seed=iteration)
    yield at_least(f"learning: reward in the second game, at iteration {iteration}", reward, _ADAPTED)
