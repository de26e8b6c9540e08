from prefect import flow

from mage_pipeline.params import Overrides
from mage_pipeline.tasks.evaluation import (
    compute_bounds,
    draw_matchups,
    lend_memories,
    measure_exploitability,
    score_trials,
)
from mage_pipeline.tasks.evaluation_run import open_evaluation
from mage_pipeline.tasks.launch import launch

from .trials import play_trials


@flow
def evaluate(
    params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False
) -> None:
    """Play the trained agent and its controls on the same trials, and publish DIR/evaluation/summary.json."""
    with open_evaluation(params, out, overrides, staged) as run:
        matchups = run.prepared or draw_matchups(run)
        played = {name: play_trials(run, agent, matchups) for name, agent in run.announce(run.agents)}
        for control, agent in run.announce(run.memory_controls):
            played[control] = play_trials(run, agent, lend_memories(run, control, played["trained"]))
        scores = {name: score_trials(run, trials, played["trained"]) for name, trials in played.items()}
        exploits = {
            name: measure_exploitability(run, agent) for name, agent in (run.agents | run.memory_controls).items()
        }
        run.publish(scores, exploits, compute_bounds(run), played["trained"])


def main() -> None:
    launch(evaluate)


if __name__ == "__main__":
    main()
