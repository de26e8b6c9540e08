"""Prefix trees against the layout of MAGE's authors: `generate` for each turn, and a padded row for each step.

The baseline is our own fallback for architectures that take no tree, so both sides share their draws and their loss.
It runs stock transformers and peft, sorts its rows by length, pads only to the longest of a batch, and makes logits
only where replies are.
"""

from dataclasses import replace
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks.timing import Iteration, fresh_policy, iterate, kuhn
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.experiment import Experiment
from mage_pipeline.models import cpu


def measure(model: ModelConfig) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    as_trees(kuhn(model, "reflection", groups=1))  # To warm up.
    for name, experiment in {
        "vs_padded_rows": kuhn(model),
        "vs_padded_rows_with_rules": with_rules(kuhn(model)),
        "vs_padded_rows_reflecting": kuhn(model, "reflection"),
    }.items():
        figures[name], figures[f"{name}_detail"] = compare(experiment)
    return figures


def with_rules(experiment: Experiment) -> Experiment:
    """The experiment with prompts that open with the game's rules, as the authors' do, and not with its title."""
    spec = experiment.setup().spec
    play = spec.templates["play"].source.replace("{{ title }}", "{{ rules }}")
    return replace(
        experiment, games=[replace(experiment.setup(), spec=spec.with_hyperparameters({"prompts": {"play": play}}))]
    )


def compare(experiment: Experiment) -> tuple[float, dict[str, float]]:
    """How many times faster an iteration is with trees, and the evidence that both layouts did the same work."""
    # The trees run on either side of the rows, in case the machine's speed drifts.
    before, rows, trees = as_trees(experiment), as_rows(experiment), as_trees(experiment)
    tree_seconds = fmean([before.seconds, trees.seconds])
    return rows.seconds / tree_seconds, {
        "seconds": tree_seconds,
        "baseline_seconds": rows.seconds,
        "tokens": trees.metrics["tokens/computed"],
        "baseline_tokens": rows.metrics["tokens/computed"],
        "same_replies": len(_replies(trees) & _replies(rows)) / len(trees.steps),
        "grad_norm_ratio": rows.metrics["grad_norm"] / trees.metrics["grad_norm"],
    }


def as_trees(experiment: Experiment) -> Iteration:
    return iterate(experiment, fresh_policy(experiment.settings))


def as_rows(experiment: Experiment) -> Iteration:
    """An iteration on padded rows, with torch's default library for matrix products."""
    policy = fresh_policy(experiment.settings)
    with patch.object(policy, "packs", False), patch.object(cpu, "PREFERS_ONEDNN", False):
        return iterate(experiment, policy)


def _replies(iteration: Iteration) -> set[tuple[Any, ...]]:
    return {(step.trial, step.episode, step.phase, step.turn, *step.reply_ids) for step in iteration.steps}
