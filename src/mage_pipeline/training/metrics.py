"""The metrics of a training iteration. docs/pipeline.md explains each."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from mage_pipeline.config.games import prefix
from mage_pipeline.config.sections import ALL
from mage_pipeline.core.types import Metrics, Trial, episodes_of, finished, steps_of
from mage_pipeline.envs.guard import HUNG
from mage_pipeline.evaluation.behaviour import Tallies
from mage_pipeline.evaluation.notes import true_share
from mage_pipeline.experiment import Experiment, GameSetup

VALIDATION_REWARD = "validation/reward"
BEST_REWARD, BEST_ITERATION = "validation/best_reward", "validation/best_iteration"
FEW_OPPONENTS = 20
"""A larger pool is logged and shown as a distribution, and not opponent by opponent."""
QUARTILES = ("worst", "lower_quartile", "median", "upper_quartile", "best")
_MOST_EPISODES = 10


def rollout_metrics(experiment: Experiment, trials: Sequence[Trial]) -> Metrics:
    """The metrics of trials that have their advantages."""
    settings, episodes, steps = experiment.settings, episodes_of(trials), steps_of(trials)
    statuses = Counter(step.status for step in steps)
    groups, advantages = {trial.matchup.group for trial in trials}, np.array([step.advantage for step in steps] or [0])
    counts = {
        "invalid_share": statuses["illegal"],
        "cut_off_share": statuses["cut_off"],
        "overflow_share": statuses["overflow"],
        "trimmed_share": sum(step.trimmed > 0 for step in steps),
        "zero_advantage_share": sum(step.advantage == 0 for step in steps),
    }
    metrics = _mean_rewards({ALL: finished(trials)}, settings.trial.episodes, in_common_units=True)
    for setup in experiment.trained_games:
        own = _game_metrics(setup, [trial for trial in finished(trials) if trial.game is setup.game])
        metrics |= {name.replace("/", f"/{setup.game.prefix}", 1): value for name, value in own.items()}
    if any(trial.failure and trial.failure.traceback.endswith(HUNG) for trial in trials):
        metrics["timed_out_after"] = settings.env.timeout
    return metrics | {
        **{name: count / max(len(steps), 1) for name, count in counts.items()},
        "forfeit_share": sum(episode.out_of_turns is not None for episode in episodes) / max(len(episodes), 1),
        "idle_group_share": 1 - len({step.group for step in steps if step.advantage}) / len(groups),
        "advantage_std": float(advantages.std()),
        "advantage_max": float(np.abs(advantages).max()),
        "failed_share": sum(bool(trial.failure) for trial in trials) / len(trials),
        "tokens/prompt": sum(len(step.prompt_ids) for step in steps),
        "tokens/sampled": sum(len(step.reply_ids) for step in steps),
    }


def _game_metrics(setup: GameSetup, trials: Sequence[Trial]) -> Metrics:
    length, episodes, by_opponent = setup.settings.trial.episodes, episodes_of(trials), defaultdict(list)
    for trial in trials:
        by_opponent[trial.matchup.opponent.removeprefix(setup.game.prefix)].append(trial)
    metrics = _mean_rewards({ALL: trials} if trials else {}, length)
    if len(setup.pool("train")) > FEW_OPPONENTS:
        last = [fmean(trial.agent.episodes[-1].reward for trial in own) for own in by_opponent.values()]
        metrics |= {f"opponents/{name}": value for name, value in quartiles(last).items()}
    else:
        metrics |= _mean_rewards(dict(sorted(by_opponent.items())), length)
    if (share := true_share(trials)) is not None:
        metrics["notes/true_share"] = share
    shown = shown_episodes(length)
    tallies = Tallies(episode for episode in episodes if episode.episode in shown)
    for number, behaviour in tallies.by_episode({episode.opponent: 1 for episode in episodes}).items():
        metrics |= name_behaviour(number, *behaviour)
    return metrics


def _mean_rewards(groups: Mapping[str, Sequence[Trial]], length: int, in_common_units: bool = False) -> Metrics:
    """A trial that has stopped keeps its last result. Dropping it would leave only the hard ones in later episodes."""

    def reward(trial: Trial, number: int) -> float:
        episodes = trial.agent.episodes
        return episodes[min(number, len(episodes) - 1)].reward * (trial.game.common_scale if in_common_units else 1)

    return {
        f"reward/{name}/episode_{number}": fmean(reward(trial, number) for trial in trials)
        for name, trials in groups.items()
        for number in range(length)
    }


def validation_score(trials: Sequence[Trial]) -> float:
    """The mean reward of each trial's last episode."""
    return fmean(trial.agent.episodes[-1].reward * trial.game.common_scale for trial in finished(trials))


def validation_metrics(iteration: int, trials: Sequence[Trial] | None, before: Mapping[str, float]) -> Metrics:
    """The iteration's score if it has one, and the best so far, which it takes over from the metrics `before` it."""
    best = {name: before[name] for name in (BEST_REWARD, BEST_ITERATION) if name in before}
    if trials is None:
        return best
    score = validation_score(trials)
    if score >= best.get(BEST_REWARD, score):
        best = {BEST_REWARD: score, BEST_ITERATION: iteration}
    return {VALIDATION_REWARD: score} | best


def name_behaviour(episode: int, actions: Mapping[str, float], metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        **{f"actions/{action}/episode_{episode}": share for action, share in actions.items()},
        **{f"game/{name}/episode_{episode}": value for name, value in metrics.items()},
    }


def shown_episodes(count: int) -> list[int]:
    """The episodes that tables and metrics cover: all of a short trial, and of a long one a few at even steps."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, _MOST_EPISODES)).tolist()]


def quartiles(rewards: Sequence[float]) -> dict[str, float]:
    return dict(zip(QUARTILES, np.quantile(rewards, np.linspace(0, 1, 5)).tolist(), strict=True)) if rewards else {}


def reward_by_episode(metrics: Mapping[str, float], game: str = "") -> list[float]:
    return _numbered(metrics, f"reward/{prefix(game)}{ALL}/episode_{{}}")


def by_learner(metrics: Mapping[str, float], name: str) -> list[float]:
    return _numbered(metrics, f"learners/{{}}/{name}")


def _numbered(metrics: Mapping[str, float], pattern: str) -> list[float]:
    values: list[float] = []
    while (name := pattern.format(len(values))) in metrics:
        values.append(metrics[name])
    return values
