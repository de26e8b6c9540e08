"""A frozen model behind a chat API as a player. It reasons freely and tags its answer, and has no token ids."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mage_pipeline.config.forms import describe
from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.core.players import new_step
from mage_pipeline.core.types import Decision, Player, Step, Turn
from mage_pipeline.engines import Completion
from mage_pipeline.engines.chat import ChatModel, ChatReply
from mage_pipeline.engines.futures import Future, then, wait
from mage_pipeline.envs.composite import persona_of
from mage_pipeline.extensions.tools import with_tools
from mage_pipeline.prompts import Phase, Situation
from mage_pipeline.prompts.spec import AgentSpec
from mage_pipeline.prompts.styles import TAGS, Prompt, last_tag


class ChatPlayer(Player):
    spec: AgentSpec

    def __init__(self, spec: AgentSpec, name: str, settings: ChatConfig, store: Path) -> None:
        self.spec, self._settings, self.model = spec, settings, ChatModel(name, settings, store)

    def act(self, turns: Sequence[Turn]) -> list[Decision | Future[Decision]]:
        steps = [
            self._ask("play", turn.situation, turn.seed, turn.read_action, persona_of(self._settings, turn.trial_seed))
            for turn in turns
        ]
        return [then(step, lambda own: Decision(own.answer, own)) for step in steps]

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        """An API cannot be constrained, so it is only asked to follow the form."""
        form, limit = describe(self.spec.fields), self.spec.max_note_chars
        persona = self._settings.persona if isinstance(self._settings.persona, str) else ""
        steps = [
            self._ask("reflect", situation._replace(form=form), seed, lambda note: note[:limit], persona)
            for situation, seed in zip(situations, seeds, strict=True)
        ]
        return [[wait(step)] for step in steps]

    def hidden(self, trial_seed: int) -> Mapping[str, object]:
        return {"persona": persona_of(self._settings, trial_seed)} if len(self._settings.personas) > 1 else {}

    def reset(self) -> None:
        self.model.reset()

    def _ask(
        self, phase: Phase, situation: Situation, seed: int, accept: Callable[[str], str | None], persona: str
    ) -> Step | Future[Step]:
        prompt = with_tools(self.spec.templates[phase].render(situation), situation)

        def read(reply: ChatReply) -> Step:
            # The endpoint's template may open a thought unseen, so a reply that is cut off must have closed one.
            said = last_tag(reply.text, TAGS[phase], is_thinking=reply.cut_off)
            completion = Completion((), (), "length" if reply.cut_off else "stop")
            step = new_step(Prompt(prompt), self._settings.temperature, reply.text, completion, said and accept(said))
            step.billed_tokens = reply.tokens
            return step

        reply: ChatReply | Future[ChatReply] = self.model.ask(prompt, seed, persona)
        return then(reply, read)
