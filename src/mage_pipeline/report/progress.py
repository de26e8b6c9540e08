"""Progress as plain lines, which read the same in a terminal and in a log."""

import sys
from collections.abc import Sequence
from time import monotonic

from mage_pipeline.report.metrics import reward_by_episode
from mage_pipeline.tables import Step

_WARNINGS = {
    "overflow_share": "had a prompt that did not fit. Raise rollout.max_prompt_tokens",
    "cut_off_share": "were cut off. Raise rollout.max_reply_tokens",
}


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class TrainingProgress:
    def __init__(self, total: int) -> None:
        self.total = total
        self._times = [monotonic()]
        self._warned: set[str] = set()

    def show(self, iteration: int, metrics: dict[str, float], steps: Sequence[Step]) -> None:
        self._times = [*self._times[-5:], monotonic()]
        left = (self._times[-1] - self._times[0]) / (len(self._times) - 1) * (self.total - iteration)
        rewards = " ".join(f"{reward:+.2f}" for reward in reward_by_episode(metrics))
        line = f"Iteration {iteration:>{len(str(self.total))}}/{self.total}  reward by episode {rewards}"
        line += f"  {_clock(left)} left"
        if notes := [step.answer for step in steps if step.phase == "reflect" and step.answer]:
            # Quoted with escapes, so that model text cannot steer the terminal.
            line += f"  {notes[iteration * len(notes) // (self.total + 1)][:100]!r}"
        say(line)
        for name, advice in _WARNINGS.items():
            if metrics[name] > 0.2 and name not in self._warned:
                self._warned.add(name)
                say(f"Warning: {metrics[name]:.0%} of the steps {advice}.")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
