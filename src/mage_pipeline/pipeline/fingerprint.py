"""What each stage depends on: its share of the settings, and the digests of code, prompts and plug-ins."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.config.installation import PACKAGE, SHIPPED
from mage_pipeline.config.params import flatten
from mage_pipeline.config.sections import AgentConfig, ChatConfig, LeagueConfig, RayConfig, VllmConfig
from mage_pipeline.config.sources import trace
from mage_pipeline.envs.probe import probe
from mage_pipeline.experiment import Experiment, GameSetup
from mage_pipeline.models.source import local_revision
from mage_pipeline.storage.checkpoint import ModelSource
from mage_pipeline.storage.files import digest_of, digest_path

_PUBLISHING = {"folder", "publish_every", "max_checkpoints"}
_UNUSED: dict[str, Any] = {
    "train": {
        "evaluate": {"trials", "seed"},
        "env": {"reward_range"},
        "league": {*LeagueConfig.model_fields} - _PUBLISHING,
    },
    "evaluate": dict.fromkeys(("seed", "lora", "credit", "warmup", "train", "league"), True)
    | dict.fromkeys(("sampling", "snapshots", "learners", "validation"), True)
    | {"rollout": {"groups", "group_size", "temperature"}, "bank": {"kind", "size"}, "population": {"validation"}},
}
_TRAINING_FILES = {
    *("credit.function", "train.loss_term", "train.init_adapter", "train.resume_from", "learners.members"),
    *("warmup.demonstrations", "teacher's prompt"),
}
_FOR_VALIDATION: dict[str, Any] = {"evaluate": True, "validation": True, "population": {"validation"}}
"""Training depends on these only if it validates, which it does as the evaluation plays."""

# How long a run lasts, where it runs and where it is logged change its work by rounding at most.
_LOOSE = {
    "env": {"max_failure_rate"},
    "rollout": {"pack_tokens", "cache_tokens"},
    "vllm": {*VllmConfig.model_fields} - {"options"},
    "ray": {*RayConfig.model_fields},
    "train": {
        *("iterations", "max_idle_iterations", "checkpoint_every", "keep_checkpoints", "publish"),
        *("pack_tokens", "gradient_checkpointing", "processes", "strategy"),
    },
    "league": _PUBLISHING,
    "tracking": {"experiment"},
}


class Fingerprint(NamedTuple):
    params: dict[str, Any]
    """The stage's share of the settings, which is itself a valid params file."""
    digests: dict[str, str]

    @property
    def fixed(self) -> dict[str, Any]:
        """The params that cannot change within a run."""
        fixed = {
            name: _without(section, _LOOSE[name]) if name in _LOOSE else section
            for name, section in self.params.items()
        }
        if "games" in fixed:
            return fixed | {"games": {label: _with_fixed_pools(game) for label, game in fixed["games"].items()}}
        return _with_fixed_pools(fixed)

    @property
    def loose(self) -> dict[str, Any]:
        return {name: _without(self.params[name], {*self.fixed[name]}) for name in _LOOSE if name in self.params}

    def key(self, model: ModelSource) -> str:
        """A digest of all that fixes the stage's results. Runs with the same key can share their work."""
        return digest_of(self.fixed, self.digests, model)

    def itemised(self, model: ModelSource) -> dict[str, str]:
        """A digest for each part of the key, by a name that tells a user what has changed."""
        parts = {name: [value] for name, value in flatten(self.fixed)}
        for name, digest in {**self.digests, "model.revision": model.revision}.items():
            parts.setdefault(name, []).append(digest)
        return {name: digest_of(values)[:8] for name, values in parts.items()}


def _without(section: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}


def _with_fixed_pools(params: dict[str, Any]) -> dict[str, Any]:
    pools = {split: [*map(_fixed_opponent, pool)] for split, pool in params["population"].items() if pool is not None}
    return params | {"population": pools}


def _fixed_opponent(opponent: dict[str, Any]) -> dict[str, Any]:
    loose = {"chat": ChatConfig.limits, "agent": AgentConfig.limits}.get(opponent["kind"].lower(), set())
    return opponent | {"options": _without(opponent["options"], loose)}


def fingerprint(experiment: Experiment, stage: str) -> Fingerprint:
    settings = experiment.settings
    if stage == "pin":
        params = settings.model_dump(mode="json", include={"model": {"name", "revision"}})
        return Fingerprint(params, {"model.name": local_revision(settings.model.name) or "hub"})
    if stage == "report":
        page = sorted(file for file in (PACKAGE / "report").glob("page.*") if file.suffix != ".py")
        return Fingerprint({}, {"code": digest_of(digest_code(PACKAGE / "stages.py"), [*map(digest_path, page)])})

    # A project's own flow calls the installed one, and may have been edited.
    flows = (file for file in (SHIPPED / "flows" / f"{stage}.py", Path("flows", f"{stage}.py")) if file.is_file())
    games = experiment.trained_games if stage == "train" else experiment.games
    share = replace(experiment, games=[_share(setup, stage) for setup in games])
    unused = _UNUSED[stage] | (_FOR_VALIDATION if stage == "train" and not settings.validates else {})
    in_games = dict.fromkeys(unused.get("env", ()), True) | {"population": unused.get("population", set())}
    params = share.settings.model_dump(mode="json", exclude=unused | {"games": {"__all__": in_games}})
    splits = ("train", "validation", "heldout") if stage == "train" and settings.validates else ("train", "heldout")
    played = probe((setup.game, [entry for split in splits for entry in setup.pool(split)]) for setup in share.games)
    digests = share.digests if stage == "train" else _without(share.digests, _TRAINING_FILES)
    # Training only prints through `report`, while an evaluation's files are written there.
    code = digest_code(*flows, without=PACKAGE / "report" if stage == "train" else None)
    return Fingerprint(params, {**digests, "code": code} | ({"the game's files or play": played} if played else {}))


def _share(setup: GameSetup, stage: str) -> GameSetup:
    """One game's setup, without the opponents and files that the stage does not use."""
    settings, digests = setup.settings, dict(setup.digests)
    if setup.game.data_digest:
        digests["the game's data"] = setup.game.data_digest
    if stage == "train":
        shown = setup.shown()
        guests = [guest.model_dump() for guest in setup.pool("guests") if guest in shown]
        settings = settings.changed(population={"heldout": [], "guests": guests})
        splits = ["train", "validation"] if settings.validates else ["train"]
    else:
        settings = settings.changed(population={"guests": []})
        splits = ["train", "heldout"]
    if not any(setup.game.has_chat_model(setup.pool(split)) for split in splits):
        digests.pop("chat prompt", None)
    return replace(setup, settings=settings, digests=digests)


def digest_code(*roots: Path, without: Path | None = None) -> str:
    """A digest of those files, and of all in this package that they import, directly or not, `without` one folder."""
    return trace(roots, follows=lambda top, file: top == "mage_pipeline" and file.parent != without).digest
