"""A sample of a run's trials, word for word, for the page's browser."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mage_pipeline.tables import ADVANTAGES, EPISODES, STEPS, Episode, Step

_ITERATIONS = 4
_FIELDS = ("episode", "turn", "phase", "prompt", "reply", "answer", "status", "reward", "step_return", "advantage")


def sample_trials(evaluation: Path | None, rollouts: Sequence[Path], count: int) -> list[dict[str, Any]]:
    """Up to `count` from the evaluation, and from each of a few evenly spaced iterations. Results play no part."""
    trials = []
    if evaluation:
        trials += _sample(
            "evaluation", EPISODES.read(evaluation / EPISODES.file), STEPS.read(evaluation / STEPS.file), count
        )
    spaced = np.unique(np.linspace(0, len(rollouts) - 1, _ITERATIONS).round().astype(int)) if rollouts else ()
    for folder in (rollouts[index] for index in reversed(spaced)):
        episodes, steps = EPISODES.read(folder / EPISODES.file), ADVANTAGES.read(folder / ADVANTAGES.file)
        trials += _sample(f"iteration {int(folder.name)}", episodes, steps, count)
    return trials


def _sample(source: str, episodes: Iterable[Episode], steps: Iterable[Step], count: int) -> list[dict[str, Any]]:
    trials: dict[int, dict[str, Any]] = {}
    by_opponent: dict[str, list[int]] = defaultdict(list)
    for each in sorted(episodes, key=lambda each: (each.trial, each.episode)):
        if each.trial not in trials:
            place = {"source": source, "trial": each.trial, "opponent": each.opponent, "seat": each.seat}
            trials[each.trial] = {**place, "episodes": [], "steps": []}
            by_opponent[each.opponent].append(each.trial)
        trials[each.trial]["episodes"].append({"reward": each.reward, "recap": each.recap})
    for step in sorted(steps, key=lambda step: (step.episode, step.phase == "play", step.turn)):
        trials[step.trial]["steps"].append({name: getattr(step, name, None) for name in _FIELDS})
    in_turns = [trial for trial in chain.from_iterable(zip_longest(*by_opponent.values())) if trial is not None]
    return [trials[trial] for trial in sorted(in_turns[:count])]
