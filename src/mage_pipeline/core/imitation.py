"""Imitation before RL: the agent is taught the game's true notes, and a teacher's moves."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any

from mage_pipeline.config.sections import WarmupConfig
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.core.rollout import add_note, fresh, play_episode
from mage_pipeline.core.types import Decision, Episode, Player, Step, Trial, Turn, finished
from mage_pipeline.engines import Completion
from mage_pipeline.engines.futures import wait
from mage_pipeline.envs.seeds import derive
from mage_pipeline.prompts import Phase, Situation
from mage_pipeline.prompts.styles import TAGS, Prompt

if TYPE_CHECKING:  # Reading a params file need not wait for torch.
    from mage_pipeline.core.learner import Learner

_NOTHING_KNOWN = "I know nothing yet."

_REPLAYED_STEPS = 16

Examples = Sequence[Sequence[Step]]
"""For each trial, the steps that the agent should have taken."""


class Student(Player):
    """Sits in the agent's seat with its memory. It plays the actor's move, and keeps the teacher's as its step."""

    def __init__(self, model: ModelPlayer, teacher: Player | None, actor: Player, thinks: bool) -> None:
        self.model, self.teacher, self.actor, self.spec, self._thinks = model, teacher, actor, model.spec, thinks
        self.left_out: list[str] = []
        """For each example that could not be taught, why."""

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        played = [*map(wait, self.actor.act(turns))]
        if self.teacher is None:
            yield from played
            return
        taught = played if self.teacher is self.actor else [*map(wait, self.teacher.act(turns))]
        for turn, (action, own, again), (answer, said, _) in zip(turns, played, taught, strict=True):
            if own and own.prompt_ids:  # The model itself has played, and so has built the prompt already.
                choices = tuple(map(tuple, own.choices))
                prompt = Prompt(own.prompt, tuple(own.prompt_ids), own.trimmed, choices, own.stop != "overflow")
            else:
                prompt = self.model.style.prompt("play", turn.situation, turn.last)
            if answer and prompt.choices and answer not in turn.situation.actions:
                self.left_out.append("the `direct` style can say only the actions that the game lists.")
                answer = None
            step = self._example("play", turn.situation, prompt, answer, said) if answer else None
            yield Decision(action, step, again)

    def learn_notes(self, trials: Sequence[Trial], episode: int, known: Callable[[Episode], str]) -> None:
        """Give each trial the note that is `known` for its last episode, or else the teacher's."""
        notes = {trial: known(trial.agent.episodes[-1]) for trial in trials if not trial.is_over}
        said = self._ask_teacher([trial for trial, note in notes.items() if not note], episode)
        for trial, note in notes.items():
            opener, own = trial.game.environment.note_opener, said.get(trial)
            if ending := (note or (own and own.answer) or "").strip().removeprefix(opener).strip():
                situation = trial.agent.memory.looking_back()
                prompt = self.model.style.prompt("reflect", situation)
                if step := self._example("reflect", situation, prompt, f"{opener} {ending}", own):
                    add_note(trial, trial.agent, [step])

    def reset(self) -> None:
        for player in filter(None, (self.actor, self.teacher)):
            player.reset()

    def _ask_teacher(self, trials: Sequence[Trial], episode: int) -> dict[Trial, Step]:
        if not self.teacher:
            return {}
        seeds = [derive(trial.agent.seed, episode, "reflect") for trial in trials]
        with fresh([self.teacher]):
            notes = self.teacher.write_notes([trial.agent.memory.looking_back() for trial in trials], seeds)
        return {trial: note[0] for trial, note in zip(trials, notes, strict=True) if note}

    def _example(
        self, phase: Phase, situation: Situation, prompt: Prompt, answer: str, said: Step | None
    ) -> Step | None:
        """A thought and the answer, in the model's tokens. None if they do not fit."""
        model, thought = self.model, self._thought(phase, situation, said)
        tokens = model.style.write(phase, prompt, answer, thought)
        if thought and len(tokens) > model.spec.max_reply_tokens:  # It would learn to be cut off before its answer.
            tokens = model.style.write(phase, prompt, answer)
        if prompt.fits and len(prompt.tokens) + len(tokens) <= model.tokenizer.context:
            return model.step(prompt, Completion(tokens, (0.0,) * len(tokens), "stop"), answer)
        self.left_out.append("their prompts do not fit. Raise rollout.max_prompt_tokens, within the model's context.")
        return None

    def _thought(self, phase: Phase, situation: Situation, said: Step | None) -> str:
        """What the teacher `said` before its tag. Or else the newest thing learned, which is true and names no move."""
        if said:
            return re.sub(rf"(?is)(.*)<{TAGS[phase]}>.*", r"\1", said.reply)
        if not self._thinks:
            return ""
        remembered = (past.note or past.recap for past in reversed(situation.memory))
        return situation.recap or next(remembered, _NOTHING_KNOWN)


def collect_examples(
    trials: Sequence[Trial], episodes: int, student: Student, known: Callable[[Episode], str] | None
) -> Examples:
    """Play trials in which the agent is the student. Without `known`, no note is taught."""
    for episode in range(episodes):
        if episode > 0 and known:
            student.learn_notes(trials, episode, known)
        if student.teacher or episode < episodes - 1:  # No note follows the last episode.
            play_episode(trials, episode)
    return [trial.agent.steps for trial in finished(trials) if trial.agent.steps]


def imitate(
    learner: "Learner", settings: WarmupConfig, steps: int, batches: Iterable[tuple[Examples, Random]]
) -> Iterator[float]:
    """Learn from each batch, and from recent ones again. Yields the loss on each batch as it is first seen."""
    recent = deque[Any](maxlen=_REPLAYED_STEPS * settings.minibatches)
    for step, (examples, rng) in enumerate(batches):
        count = min(settings.minibatches, len(examples))
        new = [learner.packs([*chain(*examples[first::count])]) for first in range(count)]
        recent.extend(new)
        decayed = step / steps if settings.decay else 0
        learner.optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - decayed)
        losses = []
        for packs in new + rng.choices(recent, k=settings.replays * count):
            losses.append(learner.backward(packs)["loss"])
            learner.step()
        yield fmean(losses[:count])
