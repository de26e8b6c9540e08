from prefect import flow

from mage_pipeline.params import Overrides
from mage_pipeline.tasks.launch import launch
from mage_pipeline.tasks.rounds import Round
from mage_pipeline.tasks.run import Ref, Run
from mage_pipeline.tasks.training import assign_credit, sample_population, start_policy, update_policy, validate_policy
from mage_pipeline.tasks.training_run import open_training

from .trials import play_trials


def learn(run: Run, checkpoint: Ref, iteration: int) -> Round:
    matchups = sample_population(run, checkpoint, iteration)
    played = play_trials(run, checkpoint, matchups)
    advantages = assign_credit(run, checkpoint, played)
    return Round(played, advantages, update_policy(run, checkpoint, played, advantages))


@flow
def train(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False) -> None:
    """Train an agent with MAGE, from the newest checkpoint on, and publish DIR/train/checkpoint."""
    with open_training(params, out, overrides, staged) as run:
        if not run.started:
            run.keep_checkpoints(0, [start_policy(run, learner) for learner in run.learners])
        for iteration in run.resume():
            rounds = [learn(run, checkpoint, iteration) for checkpoint in run.checkpoints]
            contenders = rounds if run.selects_at(iteration) else []
            run.record(iteration, rounds, [validate_policy(run, each.updated, iteration) for each in contenders])
        run.publish()


def main() -> None:
    launch(train)


if __name__ == "__main__":
    main()
