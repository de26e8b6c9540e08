"""What an evaluation owes to a checkpoint's past: the opponents that it has met, and its earlier selves."""

import sys
from pathlib import Path

from mage_pipeline.errors import printable
from mage_pipeline.experiment import Experiment
from mage_pipeline.files import digest_path, read_record
from mage_pipeline.models.checkpoint import INITIAL, CheckpointState, read_met
from mage_pipeline.pools import rebuild_met


def unseen_by(checkpoint: Path, experiment: Experiment) -> Experiment:
    """The experiment with only those held out that the checkpoint has never met."""
    experiment, twins = experiment.without_twins(rebuild_met(experiment.game, read_met(checkpoint)))
    if twins:
        warning = f"Warning: {checkpoint} was trained against {', '.join(twins)}, so those are not held out."
        print(printable(warning), file=sys.stderr)
    return experiment


def earlier_selves(checkpoint: Path) -> dict[str, Path | None]:
    """By the name of its control, where None is the base model. One that was not kept is left out."""
    origin, run = CheckpointState.read(checkpoint).origin, checkpoint.parent
    adapted = any("init_adapter" in each for each in origin)
    record = read_record(run / "run.json") if (run / "start").is_dir() and (run / "run.json").exists() else None
    if not record or digest_path(checkpoint) not in record["checkpoints"].values():
        return {} if adapted else {"base": None}
    start = run / "start"
    if "train.resume_from" in record["digests"]:
        return {"resumed": start} if adapted else {"base": None, "resumed": start}
    selves: dict[str, Path | None] = {"base": None}
    if "train.init_adapter" in record["digests"]:
        initial = start / INITIAL if record["warmed_up"] else start
        selves = {"base": initial} if initial.exists() else {}
    return selves | ({"warmup": start} if record["warmed_up"] else {})
