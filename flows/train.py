from prefect import flow

from flows.trials import play_trials
from mage_pipeline.params import Overrides
from mage_pipeline.tasks.launch import launch
from mage_pipeline.tasks.training import assign_credit, sample_population, start_policy, update_policy
from mage_pipeline.tasks.training_run import open_training


@flow
def train(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False) -> None:
    """Train an agent with MAGE, from the newest checkpoint on, and publish DIR/train/checkpoint."""
    with open_training(params, out, overrides, staged) as run:
        if not run.started:
            run.keep_checkpoint(0, start_policy(run))
        checkpoint, iterations = run.resume()
        for iteration in iterations:
            matchups = sample_population(run, iteration)
            played = play_trials(run, checkpoint, matchups)
            advantages = assign_credit(run, checkpoint, played)
            updated = update_policy(run, checkpoint, advantages)
            checkpoint = run.record(iteration, played, advantages, updated)
        run.publish(checkpoint)


if __name__ == "__main__":
    launch(train)
