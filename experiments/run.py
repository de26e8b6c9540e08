"""One cell, through the project's own flows. All share an output folder, and so one MLflow store."""

import shutil
from pathlib import Path

from experiments.cells import OUT
from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.pipeline.launch import launch
from mage_pipeline.storage.files import replacing


def run_cell(params: str, out: str) -> None:
    """Train and evaluate the cell that the params file belongs to, and keep all but its rollouts."""
    resolved = Path(params).parent
    train(params, out)
    evaluate(str(resolved / "evaluate.yaml"), out)
    with replacing(OUT / "runs" / resolved.name) as draft:
        for stage in ("train", "evaluation"):
            shutil.copytree(Path(out, stage), draft / stage, ignore=shutil.ignore_patterns("rollouts", "start"))


if __name__ == "__main__":
    launch(run_cell)
