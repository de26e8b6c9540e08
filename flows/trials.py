"""The trial loop with its two phases as tasks, for training and evaluation alike."""

from typing import Any, NamedTuple

from mage_pipeline.rollout.failures import review_failures
from mage_pipeline.rollout.lineup import Contestant
from mage_pipeline.rollout.trials import play_trials
from mage_pipeline.tasks.caching import RolloutsRef, Shards, load
from mage_pipeline.tasks.playing import play_episode, synthesize_reflections
from mage_pipeline.tasks.run import Run


class TaskPhases(NamedTuple):
    """Each phase is one task for each worker."""

    run: Run
    agent: Contestant
    evaluating: bool
    label: str

    def play_episode(self, rollouts: Shards, episode: int) -> Shards:
        return self._map(play_episode, rollouts, episode)

    def reflect(self, rollouts: Shards, episode: int) -> Shards:
        return self._map(synthesize_reflections, rollouts, episode) if self.run.experiment.spec.reflects else rollouts

    def _map(self, task: Any, rollouts: Shards, episode: int) -> Shards:
        shards = zip(self.run.shards(), rollouts, strict=True)
        calls = [self._asdict() | {"run": run, "rollouts": own, "episode": episode} for run, own in shards]
        return self.run.workers.map(task, calls)


def roll_out(run: Run, agent: Contestant, matchups: RolloutsRef, label: str, evaluating: bool = False) -> Shards:
    settings = run.experiment.settings
    episodes = settings.evaluation_episodes if evaluating else settings.trial.episodes
    shards: Shards = [matchups] * len(run.workers.engines)
    rollouts = play_trials(TaskPhases(run, agent, evaluating, label), shards, episodes)
    review_failures(load(rollouts), settings.env, by_opponent=evaluating)
    return rollouts
