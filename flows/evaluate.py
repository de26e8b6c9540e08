from prefect import flow

from flows.trials import play_trials
from mage_pipeline.tasks.evaluation import draw_matchups, score_trials
from mage_pipeline.tasks.evaluation_run import open_evaluation
from mage_pipeline.tasks.launch import launch


@flow
def evaluate(params: str = "params.yaml", out: str = "outputs", staged: bool = False) -> None:
    """Play the trained agent and its controls on the same trials, and publish DIR/evaluation/summary.json."""
    with open_evaluation(params, out, staged) as run:
        matchups = run.prepared or draw_matchups(run)
        played = {agent: play_trials(run, checkpoint, matchups) for agent, checkpoint in run.agents()}
        scores = {agent: score_trials(run, trials) for agent, trials in played.items()}
        run.publish(scores, played["trained"])


if __name__ == "__main__":
    launch(evaluate)
