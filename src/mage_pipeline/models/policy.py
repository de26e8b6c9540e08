"""A frozen base model and what is trained on it: a LoRA adapter, or a copy of the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from mage_pipeline.config import LoraConfig
from mage_pipeline.errors import InputError
from mage_pipeline.files import read_json, write_json
from mage_pipeline.models import attention
from mage_pipeline.models.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WHOLE_MODEL,
    digest_weights,
    is_full,
    write_met,
)
from mage_pipeline.models.families import adapter_targets, fix_rotary_tables, untie_adapted_embeddings
from mage_pipeline.models.fused import can_fuse
from mage_pipeline.models.source import ModelSource
from mage_pipeline.models.text import Codec

# Known to take any attention function and positions, and to make logits with a bare linear head.
_TREE_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")


class Policy:
    fuses: bool
    """Whether the fused kernels stand in for the model's own layers."""

    def __init__(self, model: Any, codec: Codec, source: ModelSource) -> None:
        self.codec, self.source = codec, source
        self.dtype: torch.dtype = model.dtype
        """Of the base weights and the arithmetic. What is trained stays in float32, or small steps would be lost."""
        config = model.config
        self.packs = config.model_type in _TREE_ARCHITECTURES and not getattr(config, "sliding_window", None)
        """Whether a prefix tree can stand in for plain rows."""
        self.model = self._base = self._adopt(model).requires_grad_(False)
        self._lora: Any = None
        self.digest: str | None = None
        """Of the files that hold the present weights, if any do."""
        self._choose_kernels()

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def head(self) -> Tensor:
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight

    def layers(self) -> list[torch.nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def move(self, device: str) -> None:
        if self.device.type != device:
            self._base.to(device)
            self.model.to(device)
            self._choose_kernels()

    def new_adapter(self, lora: LoraConfig, seed: int) -> None:
        self.load(None)
        targets = adapter_targets(self.model, lora.modules)
        self._attach(
            peft.LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=targets), seed
        )

    def train_whole(self) -> None:
        """From here on, train a copy of all the weights, with the adapter merged in if there is one."""
        whole = deepcopy(self._lora or self.model).float()
        untie_adapted_embeddings(whole)
        whole = whole.merge_and_unload() if self._lora else whole
        self.load(None)
        self.model = whole.requires_grad_(True)
        self._choose_kernels()

    def load(self, folder: Path | None) -> None:
        """The weights of a checkpoint or a peft adapter. None leaves the base model."""
        digest = digest_weights(folder) if folder else None
        if digest and digest == self.digest:
            return
        if self._lora is not None:
            self._base = self._lora.unload()
        self.model, self._lora, self.digest = self._base, None, None
        if folder and is_full(folder):
            whole = transformers.AutoModelForCausalLM.from_pretrained(
                folder / WHOLE_MODEL, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
            self.model = self._adopt(whole).to(self.device)
        elif folder:
            self._load_adapter(folder)
        self.digest = digest
        self._choose_kernels()

    def weights(self) -> dict[str, Tensor]:
        """What `save` stores."""
        if self._lora is None:
            return dict(self.model.state_dict())
        weights = self.trainable()
        return {stored: weights[name].detach() for stored, name in self._stored_names.items()}

    def save(self, folder: Path, weights: dict[str, Tensor] | None = None, met: Sequence[Any] = ()) -> None:
        """For peft or transformers, with the same bytes for the same weights. `weights`: gathered from shards."""
        weights = weights or self.weights()
        if self._lora is None:
            self.model.save_pretrained(folder / WHOLE_MODEL, state_dict=weights)
            transformers.GenerationConfig(eos_token_id=sorted(self.codec.ends)).save_pretrained(folder / WHOLE_MODEL)
            self.codec.tokenizer.save_pretrained(folder / WHOLE_MODEL)
            write_met(folder / WHOLE_MODEL, list(met))
        else:
            config = self._lora.peft_config["default"].to_dict()
            config = {name: sorted(value) if isinstance(value, set) else value for name, value in config.items()}
            write_json(folder / ADAPTER_CONFIG, config | {"base_model_name_or_path": self.source.name})
            save_file(weights, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        self.digest = digest_weights(folder)

    def mark_changed(self) -> None:
        """The weights no longer equal the files that they came from."""
        self.digest = None

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        # Cached casts would hold a second copy of all trained weights.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    @contextmanager
    def as_base(self) -> Iterator[None]:
        trained, self.model = self.model, self._base
        try:
            with torch.no_grad(), self._lora.disable_adapter() if self._lora else nullcontext():
                yield
        finally:
            self.model = trained

    @contextmanager
    def recomputing(self, enabled: bool | None) -> Iterator[None]:
        """Gradient checkpointing, by default on a GPU. That of transformers needs training mode, and so dropout."""
        layers = self.layers() if enabled or (enabled is None and self.device.type == "cuda") else []
        fused, self.fuses = self.fuses, self.fuses and not layers
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            self.fuses = fused
            for layer in layers:
                del layer.forward

    def _choose_kernels(self) -> None:
        plain = self.model is self._base and self.device.type == "cpu" and self.dtype == torch.float32
        self.fuses = self.packs and plain and can_fuse(self.model)

    def _adopt(self, model: Any) -> Any:
        model.generation_config = transformers.GenerationConfig()  # The publisher's sampling defaults must not apply.
        fix_rotary_tables(model)
        if self.packs:
            model.set_attn_implementation(attention.IMPLEMENTATION)
        return model.eval()  # No dropout: the learner must see what the sampler saw.

    def _load_adapter(self, folder: Path) -> None:
        try:
            weights = load_file(folder / ADAPTER_WEIGHTS)
        except SafetensorError as error:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} is damaged: {error}") from None
        misfit = InputError(f"the weights in {folder} do not fit {self.source.name}: their names or shapes differ.")
        config = read_json(folder / ADAPTER_CONFIG) | {"inference_mode": False, "base_model_name_or_path": None}
        # PiSSA and its kin rewrite the base weights, which the KL term and vLLM take as published.
        if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
            raise InputError(f"{folder} was made with {config['init_lora_weights']}. Convert it to plain LoRA first.")
        if config.get("megatron_config"):  # peft would import whatever module the file names.
            raise InputError(f"{folder} is an adapter for Megatron. Convert it to plain LoRA first.")
        try:
            self._attach(peft.LoraConfig.from_peft_type(**config))
        except peft.NoMatchingPeftModuleError:
            raise misfit from None
        # peft skips names that it does not know, which would silently leave the base model.
        if _shapes(weights) != _shapes(self.weights()):
            self.load(None)
            raise misfit
        peft.set_peft_model_state_dict(self._lora, weights)

    def _attach(self, config: Any, seed: int = 0) -> None:
        refusal = InputError("an adapter cannot sit on the output layer lm_head, or train the base model's weights.")
        if config.modules_to_save or config.bias != "none":
            raise refusal
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._lora = peft.get_peft_model(self.model, config).eval()
        if hasattr(self.model.get_output_embeddings(), "base_layer"):
            self.load(None)
            raise refusal
        # Once, since peft takes longer to find the names than we take to write the weights.
        names = {weight.data_ptr(): name for name, weight in self.trainable().items()}
        stored = peft.get_peft_model_state_dict(self._lora, save_embedding_layers=False)
        self._stored_names = {key: names[weight.data_ptr()] for key, weight in stored.items()}
        self._choose_kernels()


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
