"""Which weights a model name stands for, and all that it takes to build a `scratch` model. It imports no torch."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from mage_pipeline.config.sections import BUILT_IN_MODELS, SCRATCH, ModelConfig
from mage_pipeline.errors import InputError, causes, suggest
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.files import digest_of, digest_path


def runs_own_code(name: str) -> bool:
    """Whether the user trusts the model's own code. Only the environment can say so, and no shared file."""
    return name in os.environ.get("MAGE_TRUST_REMOTE_CODE", "").split(",")


def check_model_name(name: str) -> None:
    """Refuse a name that cannot be right, without asking the hub or reading any weights."""
    if name in BUILT_IN_MODELS:
        return
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise InputError(f"model.name: the folder {name} holds no config.json.")
    elif name.startswith((".", "/", "~")):
        raise InputError(f"model.name: there is no folder {name}.")
    elif name.startswith("tiny") and "/" not in name:
        raise InputError(f"model.name: no built-in model is called '{name}'. {suggest(name, BUILT_IN_MODELS)}")


def local_revision(name: str) -> str | None:
    """The revision of a model that does not come from the hub."""
    check_model_name(name)
    if name in BUILT_IN_MODELS:
        return "built-in"
    return digest_path(Path(name)) if Path(name).is_dir() else None


def pin_model(config: ModelConfig) -> ModelSource:
    """Fix the revision, downloading the model if need be. A `scratch` model also needs `base_model`."""
    return ModelSource(config.name, local_revision(config.name) or download(config.name, config.revision).name)


def download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and `check` does not need it.
    from huggingface_hub.errors import GatedRepoError

    try:
        patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
        if runs_own_code(name):
            patterns.append("*.py")
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        if gated := next((cause for cause in causes(error) if isinstance(cause, GatedRepoError)), None):
            raise InputError(
                f"model.name: {name} is gated. Ask for access on its Hugging Face page, and log in with "
                f"`hf auth login` or HF_TOKEN. {' '.join(str(gated).split()):.600}"
            ) from None
        reason = f"{' '.join(str(error).split()):.600}"
        raise InputError(f"model.name: cannot get '{name}' from Hugging Face, and it is no folder. {reason}") from None


_MARK, _LETTERS = r"[.,:;!?]", r"[^\s.,:;!?]+"
_WORD = rf"{_LETTERS}(?:{_MARK}+{_LETTERS})*"
_PIECES = rf" *{_MARK}*\n+(?:{_WORD})?| *{_WORD}| *{_MARK}+"
"""A token lies within a word, within the marks after one, or within a line's end and the next line's first word.

So a word is the same token wherever it stands in a sentence, and what closes a prompt is one token to compute again.
"""
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_CONTROL_TOKENS = 4
"""Those of the chat format, which every built-in model has."""


class ScratchConfig(NamedTuple):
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
