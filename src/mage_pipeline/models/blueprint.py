"""All that it takes to build a `scratch` model again, and learning its vocabulary. Nothing here imports torch."""

import json
from collections.abc import Iterable
from typing import NamedTuple, Self

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from mage_pipeline.config.sections import SCRATCH, ModelConfig
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.files import digest_of

_MARK, _LETTERS = r"[.,:;!?]", r"[^\s.,:;!?]+"
_WORD = rf"{_LETTERS}(?:{_MARK}+{_LETTERS})*"
_PIECES = rf" *{_MARK}*\n+(?:{_WORD})?| *{_WORD}| *{_MARK}+"
"""A token lies within a word, within the marks after one, or within a line's end and the next line's first word.

So a word is the same token wherever it stands in a sentence, and what closes a prompt is one token to compute again.
"""
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_CONTROL_TOKENS = 4
"""Those of the chat format, which every built-in model has."""


class Blueprint(NamedTuple):
    """Checkpoints store it, so that they need neither the game nor the trainer of `tokenizers`."""

    layers: int
    width: int
    vocabulary: int
    """The most tokens that it was allowed."""
    seed: int
    pieces: str
    merges: list[tuple[str, str]]

    @classmethod
    def learn(cls, texts: Iterable[str], config: ModelConfig, seed: int) -> Self:
        assert config.layers and config.width and config.vocabulary
        blank = cls(config.layers, config.width, config.vocabulary, seed, _PIECES, [])
        size, tokenizer = config.vocabulary - _CONTROL_TOKENS, blank.build_bpe()
        trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=_BYTES, show_progress=False)
        tokenizer.train_from_iterator(texts, trainer)
        return blank._replace(merges=[*map(tuple, json.loads(tokenizer.to_str())["model"]["merges"])])

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        assert source.blueprint, "a scratch model comes from base_model, since pin_model does not know the game"
        stored = cls(**json.loads(source.blueprint))
        return stored._replace(merges=[(left, right) for left, right in stored.merges])

    def to_source(self) -> ModelSource:
        return ModelSource(SCRATCH, digest_of(self), json.dumps(self._asdict(), ensure_ascii=False))

    def build_bpe(self) -> Tokenizer:
        tokens = dict.fromkeys([*_BYTES, *map("".join, self.merges)])
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, self.merges))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(self.pieces), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        return tokenizer
