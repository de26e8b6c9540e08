"""Settings that are valid alone, but not together."""

from collections.abc import Sequence

from mage_pipeline.config.sections import BUILT_IN_MODELS, Settings
from mage_pipeline.errors import InputError

MAX_EPISODES = 1_000_000
"""The most episodes in one batch, since a batch is held in memory whole."""


def check_batches(settings: Settings, opponents: int) -> None:
    rollout, episodes, evaluated = settings.rollout, settings.trial.episodes, settings.evaluation_episodes
    for keys, size in {
        "rollout.groups x rollout.group_size x trial.episodes": rollout.groups * rollout.group_size * episodes,
        "warmup.trials x trial.episodes": settings.warmup.trials * episodes,
        "evaluate.trials x evaluate.episodes x opponents": settings.evaluate.trials * evaluated * opponents,
        "validation.trials or learners.trials x evaluate.episodes": settings.validation_trials * evaluated,
        "league.trials x evaluate.episodes x 2 seats": settings.league.trials * evaluated * 2,
    }.items():
        if size > MAX_EPISODES:
            raise InputError(f"{keys}: {size:,} episodes in one batch are over the limit of {MAX_EPISODES:,}.")


def check_combinations(settings: Settings, seats: Sequence[int]) -> None:
    if settings.snapshots.every and len(seats) < 2:
        raise InputError("snapshots.every: a snapshot takes the other seat, so the agent must train in two seats.")
    if settings.train.publish == "best" and not settings.validates:
        raise InputError("train.publish: the best checkpoint is chosen by validation. Set validation.every.")
    if settings.bank.kind == "amem" and not settings.bank.size:
        raise InputError("bank.size: A-MEM needs room for notes. Set it above 0.")
    if settings.rollout.note_form and not settings.trial.reflects:
        raise InputError(f"rollout.note_form: with trial.memory '{settings.trial.memory}', no notes are written.")
    if settings.rollout.note_form and settings.warms_up and settings.teaches_facts:
        raise InputError("rollout.note_form: the warm-up teaches free notes only. Set warmup.facts to false.")


def resolve_engine(settings: Settings) -> str:
    """The engine that the settings call for. It stays `auto` where the choice depends on the machine."""
    engine = "server" if settings.rollout.engine == "auto" and settings.vllm.urls else settings.rollout.engine
    if engine == "server" and not settings.vllm.urls:
        raise InputError("vllm.urls: rollout.engine 'server' needs at least one.")
    if engine == "server" and settings.train.method == "full":
        raise InputError("train.method: a vLLM server takes adapters only. For 'full', use rollout.engine 'vllm'.")
    if engine in ("server", "vllm") and settings.model.name in BUILT_IN_MODELS:
        raise InputError(f"rollout.engine: vLLM cannot load the built-in {settings.model.name}.")
    if settings.snapshots.every and settings.train.method == "full":
        if engine == "vllm":
            raise InputError(
                "snapshots.every: vLLM holds one fully tuned model, and would reload it at every turn. "
                "Set rollout.engine to 'transformers', or train.method to 'lora'."
            )
        return "transformers"
    return engine
