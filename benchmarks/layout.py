"""Prefix trees against the authors' layout: `generate` for each turn, and a padded row for each step.

The baseline is our own fallback for other architectures, so both sides share draws and loss. It runs stock
transformers and peft, sorts its rows by length, pads only to the longest of a batch, and makes logits
only where replies are.
"""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import Iteration, fresh_policy, iterate, kuhn
from mage_pipeline.config.sections import ModelConfig
from mage_pipeline.rollout.experiment import Experiment, resolve


def measure(model: ModelConfig) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    iterate(kuhn(model, "reflection", groups=1), fresh_policy(kuhn(model).settings))  # To warm up.
    for name, experiment in {
        "vs_padded_rows": kuhn(model),
        "vs_padded_rows_with_rules": with_rules(kuhn(model)),
        "vs_padded_rows_reflecting": kuhn(model, "reflection"),
    }.items():
        ratio, figures[f"{name}_detail"] = compare(experiment)
        figures[name] = ratio
    return figures


def with_rules(experiment: Experiment) -> Experiment:
    """The authors' prompts open with the game's rules, and our `direct` ones with a title of a few words."""
    with TemporaryDirectory() as folder:
        template = Path(folder, "play.j2")
        template.write_text(experiment.templates["play"].path.read_text().replace("{{ title }}", "{{ rules }}"))
        return resolve(experiment.settings.changed(prompts={"play": str(template)}))


def compare(experiment: Experiment) -> tuple[float, dict[str, float]]:
    # Ours runs on either side of the baseline, in case the machine's speed drifts.
    before, rows, after = (_run(experiment, packs) for packs in (True, False, True))
    ours = fmean([before.seconds, after.seconds])
    theirs = {(step.trial, step.episode, step.phase, step.turn): step.reply_ids for step in rows.steps}
    same = [theirs.get((step.trial, step.episode, step.phase, step.turn)) == step.reply_ids for step in after.steps]
    return rows.seconds / ours, {
        "seconds": ours,
        "baseline_seconds": rows.seconds,
        "tokens": after.metrics["tokens/computed"],
        "baseline_tokens": rows.metrics["tokens/computed"],
        "same_replies": fmean(same),
        "grad_norm_ratio": rows.metrics["grad_norm"] / after.metrics["grad_norm"],
    }


def _run(experiment: Experiment, packs: bool) -> Iteration:
    policy = fresh_policy(experiment.settings)
    own = policy.packs, policy.fuses
    policy.packs, policy.fuses = own if packs else (False, False)
    try:
        return iterate(experiment, policy)
    finally:
        policy.packs, policy.fuses = own
