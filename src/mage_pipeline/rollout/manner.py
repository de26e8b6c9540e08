"""How an agent plays, apart from its weights. A checkpoint stores this as data, so that it needs no game to load."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mage_pipeline.experiment import TUNED, Experiment, Traits
from mage_pipeline.prompts import Template, compile_template

_SETTINGS = {
    "trial": {"memory", "max_memories"},
    "bank": {"shown"},
    "rollout": {"style", "thinking", "max_prompt_tokens", "max_reply_tokens", "max_note_chars", "note_form"},
}


def manner_of(experiment: Experiment) -> dict[str, Any]:
    return {
        "settings": experiment.settings.model_dump(mode="json", include=_SETTINGS),
        "prompts": {phase: template.source for phase, template in experiment.templates.items()},
        "texts": dict(experiment.templates["play"].texts),
    }


def stored_templates(prompts: Mapping[str, str], texts: Mapping[str, Any]) -> dict[str, Template]:
    return {phase: compile_template(source, Path(f"stored for {phase}"), texts) for phase, source in prompts.items()}


def in_manner(experiment: Experiment, manner: Mapping[str, Any]) -> Experiment:
    settings = experiment.settings.changed(**manner["settings"])
    return replace(experiment, settings=settings, templates=stored_templates(manner["prompts"], manner["texts"]))


def as_learner(experiment: Experiment, traits: Traits) -> Experiment:
    if not traits:
        return experiment
    settings = experiment.settings
    for name in traits.keys() & TUNED.keys():
        settings = settings.changed(**{TUNED[name]: {name: traits[name]}})
    own = stored_templates(traits.get("prompts", {}), experiment.templates["play"].texts)
    return replace(experiment, settings=settings, templates={**experiment.templates, **own})
