"""Which weights a model name stands for. Nothing here imports torch."""

import os
from pathlib import Path

from mage_pipeline.config.sections import BUILT_IN_MODELS, ModelConfig
from mage_pipeline.errors import InputError, causes, suggest
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.files import digest_path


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
        patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", *["*.py"] * runs_own_code(name)]
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        if gated := next((cause for cause in causes(error) if isinstance(cause, GatedRepoError)), None):
            raise InputError(
                f"model.name: {name} is gated. Ask for access on its Hugging Face page, and log in with "
                f"`hf auth login` or HF_TOKEN. {' '.join(str(gated).split()):.600}"
            ) from None
        reason = f"{' '.join(str(error).split()):.600}"
        raise InputError(f"model.name: cannot get '{name}' from Hugging Face, and it is no folder. {reason}") from None
