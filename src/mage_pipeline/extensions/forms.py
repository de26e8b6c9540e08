"""A note as a form. We write the labels and the model fills one field at a time, so that any engine can enforce it."""

from collections.abc import Mapping, Sequence

from mage_pipeline.config.forms import describe
from mage_pipeline.core.players import ModelPlayer, Wrapper
from mage_pipeline.core.types import Step
from mage_pipeline.engines import Completion
from mage_pipeline.engines.futures import wait
from mage_pipeline.envs.seeds import derive
from mage_pipeline.models.thinking import THINK_CLOSE, THINK_OPEN, respell_thinking
from mage_pipeline.prompts import Situation
from mage_pipeline.prompts.styles import Prompt, spell_choices

_SENTENCE_TOKENS = 48


class WithForm(Wrapper):
    """Has a model write each note as a form: a step for each field, whose answer is the note so far."""

    player: ModelPlayer

    def write_notes(self, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Step]]:
        shown = describe(fields := self.player.spec.fields)
        prompts = [self.player.style.prompt("reflect", situation._replace(form=shown)) for situation in situations]
        return [form.steps for form in fill_fields(self.player, prompts, fields, seeds)]


def fill_fields(
    writer: ModelPlayer, prompts: Sequence[Prompt], fields: Mapping[str, Sequence[str]], seeds: Sequence[int]
) -> list["Form"]:
    sheets, spec, tokenizer = [Form(writer, prompt) for prompt in prompts], writer.spec, writer.tokenizer
    if spec.style == "reasoning" and spec.thinking:
        close = tokenizer.encode(tokenizer.think_close)
        stop = tokenizer.ends | {*close} if len(close) == 1 else tokenizer.ends
        thoughts = writer.sample([sheet.prompt for sheet in sheets], seeds, stop)
        for sheet, thought in zip(sheets, thoughts, strict=True):
            sheet.think(wait(thought))
    limit = min(spec.max_reply_tokens, _SENTENCE_TOKENS)
    for label, choices in fields.items():
        prompts = [sheet.open_field(label, choices, limit) for sheet in sheets]
        drawn = writer.sample(prompts, [derive(seed, label) for seed in seeds], tokenizer.sentence_ends, limit)
        for sheet, completion in zip(sheets, drawn, strict=True):
            sheet.fill(label, wait(completion))
    return sheets


class Form:
    """A form that is being filled. Its prompt grows by the sampled tokens, so no text is tokenised twice."""

    def __init__(self, writer: ModelPlayer, prompt: Prompt) -> None:
        self.writer, self.prompt, self.note = writer, prompt, ""
        self.steps: list[Step] = []
        self.said: dict[str, str] = {}

    def think(self, completion: Completion) -> None:
        self._take(completion, answer="")
        text = respell_thinking(self.prompt.text)
        if text.rfind(THINK_OPEN) > text.rfind(THINK_CLOSE):
            self._write(self.writer.tokenizer.think_close)

    def open_field(self, label: str, choices: Sequence[str], limit: int) -> Prompt:
        self._write(f"{label}:" if self.prompt.text.endswith("\n") else f"\n{label}:")
        spelled = spell_choices(self.writer.tokenizer, tuple(f"{choice}." for choice in choices))
        room = self.writer.style.max_tokens
        fits = self.prompt.fits and len(self.prompt.tokens) + max(map(len, spelled), default=limit) <= room
        self.prompt = self.prompt._replace(choices=spelled, fits=fits)
        return self.prompt

    def fill(self, label: str, completion: Completion) -> None:
        self.said[label] = said = self.writer.tokenizer.decode(completion.tokens).split("\n")[0].strip()
        if said:
            self.note = f"{self.note} {label}: {said}".strip()[: self.writer.spec.max_note_chars]
        self._take(completion, self.note if said else None)

    def _take(self, completion: Completion, answer: str | None) -> None:
        self.steps.append(step := self.writer.step(self.prompt, completion, answer))
        self._extend(step.reply, [token for token in completion.tokens if token not in self.writer.tokenizer.ends])

    def _write(self, text: str) -> None:
        self._extend(text, self.writer.tokenizer.encode(text))

    def _extend(self, text: str, tokens: Sequence[int]) -> None:
        self.prompt = self.prompt._replace(text=self.prompt.text + text, tokens=(*self.prompt.tokens, *tokens))
