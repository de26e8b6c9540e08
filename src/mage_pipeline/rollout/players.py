"""Whoever sits in a seat: a script or a model. All answer a batch of turns."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from random import Random
from typing import NamedTuple, Protocol, cast

from mage_pipeline.config import Settings
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.envs import Environment, Move, Opponent
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.spiel import SEARCHES_KEPT, Mcts, SpielEnvironment, best_action
from mage_pipeline.errors import InputError
from mage_pipeline.models.text import Codec, Tokens
from mage_pipeline.prompts import Situation, Template
from mage_pipeline.rollout.bank import Bank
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
    trial_seed: int = 0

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
        for first in range(0, len(turns), SEARCHES_KEPT):
            batch = turns[first : first + SEARCHES_KEPT]
            if isinstance(self.script, Mcts):
                _search_ahead(self.script, batch)
            yield from (Decision(turn.guard.call(partial(self._choose, turn), by_player=True)) for turn in batch)

    def _choose(self, turn: Turn) -> str:
        script = playing(self.script, turn.trial_seed, turn.situation.episode)
        action = script.act(turn.game, Random(turn.seed), turn.earlier)
        if not isinstance(action, str) or (
            action not in turn.situation.actions and turn.game.read_action(action) != action
        ):
            raise ValueError(f"the opponent {type(script).__name__} chose {action!r}, which is not legal.")
        return action


def _search_ahead(script: Mcts, turns: Sequence[Turn]) -> None:
    """Fill the cache on every core, up to the first failure. OpenSpiel lets go of the GIL while it searches."""
    pool = ThreadPoolExecutor(os.cpu_count())
    submit_once = cache(partial(pool.submit, best_action))

    def start(turn: Turn) -> Future[int]:
        return submit_once(script.search(cast(SpielEnvironment, turn.game), Random(turn.seed)))

    try:
        started = [turn.guard.call(partial(start, turn), by_player=True) for turn in turns]
        for turn, search in zip(turns, started, strict=True):
            if search is None or turn.guard.call(search.result, by_player=True) is None:
                break
    finally:
        pool.shutdown(cancel_futures=True)


class Ask(NamedTuple):
    situation: Situation
    seed: int
    accept: Callable[[str], str | None]
    """Turns what the reply says into its answer."""


class Briefing(Protocol):
    """The part of an experiment that a model needs in order to play."""

    @property
    def settings(self) -> Settings: ...

    @property
    def templates(self) -> Mapping[str, Template]: ...


class Speaker(ABC):
    """A player that replies in words, and so can write notes."""

    def __init__(self, experiment: Briefing) -> None:
        self.settings = experiment.settings.rollout

    def act(self, turns: Sequence[Turn]) -> list[Decision]:
        replies = self.ask("play", [Ask(turn.situation, turn.seed, turn.read_action) for turn in turns])
        return [Decision(reply.answer, reply) for reply in replies]

    def reflect(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[Reply]:
        def shorten(note: str) -> str:
            return note[: self.settings.max_note_chars]

        return self.ask("reflect", [Ask(*pair, shorten) for pair in zip(situations, seeds, strict=True)])

    @abstractmethod
    def ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]: ...


class Prompt(NamedTuple):
    text: str
    tokens: Tokens
    trimmed: int
    choices: tuple[Tokens, ...]
    fits: bool


class ModelPlayer(Speaker):
    def __init__(
        self, experiment: Briefing, engine: Engine, codec: Codec, sampling: Sampling, bank: Bank | None = None
    ) -> None:
        super().__init__(experiment)
        self.engine, self.codec, self.sampling, self.bank = engine, codec, sampling, bank
        self.context = codec.context
        self.templates = experiment.templates
        self.style = style_for(self.settings, self.templates["reflect"].texts["note_opener"], codec)
        self.prompt = lru_cache(maxsize=1024)(self._prompt)  # Many trials meet the same situation.

    def _prompt(self, phase: Phase, situation: Situation) -> Prompt:
        """Forgets the bank's cases, and then the oldest episodes, until the prompt fits."""
        choices = self.style.choices(situation.actions)
        room = min(self.settings.max_prompt_tokens, self.context - max(map(len, choices), default=1))
        # A long reply limit must not crowd out the whole prompt: it is promised half the context at most.
        room = room if choices else min(room, self.context - min(self.settings.reply_limit, self.context // 2))
        cases = self.bank.recall(situation) if self.bank and phase == "play" else ()
        for trimmed in range(len(cases) + len(situation.memory) + 1):
            forgotten = max(0, trimmed - len(cases))
            shown = situation._replace(cases=cases[: max(0, len(cases) - trimmed)], memory=situation.memory[forgotten:])
            text, tokens = self.style.frame(self.templates[phase].render(shown))
            if len(tokens) <= room:
                break
        if not tokens:
            raise InputError(f"the prompt {self.templates[phase].path} is empty in episode {situation.episode}.")
        return Prompt(text, tokens, trimmed, choices, fits=len(tokens) <= room)

    def ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]:
        prompts = [self.prompt(phase, situation) for situation, _, _ in asks]
        replies = []
        drawn = self.sample(
            prompts, [ask.seed for ask in asks], self.style.stop_tokens(phase), self.settings.reply_limit
        )
        for prompt, (situation, _, accept), completion in zip(prompts, asks, drawn, strict=True):
            if completion.stop == "choice":
                answer: str | None = situation.actions[prompt.choices.index(completion.tokens)]
            else:
                said = self.style.read(phase, prompt.text, self.codec.decode(completion.tokens))
                answer = None if said is None else accept(said)
            replies.append(self.reply(prompt, completion, answer))
        return replies

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], stop: frozenset[int], limit: int
    ) -> list[Completion]:
        requests = [
            Request(prompt.tokens, seed, min(limit, self.context - len(prompt.tokens)), stop, prompt.choices)
            for prompt, seed in zip(prompts, seeds, strict=True)
            if prompt.fits
        ]
        completions = iter(self.engine.generate(requests, self.sampling))
        return [next(completions) if prompt.fits else Completion((), (), "overflow") for prompt in prompts]

    def reply(self, prompt: Prompt, completion: Completion, answer: str | None) -> Reply:
        return Reply(
            prompt=prompt.text,
            prompt_ids=prompt.tokens,
            trimmed=prompt.trimmed,
            choices=prompt.choices,
            temperature=self.sampling.temperature,
            reply=self.codec.decode(completion.tokens),
            reply_ids=completion.tokens,
            logprobs=completion.logprobs,
            stop=completion.stop,
            status=status_of(completion.stop, answer),
            answer=answer,
        )


def status_of(stop: Stop, answer: str | None) -> Status:
    if stop == "overflow":
        return "overflow"
    if stop == "length":
        return "cut_off"
    return "illegal" if answer is None else "ok"
