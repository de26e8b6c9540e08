"""Iterations that teach the agent nothing, and policies that have collapsed onto one action."""

from collections import Counter
from collections.abc import Sequence

from mage_pipeline.config import Settings
from mage_pipeline.errors import MageError
from mage_pipeline.log import warn
from mage_pipeline.rollout.behaviour import COLLAPSED, strongest_habit
from mage_pipeline.storage.tables import CreditedStep

_RECOVERED = 0.8
_CAUSES = {
    "overflow": "The prompts did not fit: raise rollout.max_prompt_tokens.",
    "cut_off": "The replies were cut off: raise rollout.max_reply_tokens.",
    "illegal": "The model does not keep to the format: try rollout.style 'direct', or a larger model.",
}


def why_idle(steps: Sequence[CreditedStep], settings: Settings) -> str | None:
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
        cause = "The trials of each group played alike: if the agent is not done, raise train.entropy or train.pull."
    else:
        cause = "The trials of each group scored alike: the game may be too hard, or rollout.group_size too low."
    return f"every advantage was 0. {cause}"


class IdleWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._in_a_row, self._collapsed_onto = settings, 0, set[str]()

    def check(self, iteration: int, steps: Sequence[CreditedStep]) -> None:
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

    def _check_collapse(self, iteration: int, steps: Sequence[CreditedStep]) -> None:
        """Warn once, and again only if the policy has clearly recovered in between."""
        if not (habit := strongest_habit(steps)):
            return
        if habit.share < _RECOVERED:
            self._collapsed_onto.clear()
        elif habit.share >= COLLAPSED and habit.action not in self._collapsed_onto:
            self._collapsed_onto.add(habit.action)
            warn(
                f"in iteration {iteration}, the policy has collapsed onto one action: {habit.share:.0%} of its choices "
                f"were {habit.action[:80]!r}. Unless that is best, raise train.entropy or lower train.learning_rate."
            )
