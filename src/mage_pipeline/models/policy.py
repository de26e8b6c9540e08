"""One base model per process, and the LoRA adapter that currently sits on it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from mage_pipeline.config import LoraConfig
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.files import digest_of, digest_path, read_json, write_json
from mage_pipeline.models import tiny
from mage_pipeline.models.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mage_pipeline.models.source import TINY_MODELS, ModelSource, download, local_revision
from mage_pipeline.models.text import Codec

# Known to take any attention mask and positions, and to make logits with a bare linear head.
_TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")


class Policy:
    def __init__(self, model: Any, tokenizer: Any, source: ModelSource) -> None:
        self.model = model.eval().requires_grad_(False)  # No dropout: the learner must see what the sampler saw.
        self.source = source
        ends = model.generation_config.eos_token_id
        self.codec = Codec(tokenizer, [ends] if isinstance(ends, int) else ends or ())
        model.generation_config = transformers.GenerationConfig()  # The publisher's sampling defaults must not apply.
        config = model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or 1 << 30
        self.packs = config.model_type in _TREE_ARCHITECTURES and not getattr(config, "sliding_window", None)
        """Whether a prefix tree can stand in for plain rows."""
        self._lora: Any = None
        self._loaded: str | None = None

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def new_adapter(self, lora: LoraConfig, seed: int) -> None:
        self.drop_adapter()
        layers = {name.rpartition(".")[2] for name, layer in self.model.named_modules() if hasattr(layer, "weight")}
        for name in sorted(set(lora.modules) - layers):
            raise InputError(f"lora.modules: {self.source.name} has no layer '{name}'. {suggest(name, sorted(layers))}")
        if "lm_head" in lora.modules:
            raise InputError("lora.modules: the output layer lm_head cannot take an adapter.")
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self._attach(
                peft.LoraConfig(
                    r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.modules), task_type="CAUSAL_LM"
                )
            )

    def load_adapter(self, folder: Path | None) -> None:
        """None leaves the base model."""
        if folder is None:
            self.drop_adapter()
            return
        digest = _adapter_digest(folder)
        if digest == self._loaded:
            return
        try:
            weights = load_file(folder / ADAPTER_WEIGHTS)
        except SafetensorError as error:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} is damaged: {error}") from None
        self.drop_adapter()
        config = read_json(folder / ADAPTER_CONFIG) | {"inference_mode": False, "base_model_name_or_path": None}
        self._attach(peft.LoraConfig.from_peft_type(**config))
        # peft skips names that it does not know, which would silently leave the base model.
        if _shapes(weights) != _shapes(self._weights()):
            self.drop_adapter()
            raise InputError(f"the weights in {folder} do not fit {self.source.name}: their names or shapes differ.")
        peft.set_peft_model_state_dict(self._lora, weights)
        self._loaded = digest

    def save_adapter(self, folder: Path) -> None:
        """In peft's format, and with the same bytes for the same weights."""
        config = self._lora.peft_config["default"].to_dict()
        config |= {"target_modules": sorted(config["target_modules"]), "base_model_name_or_path": self.source.name}
        write_json(folder / ADAPTER_CONFIG, config)
        save_file(self._weights(), folder / ADAPTER_WEIGHTS, {"format": "pt"})
        self._loaded = _adapter_digest(folder)

    def drop_adapter(self) -> None:
        if self._lora is not None:
            self.model = self._lora.unload()
        self._lora = self._loaded = None

    def mark_changed(self) -> None:
        """The adapter no longer equals the files that it came from."""
        self._loaded = None

    @contextmanager
    def as_base(self) -> Iterator[None]:
        with torch.no_grad(), self._lora.disable_adapter() if self._lora else nullcontext():
            yield

    def _attach(self, config: Any) -> None:
        self._lora = peft.get_peft_model(self.model, config).eval()

    def _weights(self) -> dict[str, torch.Tensor]:
        return dict(peft.get_peft_model_state_dict(self._lora, save_embedding_layers=False))


def _adapter_digest(folder: Path) -> str:
    return digest_of([digest_path(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)])


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


@lru_cache(maxsize=1)
def load_policy(source: ModelSource, device: str = "auto") -> Policy:
    """Shared by all callers, so each must say which adapter it wants."""
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("model.device: torch finds no CUDA device.")
    revision = local_revision(source.name)
    if revision not in (None, source.revision):
        raise InputError(f"model.name: the files in {source.name} have changed since they were first used.")
    tokenizer: Any
    if source.name in TINY_MODELS:
        tokenizer = tiny.build_tokenizer()
        model = tiny.build_model(source.name.removeprefix("tiny-"), tokenizer)
    else:
        transformers.logging.disable_progress_bar()
        folder = source.name if revision else download(*source)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load {source.name}: {str(error).splitlines()[0]}") from None
    policy = Policy(model, tokenizer, source)
    policy.model.to("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
    return policy
