"""Whoever sits in a seat: a script or a model. All answer a batch of turns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from random import Random
from typing import NamedTuple, Protocol

from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.envs import Environment, Move, Opponent
from mage_pipeline.errors import InputError
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.text import Codec, Tokens
from mage_pipeline.prompts import Situation
from mage_pipeline.rollout.faults import Guard
from mage_pipeline.rollout.styles import style_for
from mage_pipeline.tables import Phase, Reply, Status, Stop


@dataclass(frozen=True)
class Turn:
    game: Environment
    situation: Situation
    earlier: Sequence[Sequence[Move]]
    seed: int
    guard: Guard = field(default_factory=Guard)

    def read_action(self, text: str) -> str | None:
        return self.guard.call(lambda: self.game.read_action(text))


class Decision(NamedTuple):
    action: str | None
    """None spends the turn and leaves the game as it was."""
    reply: Reply | None = None


class Player(Protocol):
    def act(self, turns: Sequence[Turn]) -> Iterable[Decision]: ...


class ScriptedPlayer:
    def __init__(self, script: Opponent) -> None:
        self.script = script

    def act(self, turns: Sequence[Turn]) -> Iterable[Decision]:
        """Lazily, so that a run of failures is cut short."""
        return (Decision(turn.guard.call(partial(self._choose, turn), by_player=True)) for turn in turns)

    def _choose(self, turn: Turn) -> str:
        action = self.script.act(turn.game, Random(turn.seed), turn.earlier)
        if not isinstance(action, str) or (
            action not in turn.situation.actions and turn.game.read_action(action) != action
        ):
            raise ValueError(f"the opponent {type(self.script).__name__} chose {action!r}, which is not legal.")
        return action


class Ask(NamedTuple):
    situation: Situation
    seed: int
    accept: Callable[[str], str | None]
    """Turns what the reply says into its answer."""


class Speaker(ABC):
    """A player that replies in words, and so can write notes."""

    def __init__(self, experiment: Experiment) -> None:
        self.settings = experiment.settings.rollout

    def act(self, turns: Sequence[Turn]) -> list[Decision]:
        replies = self._ask("play", [Ask(turn.situation, turn.seed, turn.read_action) for turn in turns])
        return [Decision(reply.answer, reply) for reply in replies]

    def reflect(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Reply]:
        def shorten(note: str) -> str:
            return note[: self.settings.max_note_chars]

        return self._ask("reflect", [Ask(*pair, shorten) for pair in zip(situations, seeds, strict=True)])

    @abstractmethod
    def _ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]: ...


class Prompt(NamedTuple):
    text: str
    tokens: Tokens
    trimmed: int
    choices: tuple[Tokens, ...]
    fits: bool


class ModelPlayer(Speaker):
    def __init__(self, experiment: Experiment, engine: Engine, codec: Codec, sampling: Sampling) -> None:
        super().__init__(experiment)
        self.engine, self.codec, self.sampling = engine, codec, sampling
        self.context = codec.context
        self.templates, self.style = experiment.templates, style_for(experiment, codec)
        self.prompt = lru_cache(maxsize=1024)(self._prompt)  # Many trials meet the same situation.

    def _prompt(self, phase: Phase, situation: Situation) -> Prompt:
        """Forgets the oldest episodes until the prompt fits."""
        choices = self.style.choices(situation.actions)
        room = min(self.settings.max_prompt_tokens, self.context - max(map(len, choices), default=1))
        # A long reply limit must not crowd out the whole prompt: it is promised half the context at most.
        room = room if choices else min(room, self.context - min(self.settings.reply_limit, self.context // 2))
        for trimmed in range(len(situation.memory) + 1):
            shown = situation._replace(memory=situation.memory[trimmed:])
            text, tokens = self.style.frame(self.templates[phase].render(shown))
            if len(tokens) <= room:
                break
        if not tokens:
            raise InputError(f"the prompt {self.templates[phase].path} is empty in episode {situation.episode}.")
        return Prompt(text, tokens, trimmed, choices, fits=len(tokens) <= room)

    def _ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]:
        prompts = [self.prompt(phase, situation) for situation, _, _ in asks]
        stop = self.style.stop_tokens(phase)
        requests = [
            Request(prompt.tokens, seed, self._reply_room(prompt), stop, prompt.choices)
            for prompt, (_, seed, _) in zip(prompts, asks, strict=True)
            if prompt.fits
        ]
        completions = iter(self.engine.generate(requests, self.sampling))
        replies = []
        for prompt, (situation, _, accept) in zip(prompts, asks, strict=True):
            completion = next(completions) if prompt.fits else Completion((), (), "overflow")
            text = self.codec.decode(completion.tokens)
            if completion.stop == "choice":
                answer: str | None = situation.actions[prompt.choices.index(completion.tokens)]
            else:
                said = self.style.read(phase, prompt.text, text)
                answer = None if said is None else accept(said)
            replies.append(
                Reply(
                    prompt=prompt.text,
                    prompt_ids=prompt.tokens,
                    trimmed=prompt.trimmed,
                    choices=prompt.choices,
                    temperature=self.sampling.temperature,
                    reply=text,
                    reply_ids=completion.tokens,
                    logprobs=completion.logprobs,
                    stop=completion.stop,
                    status=status_of(completion.stop, answer),
                    answer=answer,
                )
            )
        return replies

    def _reply_room(self, prompt: Prompt) -> int:
        return min(self.settings.reply_limit, self.context - len(prompt.tokens))


def status_of(stop: Stop, answer: str | None) -> Status:
    if stop == "overflow":
        return "overflow"
    if stop == "length":
        return "cut_off"
    return "illegal" if answer is None else "ok"
