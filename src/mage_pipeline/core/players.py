"""The two usual players: a script, and a language model that an engine samples token by token."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from random import Random

from mage_pipeline.core.types import Decision, Player, Status, Step, Turn
from mage_pipeline.engines import Completion, Engine, Request, Sampling
from mage_pipeline.engines.futures import Future, then, wait
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.composite import Composite, playing
from mage_pipeline.prompts import Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.prompts.styles import Prompt, Style, spell_alternatives
from mage_pipeline.storage.checkpoint import Weights


class ScriptedPlayer(Player):
    observes = False

    def __init__(self, script: Opponent) -> None:
        self.script = script

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        """Yields the decisions one by one, so that the caller can stop at a run of failures."""
        for turn in turns:
            yield Decision(turn.guard.call(self._choose, turn, by_player=True))

    def _choose(self, turn: Turn) -> str:
        script = playing(self.script, turn.trial_seed, turn.situation.episode)
        action = script.act(turn.game, Random(turn.seed), turn.earlier)
        if not isinstance(action, str) or (
            action not in turn.situation.actions and turn.game.read_action(action) != action
        ):
            raise ValueError(f"the opponent {type(script).__name__} chose {action!r}, which is not legal.")
        return action

    def hidden(self, trial_seed: int) -> Mapping[str, object]:
        return self.script.hidden(trial_seed) if isinstance(self.script, Composite) else {}


class ModelPlayer(Player):
    """It loads its `weights` before each batch, so several can share an engine. With None, it takes the engine's."""

    spec: AgentSpec

    def __init__(self, style: Style, engine: Engine, sampling: Sampling, weights: Weights | None = None) -> None:
        self.spec, self.tokenizer = style.spec, style.tokenizer
        self.style, self.engine, self.sampling, self.weights = style, engine, sampling, weights

    def act(self, turns: Sequence[Turn]) -> list[Decision | Future[Decision]]:
        prompts = [self.style.prompt("play", turn.situation, turn.last) for turn in turns]
        drawn = self.sample(prompts, [turn.seed for turn in turns], self.style.stop_tokens("play"))
        return [
            then(completion, self._decide, turn, prompt)
            for turn, prompt, completion in zip(turns, prompts, drawn, strict=True)
        ]

    def _decide(self, completion: Completion, turn: Turn, prompt: Prompt) -> Decision:
        actions = turn.situation.actions
        if completion.stop == "choice":
            action: str | None = actions[prompt.choices.index(completion.tokens)]
            return Decision(action, self.step(prompt, completion, action))
        said = self.style.read("play", prompt.text, self.tokenizer.decode(completion.tokens))
        action = None if said is None else turn.read_action(said)
        step = self.step(prompt, completion, action)
        if said and action:
            found = spell_alternatives(self.tokenizer, completion.tokens, said, action, turn.known_actions())
            step.branch_point, step.alternatives = found or (None, None)
        return Decision(action, step)

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        prompts = [self.style.prompt("reflect", situation) for situation in situations]
        drawn, notes = map(wait, self.sample(prompts, seeds, self.style.stop_tokens("reflect"))), []
        for prompt, completion in zip(prompts, drawn, strict=True):
            note = self.style.read("reflect", prompt.text, self.tokenizer.decode(completion.tokens))
            notes.append([self.step(prompt, completion, note and note[: self.spec.max_note_chars])])
        return notes

    def sample(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], stop: frozenset[int], limit: int | None = None
    ) -> list[Completion | Future[Completion]]:
        limit, context = limit or self.spec.max_reply_tokens, self.tokenizer.context
        requests = [
            Request(prompt.tokens, seed, min(limit, context - len(prompt.tokens)), stop, prompt.choices)
            for prompt, seed in zip(prompts, seeds, strict=True)
            if prompt.fits
        ]
        if self.weights:
            self.engine.load(self.weights, self.style.max_tokens)
        completions = iter(self.engine.submit(requests, self.sampling))
        return [next(completions) if prompt.fits else Completion((), (), "overflow") for prompt in prompts]

    def step(self, prompt: Prompt, completion: Completion, answer: str | None) -> Step:
        return new_step(prompt, self.sampling.temperature, self.tokenizer.decode(completion.tokens), completion, answer)

    def batch_size(self, waiting: int, more_to_come: bool) -> int:
        """An engine that samples in batches gets whole ones, so that its rounding does not follow others' timing."""
        return 0 if more_to_come and not self.engine.streams else min(waiting, self.engine.width or waiting)

    def reset(self) -> None:
        self.engine.reset()


class Wrapper(Player):
    """Plays as another player does. A subclass changes one thing about that."""

    def __init__(self, player: Player) -> None:
        self.player, self.spec, self.observes = player, player.spec, player.observes

    def act(self, turns: Sequence[Turn]) -> Iterable[Decision | Future[Decision]]:
        return self.player.act(turns)

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        return self.player.write_notes(situations, seeds)

    def hidden(self, trial_seed: int) -> Mapping[str, object]:
        return self.player.hidden(trial_seed)

    def batch_size(self, waiting: int, more_to_come: bool) -> int:
        return self.player.batch_size(waiting, more_to_come)

    def reset(self) -> None:
        self.player.reset()


def new_step(prompt: Prompt, temperature: float, text: str, completion: Completion, answer: str | None) -> Step:
    status: Status = "illegal" if answer is None else "ok"
    if completion.stop in ("overflow", "length"):
        status = "overflow" if completion.stop == "overflow" else "cut_off"
    return Step(
        prompt.text, prompt.tokens, prompt.trimmed, prompt.choices, temperature, text, *completion, status, answer
    )
