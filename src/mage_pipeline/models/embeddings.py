"""Sentence embeddings, as the sentence-transformers models make them: the mean of the tokens, at unit length."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer

from mage_pipeline.errors import InputError

_MOST_TOKENS = 256


def embed(name: str, texts: Sequence[str]) -> NDArray[np.float32]:
    """[text, feature]. Each text is computed alone, so that its rounding does not depend on the others."""
    return np.stack([_embed(name, text) for text in texts])


@lru_cache(maxsize=65536)
@torch.inference_mode()
def _embed(name: str, text: str) -> NDArray[np.float32]:
    tokenizer, model = load_embedder(name)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    if tokens.shape[1] > _MOST_TOKENS:  # The end is what is newest.
        tokens = torch.cat([tokens[:, :1], tokens[:, 1 - _MOST_TOKENS :]], 1)
    return torch.nn.functional.normalize(model(tokens).last_hidden_state.mean(1))[0].numpy()


@cache
def load_embedder(name: str) -> tuple[Any, Any]:
    try:
        model = AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
    except (OSError, ValueError) as error:
        raise InputError(f"bank.embedder: {name} cannot be loaded. {str(error).splitlines()[0]}") from None
