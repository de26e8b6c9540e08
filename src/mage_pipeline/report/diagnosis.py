"""Why a run does not learn, as far as its metrics tell. The terminal warns of it, and the report opens with it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from mage_pipeline.report.wording import signed
from mage_pipeline.training.metrics import reward_by_episode

History = Sequence[Mapping[str, float]]
"""The metrics of each iteration so far."""

_WINDOW = 10
"""Rewards are noisy, so they are judged over so many iterations at least, or over a fifth of the run."""
_LATE = 0.75
_RISE = 0.5
"""Entropy in nats that a token may gain over the start of a run."""
_FORMAT = (
    "Read some replies in the report. Then list the game's actions and use the `direct` style, let its `read_action` "
    "forgive more, or give it a `random` opponent, from which the format is taught."
)


def reply_faults(metrics: Mapping[str, float], tolerated: float = 0.2) -> dict[str, str]:
    """What is wrong with one iteration's replies, by the name of the metric that shows it."""
    forfeits, illegal, cut_off, overflow = (
        metrics.get(f"{name}_share", 0) for name in ("forfeit", "invalid", "cut_off", "overflow")
    )
    faults = {}
    if overflow > tolerated:
        faults["overflow_share"] = (
            f"{overflow:.0%} of the steps had a prompt that did not fit. Raise rollout.max_prompt_tokens."
        )
    elif forfeits > tolerated and illegal + cut_off > tolerated:  # Legal play may be meant to run out of turns.
        faults["forfeit_share"] = f"{forfeits:.0%} of the episodes were forfeited for lack of a valid move. {_FORMAT}"
    elif illegal > tolerated:
        faults["invalid_share"] = f"{illegal:.0%} of the replies held no valid move or note. {_FORMAT}"
    if cut_off > tolerated:
        faults["cut_off_share"] = (
            f"{cut_off:.0%} of the steps were cut off. Raise rollout.max_reply_tokens, unless they are gibberish."
        )
    return faults


def diagnose(history: History, is_late: bool) -> dict[str, str]:
    """Each symptom that the run shows now, with its likely cure. One that `is_late` should have begun to adapt."""
    symptoms = reply_faults(history[-1])
    if len(history) < 2 * _WINDOW:
        return symptoms
    entropy = [metrics.get("entropy", 0) for metrics in history]
    if (now := fmean(entropy[-_WINDOW:])) > (first := max(entropy[:_WINDOW])) + _RISE:
        symptoms["entropy"] = (
            f"the entropy of a token has risen from {first:.2f} to {now:.2f}, so replies may be turning into "
            "gibberish. Lower train.entropy, train.note_entropy or train.learning_rate."
        )
    for where, rewards in _rewards(history):
        last, lead = _Trend(rewards[:, -1]), _Trend(rewards[:, -1] - rewards[:, 0])
        # The peak is the best of many windows, so it takes a wide margin.
        if last.peak - last.end > max(7 * last.error, (last.peak - last.start) / 2):
            symptoms[f"fall{where}"] = (
                f"the last episode's reward{where} has collapsed from {signed(last.peak)} to "
                f"{signed(last.end)}. Lower train.learning_rate, or set train.publish to best."
            )
        elif is_late and rewards.shape[1] > 1 and lead.end <= lead.error:
            symptoms[f"flat{where}"] = (
                f"the last episode{where} is no better than the first, so the agent does not adapt. Check that the "
                "opponents call for different answers, and that trial.memory and the recap show which one is playing. "
                "If they do, raise train.horizon."
            )
    return symptoms


def what_is_judged(metrics: Mapping[str, float]) -> dict[str, float]:
    """The few metrics that a long run must keep for `diagnose`."""
    return {name: value for name, value in metrics.items() if re.fullmatch(r"entropy|\w+_share|reward/.*all/.*", name)}


def is_late(iteration: int, total: int) -> bool:
    return iteration >= _LATE * total


def verdict(history: History) -> tuple[str, list[str]]:
    """What a finished run has come to, in a sentence or a few, and its symptoms."""
    symptoms = [text[0].upper() + text[1:] for text in diagnose(history, is_late=True).values()]
    if len(history) < 2 * _WINDOW:
        return (
            f"With fewer than {2 * _WINDOW} iterations, it is too early to tell whether it learns.",
            symptoms,
        )
    sentences = []
    for where, rewards in _rewards(history):
        first, last = _Trend(rewards[:, 0]), _Trend(rewards[:, -1])
        learns = last.end - last.start > 3 * last.error
        sentences.append(
            f"{'It learns' if learns else 'RL has brought no clear gain'}{where}: over training, the last episode's "
            f"reward went from {signed(last.start)} to {signed(last.end)}"
            + (f", and the first episode ends at {signed(first.end)}." if rewards.shape[1] > 1 else ".")
        )
    return " ".join(sentences), symptoms


def _rewards(history: History) -> Iterator[tuple[str, NDArray[np.float64]]]:
    """For each game, the words that name it, and its reward by iteration and episode."""
    games = [found[1] for name in history[-1] if (found := re.fullmatch(r"reward/([^/]+)/all/episode_0", name))]
    for game in games or [""]:
        rewards = [own for metrics in history if (own := reward_by_episode(metrics, game))]
        if len(rewards) >= 2 * _WINDOW:
            yield f" in {game}" if game else "", np.array(rewards)


class _Trend:
    """The means of a noisy series over its first, best and last window, and the standard error of such a mean."""

    def __init__(self, values: NDArray[np.float64]) -> None:
        window = max(_WINDOW, len(values) // 5)
        means = np.convolve(values, np.ones(window) / window, "valid")
        self.start, self.peak, self.end = float(means[0]), float(means.max()), float(means[-1])
        # Learning is slow, so the change from one iteration to the next is mostly noise.
        self.error = float(np.diff(values).std() / np.sqrt(2 * window))
