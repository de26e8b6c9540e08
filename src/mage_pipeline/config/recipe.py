"""The defaults that depend on the kind of model and on the reply style. None depends on the game."""

from typing import Any

from mage_pipeline.config.sections import BUILT_IN_MODELS, Settings

_Changes = dict[str, dict[str, Any]]

# The sections' own defaults are those of a pretrained model with LoRA, in the `direct` style.
_FROM_SCRATCH: _Changes = {
    "rollout": {"groups": 128},
    "train": {"learning_rate": 1e-3, "horizon": 150},
    "warmup": {"learning_rate": 3e-3, "trials": 64, "minibatches": 4, "replays": 3, "decay": True},
}
_FULLY_TUNED: _Changes = {"train": {"learning_rate": 2e-6}, "warmup": {"learning_rate": 1e-5}}
_REASONING: _Changes = {
    "trial": {"memory": "reflection"},
    # A thought settles its action. Entropy could only be kept up by acting against the thought.
    "train": {"entropy_target": None, "pull": 0.1, "learning_rate": 1e-4, "horizon": 150},
}
_TAUGHT: _Changes = {"train": {"entropy_target": (0.1, 0.1), "learning_rate": 3e-4}}
"""An agent that begins with skill would lose it, if it took large steps or were made to play nearly at random."""
_OWN_WORDS: _Changes = {"rollout": {"note_form": "words"}}
"""Among all its tokens, a model that knows no language would hardly ever write the same note twice."""
_NEW_LANGUAGE: _Changes = {"credit": {"note_information": 1}}
"""Reward alone is slow to start one: no note is worth reading until it tells something, nor the other way round."""
_REWRITTEN: _Changes = {"trial": {"max_memories": 1}}
"""Each note replaces the last, so that a trial can be longer than those of training."""


def with_recipe(given: Settings) -> Settings:
    """The settings with a default for each of these keys that they do not state."""
    settings, train = given, given.train
    is_pretrained = settings.model.name.lower() not in BUILT_IN_MODELS
    is_taught_notes = settings.warmup.demonstrations or (settings.warms_up and settings.teaches_facts)
    for applies, defaults in (
        (not is_pretrained, _FROM_SCRATCH),
        (not is_pretrained and settings.trial.reflects and not is_taught_notes, _OWN_WORDS),
        (settings.is_taught_moves and str(settings.warmup.teacher).lower() != "random", _TAUGHT),
        (is_pretrained and settings.rollout.style == "reasoning", _REASONING),
        (is_pretrained and train.method == "full", _FULLY_TUNED),
    ):
        settings = _with_defaults(settings, defaults, given) if applies else settings
    if settings.rollout.note_form and settings.trial.memory == "reflection":
        settings = _with_defaults(settings, _REWRITTEN, given)
    if (settings.rollout.note_form and not is_pretrained) or settings.warmup.facts == "random":
        settings = _with_defaults(settings, _NEW_LANGUAGE, given)
    if "iterations" not in train.model_fields_set and settings.train.horizon:
        return settings.changed(train={"iterations": settings.train.horizon})
    return settings


def _with_defaults(settings: Settings, defaults: _Changes, given: Settings) -> Settings:
    unstated = {
        name: {key: value for key, value in keys.items() if key not in getattr(given, name).model_fields_set}
        for name, keys in defaults.items()
    }
    return settings.changed(**unstated)
