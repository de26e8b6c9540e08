"""A note as a form. We write the labels and the model fills one field at a time, so that any engine can enforce it."""

from collections.abc import Sequence

from mage_pipeline.engines import Completion
from mage_pipeline.models.text import THINK_CLOSE, THINK_OPEN
from mage_pipeline.prompts import Situation
from mage_pipeline.rollout.players import ModelPlayer, Prompt
from mage_pipeline.seeds import derive
from mage_pipeline.tables import Reply

FIELDS: dict[str, tuple[str, ...]] = {
    "Outcome": ("won", "drew", "lost"),
    "Opponent": (),
    "Error": ("none", "bad luck", "wrong move", "misread opponent", "too little probing"),
    "Plan": (),
}
"""Each with its choices, or with none for a free sentence."""
FORM = "\n".join(f"{label}: {' | '.join(choices) or 'one sentence'}" for label, choices in FIELDS.items())
_SENTENCE_TOKENS = 48


def fill_forms(writer: ModelPlayer, situations: Sequence[Situation], seeds: Sequence[int]) -> list[list[Reply]]:
    """For each note, a reply for each field, whose answer is the note so far."""
    sheets = [_Sheet(writer, writer.prompt("reflect", situation)) for situation in situations]
    settings, codec = writer.settings, writer.codec
    if settings.style == "reasoning" and settings.thinking:
        close = codec.encode(THINK_CLOSE)
        stop = codec.ends | {*close} if len(close) == 1 else codec.ends
        thoughts = writer.sample([each.prompt for each in sheets], seeds, stop, settings.reply_limit)
        for sheet, thought in zip(sheets, thoughts, strict=True):
            sheet.think(thought)
    limit = min(settings.reply_limit, _SENTENCE_TOKENS)
    for label, choices in FIELDS.items():
        prompts = [sheet.open_field(label, choices, limit) for sheet in sheets]
        drawn = writer.sample(prompts, [derive(seed, label) for seed in seeds], codec.sentence_ends, limit)
        for sheet, completion in zip(sheets, drawn, strict=True):
            sheet.fill(label, completion)
    return [sheet.replies for sheet in sheets]


class _Sheet:
    """Its prompt grows by the tokens that were sampled, so no text is tokenised twice."""

    def __init__(self, writer: ModelPlayer, prompt: Prompt) -> None:
        self.writer, self.prompt, self.note = writer, prompt, ""
        self.replies: list[Reply] = []

    def think(self, completion: Completion) -> None:
        self._take(completion, answer="")
        if self.prompt.text.rfind(THINK_OPEN) > self.prompt.text.rfind(THINK_CLOSE):
            self._write(THINK_CLOSE)

    def open_field(self, label: str, choices: Sequence[str], limit: int) -> Prompt:
        self._write(f"{label}:" if self.prompt.text.endswith("\n") else f"\n{label}:")
        settings, spelled = self.writer.settings, tuple(self.writer.codec.encode(f" {each}.") for each in choices)
        room = min(self.writer.context, settings.max_prompt_tokens + settings.reply_limit)
        fits = self.prompt.fits and len(self.prompt.tokens) + max(map(len, spelled), default=limit) <= room
        self.prompt = self.prompt._replace(choices=spelled, fits=fits)
        return self.prompt

    def fill(self, label: str, completion: Completion) -> None:
        if said := self.writer.codec.decode(completion.tokens).split("\n")[0].strip():
            self.note = f"{self.note} {label}: {said}".strip()[: self.writer.settings.max_note_chars]
        self._take(completion, self.note if said else None)

    def _take(self, completion: Completion, answer: str | None) -> None:
        self.replies.append(reply := self.writer.reply(self.prompt, completion, answer))
        self._extend(reply.reply, [token for token in completion.tokens if token not in self.writer.codec.ends])

    def _write(self, text: str) -> None:
        self._extend(text, self.writer.codec.encode(text))

    def _extend(self, text: str, tokens: Sequence[int]) -> None:
        self.prompt = self.prompt._replace(text=self.prompt.text + text, tokens=(*self.prompt.tokens, *tokens))
