"""What each stage depends on: its share of the settings, and the digests of code, prompts and plug-ins."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.experiment import Experiment
from mage_pipeline.files import digest_of, digest_path
from mage_pipeline.models.source import ModelSource, local_revision

_PLAYING = (
    *("engines", "envs", "models", "population", "rollout"),
    *("config.py", "experiment.py", "prompts/__init__.py", "seeds.py", "tables.py", "tasks/playing.py"),
)
_CODE = {
    "train": (*_PLAYING, "credit.py", "learner", "tasks/training.py"),
    "evaluate": (*_PLAYING, "evaluation", "tasks/evaluation.py"),
}
_UNUSED: dict[str, Any] = {
    "train": {"evaluate": True},
    "evaluate": dict.fromkeys(("seed", "lora", "credit", "warmup", "train"), True)
    | {"rollout": {"groups", "group_size", "temperature"}},
}


class Fingerprint(NamedTuple):
    params: dict[str, Any]
    """Itself a valid params file."""
    digests: dict[str, str]

    def key(self, model: ModelSource) -> str:
        """Names the work that can be shared. How long a run lasts, and where it is logged, change none of it."""
        params = {name: section for name, section in self.params.items() if name != "tracking"}
        if "train" in params:
            params["train"] = params["train"] | {"iterations": None, "keep_checkpoints": None}
        return digest_of(params, self.digests, model)


def fingerprint(experiment: Experiment, stage: str) -> Fingerprint:
    settings = experiment.settings
    if stage == "pin":
        params = settings.model_dump(mode="json", include={"model": {"name", "revision"}})
        return Fingerprint(params, {"model.name": local_revision(settings.model.name) or "hub"})
    if stage == "report":
        return Fingerprint({}, {"code": _digest_code(("report",), flows=())})

    digests = {**experiment.digests, "code": _digest_code(_CODE[stage], flows=("trials", stage))}
    if stage == "train":
        settings = settings.changed(population={"heldout": []})
    else:
        digests.pop("credit.function", None)
    return Fingerprint(settings.model_dump(mode="json", exclude=_UNUSED[stage]), digests)


def _digest_code(parts: tuple[str, ...], flows: tuple[str, ...]) -> str:
    paths = [Path(__file__).parent / part for part in parts]
    paths += [Path(spec.origin) for name in flows if (spec := find_spec(f"flows.{name}")) and spec.origin]
    return digest_of([digest_path(path) for path in paths])
