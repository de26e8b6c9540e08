"""A sample of a run's trials, word for word, for the page's browser."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mage_pipeline.storage.rollouts import Rollouts

_ITERATIONS = 4
_FIELDS = ("episode", "turn", "phase", "prompt", "reply", "answer", "status", "reward", "step_return", "advantage")


def sample_trials(evaluation: Path | None, rollouts: Sequence[Path], count: int) -> list[dict[str, Any]]:
    """Up to `count` trials from the evaluation and from each of a few iterations, chosen without regard to results."""
    spaced = np.unique(np.linspace(0, len(rollouts) - 1, _ITERATIONS).round().astype(int)) if rollouts else ()
    sources = {"evaluation": evaluation} if evaluation else {}
    sources |= {f"iteration {int(rollouts[index].name)}": rollouts[index] for index in reversed(spaced)}
    return [trial for source, folder in sources.items() for trial in _sample(source, Rollouts.load(folder), count)]


def _sample(source: str, rollouts: Rollouts, count: int) -> list[dict[str, Any]]:
    episodes, steps = rollouts.episodes, rollouts.advantages or rollouts.steps
    trials: dict[int, dict[str, Any]] = {}
    by_opponent: dict[str, list[int]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: (episode.trial, episode.episode)):
        if episode.trial not in trials:
            place = {"source": source, "trial": episode.trial, "opponent": episode.opponent, "seat": episode.seat}
            trials[episode.trial] = {**place, "episodes": [], "steps": []}
            by_opponent[episode.opponent].append(episode.trial)
        trials[episode.trial]["episodes"].append({"reward": episode.reward, "recap": episode.recap})
    for step in sorted(steps, key=lambda step: (step.episode, step.phase == "play", step.turn)):
        trials[step.trial]["steps"].append({name: getattr(step, name, None) for name in _FIELDS})
    in_turns = [trial for trial in chain.from_iterable(zip_longest(*by_opponent.values())) if trial is not None]
    return [trials[trial] for trial in sorted(in_turns[:count])]
