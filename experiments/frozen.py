"""The methods that leave the weights alone, on the reasoning preset's model after imitation. Give that checkpoint."""

import sys
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.cells import VARIANTS
from mage_pipeline.config.params import read_yaml
from mage_pipeline.config.sections import ALL
from mage_pipeline.engines.auto import AutoEngine
from mage_pipeline.errors import exit_on_error
from mage_pipeline.evaluation.evaluate import evaluate_games
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.experiment.loading import load_experiment
from mage_pipeline.report.wording import with_margin
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.training.trainer import Trainer

_SHARED = {"population.heldout": [], "train.iterations": 2, "rollout.groups": 12, "evaluate.trials": 128}


def measure(variant: str, adapter: str, folder: Path) -> str:
    """A row of the table. A method with a bank first fills it, in two iterations."""
    changes = _SHARED | read_yaml(VARIANTS)[variant] | {"train.init_adapter": adapter}
    experiment = load_experiment("presets/cpu-rps-reasoning.yaml", folder, changes)
    checkpoints = [Checkpoint(folder / str(number)) for number in range(experiment.settings.train.iterations + 1)]
    with closing(AutoEngine(experiment.settings)) as engine:
        trainer = Trainer(experiment, base_model(experiment), [engine])
        trainer.start(checkpoints[0])
        for before, after in pairwise(checkpoints):
            trainer.iterate(before, after)
    results = evaluate_games(experiment, Weights(trainer.model, checkpoints[-1]))[""][0]["results"]
    first, *_, last = (row for row in results if row["opponent"] == ALL)
    return f"| `{variant}` | {with_margin(first, 'reward')} | {with_margin(last, 'reward')} | {last['forfeit']:.0%} |"


if __name__ == "__main__":
    print("| method | first game | last game | forfeits in the last |\n| --- | --- | --- | --- |")
    for name in ("react", "reflexion", "memento", "amem"):
        with exit_on_error(), TemporaryDirectory() as scratch:
            print(measure(name, sys.argv[1], Path(scratch)), flush=True)
