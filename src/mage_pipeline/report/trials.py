"""The trials that the page's browser shows. They are ranked among all of a batch, and only the chosen ones are read."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mage_pipeline.errors import InputError
from mage_pipeline.report.findings import Row
from mage_pipeline.storage.parquet import Table
from mage_pipeline.tables import ADVANTAGES, EPISODES, FAILURES, STEPS
from mage_pipeline.training.metrics import shown_episodes

Shown = dict[str, Any]
"""A trial, as page.js takes it."""

_ITERATIONS = 4
_LONG, _EXCERPT, _RECAP = 100, 6, 300
"""A trial of more steps than `_LONG` keeps `_EXCERPT` from each end, and as many invalid ones."""
_WORDS = ["episode", "turn", "phase", "prompt", "reply", "answer", "status"]
_FIGURES = ["reward", "step_return", "advantage"]


class Selection(NamedTuple):
    first: int = 32
    """How many first trials to show from each source. Each of the other lists gets a quarter as many."""
    opponent: str | None = None
    whole: bool = False
    """Whether a long trial keeps every step."""

    @property
    def quarter(self) -> int:
        return ceil(self.first / 4)


def select_trials(
    evaluation: Path | None, rollouts: Sequence[Path], history: Sequence[Row], selection: Selection
) -> list[Shown]:
    """Trials of the evaluation and of a few iterations, and those that failed anywhere."""
    if not selection.first:
        return []
    evaluated = {"evaluation": evaluation} if evaluation else {}
    if evaluation and not (evaluation / EPISODES.file).exists():  # Each of several games has a folder.
        evaluated = {f"evaluation in {game.name}": game for game in sorted(evaluation.glob("*/"))} or evaluated
    iterations = {f"iteration {int(folder.name)}": folder for folder in reversed(rollouts)}
    sampled = {rollouts[index] for index in _iterations_to_show(history)}
    trials = [
        {"source": source, **trial}
        for source, folder in (evaluated | iterations).items()
        if source in evaluated or folder in sampled
        for trial in _finished(folder, selection)
    ]
    trials += [
        trial for group in (evaluated, iterations) for trial in islice(_failed(group, selection), selection.first)
    ]
    if selection.opponent is not None and not trials:
        raise InputError(f"--opponent: the report has no trial against '{selection.opponent}'. Check the name.")
    return trials


def _iterations_to_show(history: Sequence[Row]) -> set[int]:
    """A few at even steps, and the one with the most invalid replies."""
    spaced = np.linspace(0, len(history) - 1, min(len(history), _ITERATIONS)).round().astype(int).tolist()
    invalid = [row["invalid_share"] + row["cut_off_share"] + row["overflow_share"] for row in history]
    return {*spaced, *([invalid.index(max(invalid))] if any(invalid) else [])}


def _finished(folder: Path, selection: Selection) -> Iterator[Shown]:
    table: Table[Any] = ADVANTAGES if (folder / ADVANTAGES.file).exists() else STEPS
    episodes = _columns(folder, EPISODES, ["trial", "episode", "opponent", "seat", "reward"])
    steps = _columns(folder, table, ["trial", "episode", "phase", "turn", "status", "answer"])
    steps = steps.assign(invalid=(steps.status != "ok") & steps.answer.isna(), is_move=steps.phase == "play")
    if selection.opponent is not None:
        episodes = episodes[episodes.opponent == selection.opponent]
    ranks = _rank(episodes.sort_values(["trial", "episode"]), steps, selection)
    episodes, steps = (frame[frame.trial.isin(ranks)] for frame in (episodes, steps))
    in_order = dict(list(steps.sort_values(["episode", "is_move", "turn"]).groupby("trial")))
    kept = {trial: own.index[_excerpt(own.invalid.tolist(), selection)] for trial, own in in_order.items()}
    fields = _WORDS + (_FIGURES if table is ADVANTAGES else _FIGURES[:1])
    cells = _cells(folder, table, fields, [row for rows in kept.values() for row in rows])
    recaps = _cells(folder, EPISODES, ["recap"], episodes.index.tolist())
    for trial, own in episodes.sort_values("episode").groupby("trial"):
        played, rewards = in_order.get(trial, steps[:0]), own.reward.tolist()
        shown = {place: cells[row] for place, row in enumerate(played.index) if row in kept[trial]}
        yield {
            "trial": trial,
            "opponent": own.opponent.iloc[0],
            "seat": int(own.seat.iloc[0]),
            "ranks": ranks[trial],
            "rewards": [round(rewards[number], 4) for number in shown_episodes(len(rewards))],
            "invalid": int(played.invalid.sum()),
            **_story([(reward, recaps[row]["recap"]) for row, reward in own.reward.items()], shown, len(played)),
        }


def _columns(folder: Path, table: Table[Any], names: list[str]) -> pd.DataFrame:
    """A table without rows has no file."""
    file = folder / table.file
    return table.read_columns(file, names) if file.exists() else pd.DataFrame(columns=names, dtype=int)


def _cells(folder: Path, table: Table[Any], names: list[str], rows: list[int]) -> dict[int, Row]:
    return dict(zip(sorted(rows), table.read_cells(folder / table.file, names, rows), strict=True)) if rows else {}


def _rank(episodes: pd.DataFrame, steps: pd.DataFrame, selection: Selection) -> dict[int, dict[str, int]]:
    """For each trial that makes one of the page's lists, its place in each."""
    trials = episodes.groupby("trial").agg(
        opponent=("opponent", "first"), final=("reward", "last"), total=("reward", "sum")
    )
    trials = trials.assign(invalid=steps.groupby("trial").invalid.sum(), nth_met=trials.groupby("opponent").cumcount())
    worst = trials.sort_values(["final", "total", "trial"])
    lists = {
        "first": trials.sort_values(["nth_met", "trial"])[: selection.first].sort_index(),
        "worst": worst[: selection.quarter],
        "worst_by_opponent": worst.drop_duplicates("opponent")[: selection.quarter],
        "invalid": trials[trials.invalid > 0].sort_values("invalid", ascending=False, kind="stable")[
            : selection.quarter
        ],
    }
    ranks: dict[int, dict[str, int]] = defaultdict(dict)
    for name, listed in lists.items():
        for rank, trial in enumerate(listed.index):
            ranks[trial][name] = rank
    return ranks


def _failed(sources: Mapping[str, Path], selection: Selection) -> Iterator[Shown]:
    for source, folder in sources.items():
        for failure in FAILURES.load(folder):
            if selection.opponent not in (None, failure.opponent):
                continue
            steps = failure.transcript or []
            invalid = [step["status"] != "ok" and step["answer"] is None for step in steps]
            shown = {place: steps[place] for place in _excerpt(invalid, selection)}
            yield {
                "source": source,
                **{name: getattr(failure, name) for name in ("trial", "opponent", "seat", "traceback")},
                "ranks": {"failed": failure.trial},
                "rewards": [],
                "invalid": sum(invalid),
                **_story([(None, "")] * (failure.episode + 1), shown, len(steps)),
            }


def _excerpt(invalid: Sequence[bool], selection: Selection) -> list[int]:
    """The places of the steps to show."""
    places = range(len(invalid))
    if selection.whole or len(places) <= _LONG:
        return list(places)
    return sorted({*places[:_EXCERPT], *places[-_EXCERPT:], *np.flatnonzero(invalid)[:_EXCERPT].tolist()})


def _shared_length(first: str, second: str) -> int:
    """How many characters the two begin with alike."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda end: first[: end + 1] != second[: end + 1])


def _story(episodes: Sequence[tuple[float | None, str]], shown: Mapping[int, Row], length: int) -> Shown:
    """The episodes and steps as page.js unpacks them. A prompt is stored as what it adds to the one before."""
    steps, last_prompt, last_place = [], "", -1
    for place, step in shown.items():
        shared = _shared_length(last_prompt, step["prompt"])
        words = [step[name][shared:] if name == "prompt" else step[name] for name in _WORDS]
        steps.append([place - last_place - 1, shared, *words, *(round(step[n], 4) for n in _FIGURES if n in step)])
        last_prompt, last_place = step["prompt"], place
    if len(shown) == length:
        return {"episodes": [[number, *episode] for number, episode in enumerate(episodes)], "steps": steps}
    # A note is shown after the episode that it looks back on.
    numbers = {len(episodes) - 1, *(step["episode"] - (step["phase"] == "reflect") for step in shown.values())}
    return {
        "episodes": [
            [number, reward, recap if len(recap) <= _RECAP else f"…{recap[-_RECAP:]}"]
            for number, (reward, recap) in enumerate(episodes)
            if number in numbers
        ],
        "steps": steps,
    }
