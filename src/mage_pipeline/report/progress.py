"""Progress as plain lines, with each warning once, and a stop for a run whose iterations teach nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from time import monotonic

from mage_pipeline.config import Settings
from mage_pipeline.core.types import Step
from mage_pipeline.errors import MageError
from mage_pipeline.evaluation.behaviour import COLLAPSED, strongest_habit
from mage_pipeline.log import say, warn
from mage_pipeline.report.diagnosis import History, diagnose, is_late, what_is_judged
from mage_pipeline.training.metrics import BEST_ITERATION, VALIDATION_REWARD, by_learner, reward_by_episode

_GAPS = {
    "sampler_gap": (0.05, "Check that both run the same model, revision and dtype, without quantisation."),
    "lag_gap": (0.1, "Sampling that far behind learns worse: lower train.learning_rate, or turn train.overlap off."),
}
"""The gaps that are tolerated at first, and what to do about a larger one."""


class TrainingProgress:
    def __init__(self, total: int, games: Iterable[str] = (), history: History = ()) -> None:
        """A run that resumes has a `history`."""
        self.total, self._games, self._history = total, [*games] or [""], [*map(what_is_judged, history)]
        self._times = [monotonic()]
        self._warned: set[str] = set()
        self._tolerated = {name: gap for name, (gap, _) in _GAPS.items()}

    def show(self, iteration: int, metrics: dict[str, float], steps: Sequence[Step]) -> None:
        self._times = [*self._times[-5:], monotonic()]
        left = (self._times[-1] - self._times[0]) / (len(self._times) - 1) * (self.total - iteration)
        by_game = {
            game: " ".join(f"{reward:+.2f}" for reward in reward_by_episode(metrics, game)) for game in self._games
        }
        rewards = ", ".join(f"{game} {own}".strip() for game, own in by_game.items() if own)
        line = f"Iteration {iteration:>{len(str(self.total))}}/{self.total}  reward by episode {rewards}"
        if VALIDATION_REWARD in metrics:
            line += f"  validation {metrics[VALIDATION_REWARD]:+.2f}, best at {metrics[BEST_ITERATION]}"
        line += f"  {_clock(left)} left"
        # A form has a step for each field, and the last holds all of it.
        written = {(step.trial, step.episode): step.answer for step in steps if step.phase == "reflect" and step.answer}
        if notes := [*written.values()]:
            # Quoted with escapes, so that model text cannot steer the terminal.
            line += f"  {notes[iteration * len(notes) // (self.total + 1)][:100]!r}"
        say(line)
        if "learners/diversity" in metrics:
            say(_describe_selection(metrics))
        self._history.append(what_is_judged(metrics))
        for name, warning in diagnose(self._history, is_late(iteration, self.total)).items():
            if name not in self._warned:
                self._warned.add(name)
                warn(warning)
        for name, (_, advice) in _GAPS.items():
            if (gap := metrics.get(name, 0)) > self._tolerated[name]:
                self._tolerated[name] = 2 * gap
                warn(f"the sampler's log-probabilities are now {gap:.3f} from the learner's, on average. {advice}")


def _describe_selection(metrics: dict[str, float]) -> str:
    scores = " ".join(f"{score:+.2f}" for score in by_learner(metrics, "validation"))
    parents = by_learner(metrics, "parent")
    copies = "".join(f", {number} copies {parent}" for number, parent in enumerate(parents) if number != parent)
    return f"Validation {scores}: learner {metrics['learners/leader']} leads{copies}."


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


_RECOVERED = 0.8
_CAUSES = {
    "overflow": "The prompts did not fit: raise rollout.max_prompt_tokens.",
    "cut_off": "The replies were cut off: raise rollout.max_reply_tokens.",
    "illegal": "The model does not keep to the format: try rollout.style 'direct', or a larger model.",
}


def why_idle(steps: Sequence[Step], settings: Settings) -> str | None:
    """Why an iteration's steps teach nothing, with the likely cause. None if they do teach."""
    moves = [step for step in steps if step.phase == "play"]
    if not moves:
        return "the agent had no turn. Check trial.seats."
    if all(step.answer is None for step in moves):
        [(status, _)] = Counter(step.status for step in moves).most_common(1)
        return f"no reply was a valid action. {_CAUSES[status]}"
    if any(step.advantage for step in steps) or not settings.train.learning_rate:
        return None
    if len({(step.group, step.episode, step.turn, step.answer) for step in moves}) == len(
        {(step.group, step.episode, step.turn) for step in moves}
    ):
        cause = "The trials of each group played alike: if the agent is not done, raise train.pull."
    else:
        cause = "The trials of each group scored alike: the game may be too hard, or rollout.group_size too low."
    return f"every advantage was 0. {cause}"


class IdleWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._in_a_row, self._collapsed_onto = settings, 0, set[str]()

    def check(self, iteration: int, steps: Sequence[Step]) -> None:
        """Warn of an idle iteration, and stop a run that goes on like that."""
        self._check_collapse(iteration, steps)
        train, reason = self._settings.train, why_idle(steps, self._settings)
        self._in_a_row = self._in_a_row + 1 if reason else 0
        if self._in_a_row >= train.max_idle_iterations and iteration < train.iterations:
            raise MageError(
                f"in {self._in_a_row} iterations in a row, {reason} Finished work is kept: set train.iterations to "
                f"{iteration} to publish it, or raise train.max_idle_iterations to go on."
            )
        if reason:
            warn(f"in iteration {iteration}, {reason}")

    def _check_collapse(self, iteration: int, steps: Sequence[Step]) -> None:
        """Warn once, and again only if the policy has clearly recovered in between."""
        if not (habit := strongest_habit(steps)):
            return
        if habit.share < _RECOVERED:
            self._collapsed_onto.clear()
        elif habit.share >= COLLAPSED and habit.action not in self._collapsed_onto:
            self._collapsed_onto.add(habit.action)
            warn(
                f"in iteration {iteration}, the policy has collapsed onto one action: {habit.share:.0%} of its choices "
                f"were {habit.action[:80]!r}. Unless that is best, raise train.pull or lower train.learning_rate."
            )
