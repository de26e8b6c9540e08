from pathlib import Path

from prefect import flow
from prefect.utilities.annotations import quote

from mage_pipeline.config.params import Overrides
from mage_pipeline.core.types import Trial
from mage_pipeline.evaluation.controls import choose_controls
from mage_pipeline.experiment import GameSetup
from mage_pipeline.experiment.trials import evaluation_matchups
from mage_pipeline.pipeline.evaluation_run import open_evaluation
from mage_pipeline.pipeline.launch import launch
from mage_pipeline.report.findings import Findings
from mage_pipeline.report.text import print_findings
from mage_pipeline.storage.checkpoint import Weights
from mage_pipeline.tables import MATCHUPS
from mage_pipeline.tasks.evaluation import (
    CachedEvaluation,
    compute_bounds,
    publish_results,
)
from mage_pipeline.tasks.run import Run, name_flow_run, open_run


def evaluate_game(run: Run, setup: GameSetup, agent: Weights, prepared: Path | None) -> tuple[Findings, list[Trial]]:
    matchups = MATCHUPS.read(prepared / setup.label / MATCHUPS.file) if prepared else evaluation_matchups(setup)
    summary, controls, trials = CachedEvaluation(run, setup, matchups).run(agent, choose_controls(setup, agent))
    return Findings(setup.settings, summary, controls, compute_bounds(run, setup.label), game=setup.label), trials


@flow
def evaluate(
    params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False
) -> None:
    """Play the trained agent and its controls on the same trials, and publish DIR/evaluation/summary.json."""
    with (
        open_evaluation(params, out, overrides, staged) as evaluation,
        open_run(evaluation.experiment, evaluation.key, evaluation.folder) as run,
    ):
        name_flow_run(run.experiment.settings, "evaluate")
        games = [evaluate_game(run, setup, evaluation.agent, evaluation.prepared) for setup in run.experiment.games]
        publish_results(evaluation, quote(games))  # Or Prefect would search all the results for futures.
    if not staged:  # Under DVC, the report stage shows them.
        for findings, _ in games:
            print_findings(findings)


def main() -> None:
    launch(evaluate)


if __name__ == "__main__":
    main()
