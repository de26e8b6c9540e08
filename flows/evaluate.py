from functools import partial
from pathlib import Path

from prefect import flow

from mage_pipeline.config.games import prefix
from mage_pipeline.config.params import Overrides
from mage_pipeline.evaluation.controls import choose_controls
from mage_pipeline.evaluation.evaluate import Stages, run_evaluation
from mage_pipeline.log import say
from mage_pipeline.report.findings import AGENT_LABELS, Findings
from mage_pipeline.report.text import print_findings
from mage_pipeline.rollout.lineup import Contestant
from mage_pipeline.runtime.evaluation_run import open_evaluation
from mage_pipeline.runtime.launch import launch
from mage_pipeline.storage.files import digest_path
from mage_pipeline.tasks.caching import RolloutsRef, Shards
from mage_pipeline.tasks.evaluation import (
    compute_bounds,
    draw_matchups,
    lend_memories,
    measure_exploitability,
    publish_results,
    score_trials,
)
from mage_pipeline.tasks.run import Run, name_flow_run, open_run

from .trials import roll_out


def play(run: Run, name: str, agent: Contestant, matchups: Shards) -> Shards:
    game = run.experiment.game.label
    say(f"Evaluating{f' in {game}' * bool(game)}: {AGENT_LABELS[name]}.")
    return roll_out(run, agent, matchups[0], prefix(game) + name, evaluating=True)


def evaluate_game(run: Run, agent: Contestant, prepared: Path | None) -> tuple[Findings, Shards]:
    matchups: Shards = [RolloutsRef((prepared,), digest_path(prepared)) if prepared else draw_matchups(run)]
    stages: Stages[Shards] = Stages(
        play=partial(play, run),
        lend_memories=lambda control, played: [lend_memories(run, control, played)],
        score=partial(score_trials, run),
        exploitability=partial(measure_exploitability, run),
    )
    summary, controls, played = run_evaluation(stages, agent, choose_controls(run.experiment, agent), matchups)
    return Findings(
        run.experiment.settings, summary, controls, compute_bounds(run), game=run.experiment.game.label
    ), played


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
        prepared, agent = evaluation.prepared, evaluation.agent
        games = [
            evaluate_game(run.of_game(label), agent, prepared and prepared / label) for label in run.experiment.parts
        ]
        publish_results(evaluation, games)
    for findings, _ in () if staged else games:  # Under DVC, the report stage shows them.
        print_findings(findings)


def main() -> None:
    launch(evaluate)


if __name__ == "__main__":
    main()
