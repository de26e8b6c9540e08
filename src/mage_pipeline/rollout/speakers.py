"""Players that are language models: one that an engine samples token by token, and one behind a chat API."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.chat import ChatModel, ChatReply
from mage_pipeline.engines.futures import Later, then, wait
from mage_pipeline.errors import InputError
from mage_pipeline.models.thinking import closer_for
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.rollout.amem import LinkedNotes
from mage_pipeline.rollout.bank import Bank
from mage_pipeline.rollout.form import FORM, fill_forms
from mage_pipeline.rollout.players import Decision, Player, Turn
from mage_pipeline.rollout.prompts import Situation
from mage_pipeline.rollout.spec import AgentSpec
from mage_pipeline.rollout.styles import TAGS, Prompt, find_fork, last_tag, style_for
from mage_pipeline.rollout.tool_calls import as_text, read_call, with_tools
from mage_pipeline.storage.checkpoint import Weights
from mage_pipeline.storage.tables import Phase, Reply, Status, Stop

_FEW = 16
"""So many remembered episodes are tried at once."""


class Ask(NamedTuple):
    situation: Situation
    seed: int
    accept: Callable[[str], str | None]
    """Turns what the reply says into its answer: a legal action, or a note."""
    last: Reply | None = None


class Speaker(Player):
    """A player that replies in words, and so can write notes."""

    spec: AgentSpec

    def act(self, turns: Sequence[Turn]) -> list[Decision | Later[Decision]]:
        replies = self.submit("play", [Ask(turn.situation, turn.seed, turn.read_action, turn.last) for turn in turns])
        return [then(reply, partial(self.decide, turn.situation)) for turn, reply in zip(turns, replies, strict=True)]

    def decide(self, situation: Situation, reply: Reply) -> Decision:
        """The reply's call of a tool, or else its action. An action beside a call rests on a made-up result."""
        call = read_call(reply.reply, self.began_thinking(reply.prompt, reply.stop)) if situation.tools else None
        if not call or (reply.answer is not None and call[:2] in (made[:2] for made in situation.calls)):
            return Decision(reply.answer, reply)
        if situation.may_call:
            return Decision(None, replace(reply, answer=as_text(call), status="ok", fork=None), call)
        status: Status = "illegal" if reply.status == "ok" else reply.status
        return Decision(None, replace(reply, answer=None, status=status, fork=None))

    def began_thinking(self, prompt: str, stop: Stop) -> bool:
        """Whether a reply began within a thought that the chat template had opened."""
        return bool(closer_for(prompt))

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
        """Each note is one reply. A chat API cannot be constrained, so it is only asked to follow the form."""
        form, limit = FORM if self.spec.note_form else "", self.spec.max_note_chars
        asks = [
            Ask(situation._replace(form=form), seed, lambda note: note[:limit])
            for situation, seed in zip(situations, seeds, strict=True)
        ]
        return [[reply] for reply in self.ask("reflect", asks)]

    def ask(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply]:
        return [wait(reply) for reply in self.submit(phase, asks)]

    @abstractmethod
    def submit(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply | Later[Reply]]: ...


class ModelPlayer(Speaker):
    """It loads its `weights` before each batch, so several can share an engine. With None, it takes the engine's."""

    def __init__(
        self, spec: AgentSpec, engine: Engine, tokenizer: Tokenizer, sampling: Sampling, weights: Weights | None = None
    ) -> None:
        self.spec, self.engine, self.tokenizer, self.sampling, self.weights = spec, engine, tokenizer, sampling, weights
        self.bank: Bank | LinkedNotes | None = None
        if checkpoint := weights.checkpoint if weights else None:
            if notes := checkpoint.read_notes():
                self.bank = LinkedNotes(notes, spec)
            elif cases := checkpoint.read_bank():
                self.bank = Bank(cases, spec.shown)
        self.style = style_for(spec, tokenizer)

    @property
    def max_tokens(self) -> int:
        """The longest that a prompt and its reply may be together."""
        return min(self.tokenizer.context, self.spec.max_prompt_tokens + self.spec.max_reply_tokens)

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
        return fill_forms(self, situations, seeds) if self.spec.note_form else super().write_notes(situations, seeds)

    def due(self, waiting: int, more_to_come: bool) -> int:
        """An engine that samples in batches gets whole ones, so that its rounding does not follow others' timing."""
        return 0 if more_to_come and not self.engine.streams else min(waiting, self.engine.width or waiting)

    def rest(self) -> None:
        self.engine.forget()

    def submit(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply | Later[Reply]]:
        prompts = [self.prompt(phase, ask.situation, ask.last) for ask in asks]
        seeds, stop = [ask.seed for ask in asks], self.style.stop_tokens(phase)
        drawn = zip(asks, prompts, self.sample(prompts, seeds, stop, self.spec.max_reply_tokens), strict=True)
        return [then(completion, partial(self._read, phase, ask, prompt)) for ask, prompt, completion in drawn]

    def _read(self, phase: Phase, ask: Ask, prompt: Prompt, completion: Completion) -> Reply:
        if completion.stop == "choice":
            return self.reply(prompt, completion, ask.situation.actions[prompt.choices.index(completion.tokens)])
        said = self.style.read(phase, prompt.text, self.tokenizer.decode(completion.tokens))
        reply = self.reply(prompt, completion, None if said is None else ask.accept(said))
        if reply.answer in ask.situation.actions:
            reply.fork = find_fork(self.tokenizer, ask.situation.actions, completion.tokens)
        return reply

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], stop: frozenset[int], limit: int
    ) -> list[Completion | Later[Completion]]:
        requests = [
            Request(prompt.tokens, seed, min(limit, self.tokenizer.context - len(prompt.tokens)), stop, prompt.choices)
            for prompt, seed in zip(prompts, seeds, strict=True)
            if prompt.fits
        ]
        if self.weights:
            self.engine.load(self.weights, self.max_tokens)
        completions = iter(self.engine.submit(requests, self.sampling))
        return [next(completions) if prompt.fits else Completion((), (), "overflow") for prompt in prompts]

    def reply(self, prompt: Prompt, completion: Completion, answer: str | None) -> Reply:
        return _reply(prompt, self.sampling.temperature, self.tokenizer.decode(completion.tokens), completion, answer)

    def prompt(self, phase: Phase, situation: Situation, last: Reply | None = None) -> Prompt:
        """The prompt for a situation. The bank's cases, and then the oldest episodes, are left out until it fits."""
        choices, context = self.style.choices(situation.actions), self.tokenizer.context
        room = min(self.spec.max_prompt_tokens, context - max(map(len, choices), default=1))
        # A long reply limit must not crowd out the whole prompt: it is promised half the context at most.
        room = room if choices else min(room, context - min(self.spec.max_reply_tokens, context // 2))
        cases = self.bank.recall(situation) if self.bank and phase == "play" else ()
        earlier = (last.prompt, last.prompt_ids) if last else None
        memory, most = situation.memory, len(cases) + len(situation.memory)

        def showing(kept: int) -> Prompt:
            shown = situation._replace(cases=cases[: max(0, kept - len(memory))], memory=memory[-kept:] if kept else ())
            text, tokens = self.style.frame(self.spec.templates[phase].render(shown), shown, earlier)
            return Prompt(text, tokens, most - kept, choices, fits=len(tokens) <= room)

        # The search begins with the newest, so that its cost follows the prompt's length and not the memory's.
        prompt = showing(kept := min(most, _FEW))
        while prompt.fits and kept < most:
            prompt = showing(kept := min(most, 2 * kept))
        if not prompt.fits:
            prompt = showing(bisect_left(range(1, kept), True, key=lambda count: not showing(count).fits))
        if not prompt.tokens:
            raise InputError(f"the prompt {self.spec.templates[phase].path} is empty in episode {situation.episode}.")
        return prompt


class ChatPlayer(Speaker):
    """A frozen chat model. It reasons freely and tags its answer, and its replies have no token ids."""

    def __init__(self, spec: AgentSpec, model: ChatModel) -> None:
        self.spec, self.model = spec, model

    def rest(self) -> None:
        self.model.forget()

    def began_thinking(self, prompt: str, stop: Stop) -> bool:
        """The endpoint's template may open a thought unseen, so a reply that is cut off must have closed one."""
        return stop == "length"

    def submit(self, phase: Phase, asks: Sequence[Ask]) -> list[Reply | Later[Reply]]:
        prompts = ((ask, with_tools(self.spec.templates[phase].render(ask.situation), ask.situation)) for ask in asks)
        return [then(self.model.ask(text, ask.seed), partial(self._read, phase, ask, text)) for ask, text in prompts]

    def _read(self, phase: Phase, ask: Ask, prompt: str, reply: ChatReply) -> Reply:
        completion = Completion((), (), "length" if reply.cut_off else "stop")
        said = last_tag(reply.text, TAGS[phase], self.began_thinking(prompt, completion.stop))
        answer = None if said is None else ask.accept(said)
        return _reply(Prompt(prompt), self.model.settings.temperature, reply.text, completion, answer)


def _reply(prompt: Prompt, temperature: float, text: str, completion: Completion, answer: str | None) -> Reply:
    unfinished: dict[str, Status] = {"overflow": "overflow", "length": "cut_off"}
    return Reply(
        prompt=prompt.text,
        prompt_ids=prompt.tokens,
        trimmed=prompt.trimmed,
        choices=prompt.choices,
        temperature=temperature,
        reply=text,
        reply_ids=completion.tokens,
        logprobs=completion.logprobs,
        stop=completion.stop,
        status=unfinished.get(completion.stop, "illegal" if answer is None else "ok"),
        answer=answer,
    )
