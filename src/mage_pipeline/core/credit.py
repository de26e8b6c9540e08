"""From rewards to advantages: how much better each step was than its peers. docs/method.md gives the formulas."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mage_pipeline.config import CreditConfig
from mage_pipeline.core.types import Step, Trial, finished
from mage_pipeline.envs.game import Game
from mage_pipeline.errors import InputError

RunningStats = dict[str, dict[str, dict[str, float]]]
"""The running `mean` and `variance` of each signal (`episode` or `step`), by opponent."""

COLUMNS = ["group", "trial", "opponent", "episode", "phase", "anchor", "reward"]
"""Those that the formulas need. They also read `valid` and `reply_tokens`, if the steps have them."""

_Values = NDArray[np.float64]
_ANCHOR = ["group", "opponent", "anchor"]
_TRIAL = ["group", "trial"]
_EPISODE = [*_TRIAL, "episode", "phase"]
_OF_NOTES = ["choices", "logprobs", "answer"]
_EPSILON = 1e-6


class Credit:
    """A rule for credit. Its state is that of the `opponent_running` baseline."""

    def __init__(self, settings: CreditConfig, running: RunningStats | None = None) -> None:
        self.settings, self.running = settings, {} if running is None else running

    def assign(self, trials: Sequence[Trial]) -> None:
        """Give the agent's steps their returns and advantages. No baseline sees the steps of two games together."""
        by_game: dict[Game, list[Step]] = defaultdict(list)
        for trial in finished(trials):
            by_game[trial.game] += _with_unplayed_episodes(trial)
        for steps in by_game.values():
            credited = self.add_advantages(self.frame(steps))
            values = zip(steps, credited["step_return"].tolist(), credited["advantage"].tolist(), strict=True)
            for step, step_return, advantage in values:
                step.step_return, step.advantage = step_return, advantage

    def frame(self, steps: Sequence[Step]) -> pd.DataFrame:
        names = [*COLUMNS, "valid", "reply_tokens", *(_OF_NOTES if self.settings.note_information else ())]
        return pd.DataFrame({name: [*map(attrgetter(name), steps)] for name in names})

    def add_advantages(self, steps: pd.DataFrame) -> pd.DataFrame:
        """A copy of the steps with `step_return` and `advantage`. A trial's rows must be in turn order."""
        frame, settings = steps.reset_index(drop=True), self.settings
        penalty, over_batch = _penalty(frame, settings), settings.divide_by_std == "batch"
        score, step_return = _signals(frame, settings) - (0 if over_batch else penalty)
        advantage = settings.step_weight * _centre(step_return, "step", frame, settings, self.running)
        if settings.baseline != "turn":
            advantage += _centre(score, "episode", frame, settings, self.running)
        if over_batch:  # Penalties come last, so that they weigh the same whatever the rewards' size.
            advantage = advantage / ((len(frame) and advantage.std()) or 1) - penalty
        if settings.note_information and {*_OF_NOTES} <= {*frame}:
            advantage += settings.note_information * _information(frame)
        return steps.assign(step_return=step_return, advantage=advantage)

    def state_dict(self) -> dict[Any, Any]:
        return {"running": self.running}

    def load_state_dict(self, state: Mapping[Any, Any]) -> None:
        self.running = state["running"]


def _with_unplayed_episodes(trial: Trial) -> list[Step]:
    """An episode that ended before the agent moved gets an empty step, so that its reward reaches the earlier ones."""
    steps, scale = [*trial.agent.steps], trial.game.config.reward_scale or 1
    played = {step.episode for step in steps if step.phase == "play"}
    for episode in trial.agent.episodes:
        if episode.episode not in played:
            trial.place(empty := Step("", (), 0, (), 1.0, "", (), (), "stop", "ok", ""), trial.agent, "play", 0)
            empty.episode, empty.anchor, empty.reward = episode.episode, "<no move>", scale * episode.reward
            steps.append(empty)
    return sorted(steps, key=attrgetter("episode"))


def _signals(steps: pd.DataFrame, settings: CreditConfig) -> _Values:
    """The episode score E and the step return G of every step, as two rows."""
    rewards = steps["reward"].to_numpy(float)
    episodes, is_play = steps["episode"].to_numpy(int), (steps["phase"] == "play").to_numpy(bool)
    score, step_return = signals = np.zeros((2, len(steps)))
    if settings.reward == "final":
        rewards = rewards * _episode_weights(steps, settings.early_weight)
    is_differential = settings.reward == "differential"
    gamma_episode = 0.0 if settings.reward == "single" else settings.gamma_episode

    for trial in steps.groupby(_TRIAL, sort=False).indices.values():
        plays: dict[int, list[int]] = defaultdict(list)
        for row in trial[is_play[trial]]:
            plays[episodes[row]].append(row)
        order = sorted({*episodes[trial]})  # In some episodes, the agent may have had no move.
        totals, future = np.array([rewards[plays[episode]].sum() for episode in order]), 0.0
        outcomes = np.diff(totals, prepend=0.0) if is_differential else totals
        for episode, outcome in zip(reversed(order), reversed(outcomes), strict=True):
            if not plays[episode]:
                future = outcome + gamma_episode * future
            for row in reversed(plays[episode]):
                last = row == plays[episode][-1]
                paid = outcome * last if is_differential else rewards[row]
                future = paid + (gamma_episode if last else settings.gamma_step) * future
                score[row], step_return[row] = outcome, future
            step_return[trial[~is_play[trial] & (episodes[trial] == episode)]] = future
    return signals


def _episode_weights(steps: pd.DataFrame, early_weight: float) -> _Values:
    """A trial's last episode counts in full. If the trial has stopped early, it also stands for those left out."""
    episodes = steps["episode"].to_numpy(int)
    last, longest = (steps.groupby(keys)["episode"].transform("max").to_numpy(int) for keys in (_TRIAL, ["group"]))
    return np.where(episodes == last, 1 + early_weight * (longest - last), early_weight)


def _information(steps: pd.DataFrame) -> _Values:
    """For a note or a field, how much likelier it was after its own episode than in the whole batch, in nats."""
    # It goes by what is remembered, since a thought may tell all while the note after it tells nothing.
    notes = steps[(steps["phase"] == "reflect") & (steps["answer"].fillna("") != "")]
    # A batch cannot tell how likely a free text is that it holds only once.
    notes = notes[(notes["choices"].map(len) > 0) | notes.duplicated("answer", keep=False)]
    # Only among notes that began alike, or a field would be paid for repeating the one before.
    notes = notes.assign(begun=notes.groupby(_EPISODE)["answer"].shift())
    field = ["episode", "anchor", "begun"]
    alike, all_ = (notes.groupby(by, dropna=False)["phase"].transform("size") for by in ([*field, "answer"], field))
    nats = notes["logprobs"].map(sum).astype(float) - np.log(alike / all_)
    centred = nats - nats.groupby([notes["episode"], notes["anchor"]]).transform("mean")
    return np.asarray(centred.reindex(steps.index, fill_value=0), float)


def _penalty(steps: pd.DataFrame, settings: CreditConfig) -> _Values:
    penalty = np.zeros(len(steps))
    if "valid" in steps:
        penalty += settings.invalid_penalty * ~steps["valid"].to_numpy(bool)
    if settings.length_penalty and "reply_tokens" in steps:
        if settings.length_limit is None:
            raise InputError("credit.length_penalty needs credit.length_limit, the longest reply in tokens.")
        half = settings.length_limit / 2
        penalty += settings.length_penalty * np.clip((steps["reply_tokens"].to_numpy(float) - half) / half, 0, 1)
    return penalty


def _centre(
    values: _Values, signal: str, steps: pd.DataFrame, settings: CreditConfig, running: RunningStats
) -> _Values:
    """Subtract the baseline, and divide by the deviation of the same set if asked to."""
    if settings.baseline == "opponent_running":
        batch = _peers(values, steps, ["opponent"])
        peers = _running_peers(batch, steps, running.setdefault(signal, {}), settings.running_decay)
    elif settings.baseline == "global":
        peers = _peers(values, steps.assign(batch=0), ["batch"])
    elif settings.baseline == "turn":
        turns = steps.assign(turn=steps.groupby(_EPISODE).cumcount())
        peers = _closest_peers(values, turns, ["group", "episode", "phase", "turn"])
    elif settings.baseline == "matched":
        peers = _closest_peers(values, steps, [*_ANCHOR, "episode"])
    elif settings.baseline == "paper":
        peers = _peers(values, steps, ["group"] if signal == "episode" else _ANCHOR, by_step=True)
    else:
        peers = _peers(values, steps, ["group"] if signal == "episode" else [*_ANCHOR, "episode"])
    centred: _Values = values - peers["mean"].to_numpy(float)
    # Equal rewards must give exact zeros, or a division would turn their rounding residue into a signal.
    centred[np.abs(centred) <= 1e-12 * np.maximum(1, np.abs(values))] = 0
    if settings.divide_by_std is True:
        centred /= np.sqrt(peers["variance"].to_numpy(float)) + _EPSILON
    return centred


def _peers(values: _Values, steps: pd.DataFrame, keys: list[str], by_step: bool = False) -> pd.DataFrame:
    """For each step, the statistics of the steps that share its keys.

    An episode's steps share one vote, and so do a note's. `by_step` gives each step its own, as the authors' code does.
    """
    sets = steps.groupby(keys, sort=False).ngroup().to_numpy(int)
    voters = steps.groupby([*dict.fromkeys([*keys, *_EPISODE])], sort=False).ngroup().to_numpy(int)
    weights = np.ones(len(steps)) if by_step else 1 / np.bincount(voters)[voters]

    def total(terms: _Values) -> _Values:
        return np.asarray(np.bincount(sets, weights * terms)[sets], float)

    count = total(np.ones(len(steps))).round()
    mean = total(values) / count
    variance = total((values - mean) ** 2) / np.maximum(count - 1, 1)
    return pd.DataFrame({"mean": mean, "variance": variance, "count": count})


def _closest_peers(values: _Values, steps: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Those that share the keys, or where a trial is alone there, its group's steps in that episode and phase."""
    peers = _peers(values, steps, keys)
    return peers.where(peers["count"] > 1, _peers(values, steps, ["group", "episode", "phase"]))


def _running_peers(
    batch: pd.DataFrame, steps: pd.DataFrame, running: dict[str, dict[str, float]], decay: float
) -> pd.DataFrame:
    """Fold the batch's statistics of each opponent into the running ones, and give those for each step."""
    opponents = steps["opponent"].astype(str)
    for opponent, rows in batch.groupby(opponents):
        mean, variance = float(rows["mean"].iloc[0]), float(rows["variance"].iloc[0])
        if old := running.get(opponent):
            # The variance of the mixture: a shift of the mean counts as spread.
            shift = decay * (1 - decay) * (mean - old["mean"]) ** 2
            variance = decay * old["variance"] + (1 - decay) * variance + shift
            mean = decay * old["mean"] + (1 - decay) * mean
        running[opponent] = {"mean": mean, "variance": variance}
    return pd.DataFrame([running[opponent] for opponent in opponents], columns=["mean", "variance"])
