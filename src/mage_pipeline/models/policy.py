"""A frozen base model and what is trained on it: a LoRA adapter, or a copy of the whole model."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from mage_pipeline.config.sections import LoraConfig
from mage_pipeline.errors import InputError
from mage_pipeline.models import attention, cpu
from mage_pipeline.models.families import (
    adapter_targets,
    fix_rotary_tables,
    has_bare_head,
    ignores_padding,
    untie_adapted_embeddings,
)
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.storage.checkpoint import Checkpoint, ModelSource
from mage_pipeline.storage.files import read_json, write_json

# Known to take any attention function and positions, and to mix tokens in no other way.
_TREE_ARCHITECTURES = ("llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "gemma3", "gemma3_text")


class Policy:
    def __init__(self, model: Any, tokenizer: Tokenizer, source: ModelSource) -> None:
        self.tokenizer, self.source = tokenizer, source
        self.dtype: torch.dtype = model.dtype
        """The type of the base weights and the arithmetic. Trained weights stay in float32, to keep small steps."""
        self.config = model.config.get_text_config()
        self.has_bare_head = has_bare_head(model)
        self.packs = model.config.model_type in _TREE_ARCHITECTURES and self.has_bare_head
        """Whether a prefix tree can stand in for plain rows."""
        self.ignores_padding = self.packs or ignores_padding(model)
        self.model = self._base = self._adopt(model).requires_grad_(False)
        self._lora: Any = None
        self.digest: str | None = None
        """The digest of the files that hold the present weights, if any do."""
        self._changes = 0
        self.room = 0
        """How many other whole models stay in memory when one is loaded."""
        self._set_aside: dict[str, Any] = {}
        """Those models by their digests, the last used at the end."""

    @property
    def version(self) -> str | int:
        """Equal only while the weights are."""
        return "base" if self.model is self._base and self._lora is None else self.digest or self._changes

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
            for model in (self._base, self.model, *self._set_aside.values()):
                model.to(device)

    def leave_gpu(self) -> None:
        """Move to the CPU, so that vLLM or other processes can have the GPU's memory."""
        if self.device.type == "cuda":
            self.move("cpu")
            gc.collect()
            torch.cuda.empty_cache()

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

    def load(self, checkpoint: Checkpoint | None) -> None:
        """Take the weights of a checkpoint or a peft adapter. None leaves the base model."""
        digest = checkpoint.digest_weights() if checkpoint else None
        if self._recall(digest):
            return
        self._put_away()
        if checkpoint and checkpoint.is_full:
            whole = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint.whole_model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
            self.model = self._adopt(whole).to(self.device)
        elif checkpoint:
            self._load_adapter(checkpoint)
        self.digest = digest

    def weights(self) -> dict[str, Tensor]:
        """The tensors that `save` stores, by their stored names."""
        if self._lora is None:
            stored = self.model.state_dict(keep_vars=True)
            first_names = {id(weight): name for name, weight in reversed(stored.items())}  # A tied head has two.
            return {name: weight.detach() for name, weight in stored.items() if first_names[id(weight)] == name}
        weights = self.trainable()
        return {stored: weights[name].detach() for stored, name in self._stored_names.items()}

    def save(self, checkpoint: Checkpoint, met: Sequence[Any] = ()) -> None:
        self.write(checkpoint, self.weights(), met)
        self.digest = checkpoint.digest_weights()

    def write(self, checkpoint: Checkpoint, weights: dict[str, Tensor], met: Sequence[Any]) -> None:
        """Write the `weights` for peft or transformers, without digesting them. A sharded model gathers them first."""
        if self._lora is None:
            checkpoint.state_file.unlink(missing_ok=True)  # It would give the digest of an earlier model.
            folder = checkpoint.whole_model
            self.model.save_pretrained(folder, state_dict=weights)
            transformers.GenerationConfig(eos_token_id=sorted(self.tokenizer.ends)).save_pretrained(folder)
            self.tokenizer.backend.save_pretrained(folder)
            checkpoint.mark_model(met)
        else:
            config = self._lora.peft_config["default"].to_dict()
            # Sorted, so that the same weights give the same bytes.
            config = {name: sorted(value) if isinstance(value, set) else value for name, value in config.items()}
            write_json(checkpoint.adapter_config, config | {"base_model_name_or_path": self.source.name})
            save_file(weights, checkpoint.adapter_weights, {"format": "pt"})

    def mark_changed(self) -> None:
        """Note that the weights no longer equal the files that they came from."""
        self.digest, self._changes = None, self._changes + 1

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
    def gradient_checkpointing(self, enabled: bool | None) -> Iterator[None]:
        """Recompute layers in the backward pass, by default on a GPU. transformers' own switch would need dropout."""
        layers = self.layers() if enabled or (enabled is None and self.device.type == "cuda") else []
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def _recall(self, digest: str | None) -> bool:
        """Take the weights with this digest if they are in memory, and say whether they were."""
        if digest and digest in self._set_aside:
            whole = self._set_aside.pop(digest)
            self._put_away()
            self.model, self.digest = whole, digest
        return digest is not None and digest == self.digest

    def _put_away(self) -> None:
        """Go back to the base model. A whole model is set aside, if there is `room`."""
        if self._lora is not None:
            self._base = self._lora.unload()
        elif self.digest:
            self._set_aside[self.digest] = self.model
        while len(self._set_aside) > self.room:
            del self._set_aside[next(iter(self._set_aside))]
        self.model, self._lora = self._base, None
        self.mark_changed()

    def _adopt(self, model: Any) -> Any:
        model.generation_config = transformers.GenerationConfig()  # The publisher's sampling defaults must not apply.
        fix_rotary_tables(model)
        cpu.speed_up(model)
        if self.packs:
            attention.attend_over_trees(model)
        return model.eval()  # No dropout: the learner must see what the sampler saw.

    def _load_adapter(self, adapter: Checkpoint) -> None:
        try:
            weights = load_file(adapter.adapter_weights)
        except SafetensorError as error:
            raise InputError(f"{adapter.adapter_weights} is damaged: {error}") from None
        misfit = InputError(f"the weights in {adapter} do not fit {self.source.name}: their names or shapes differ.")
        config = read_json(adapter.adapter_config) | {"inference_mode": False, "base_model_name_or_path": None}
        # PiSSA and its kin rewrite the base weights, which the KL term and vLLM take as published.
        if config.get("init_lora_weights", True) not in (True, False, "gaussian"):
            raise InputError(f"{adapter} was made with {config['init_lora_weights']}. Convert it to plain LoRA first.")
        if config.get("megatron_config"):  # peft would import whatever module the file names.
            raise InputError(f"{adapter} is an adapter for Megatron. Convert it to plain LoRA first.")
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
        # Under autocast, peft's float32 copy of each adapter's input would only be cast back. Its own switch is a
        # context, which would have ended when the backward pass recomputes a layer.
        for layer in self._lora.modules():
            if hasattr(layer, "cast_input_dtype_enabled"):
                layer.cast_input_dtype_enabled = False
        # Once, since peft takes longer to find the names than we take to write the weights.
        names = {weight.data_ptr(): name for name, weight in self.trainable().items()}
        stored = peft.get_peft_model_state_dict(self._lora, save_embedding_layers=False)
        self._stored_names = {key: names[weight.data_ptr()] for key, weight in stored.items()}


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
