from typing import TYPE_CHECKING, cast
from uuid import UUID

from prefect import flow
from prefect.artifacts import create_progress_artifact

from mage_pipeline.config.params import Overrides
from mage_pipeline.runtime.launch import launch
from mage_pipeline.runtime.training_run import open_training
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.tasks.run import Run, open_run
from mage_pipeline.tasks.training import (
    Update,
    assign_credit,
    record_iteration,
    sample_population,
    start_learner,
    start_policy,
    update_policy,
    validate_policy,
)

from .trials import roll_out

if TYPE_CHECKING:
    from mage_pipeline.training.learner import Learner


def learn(run: Run, learner: "Learner", checkpoint: Checkpoint, label: str) -> Update:
    """One iteration of MAGE, for one member of the population."""
    matchups = sample_population(run, checkpoint, label)
    rollouts = roll_out(run, Weights(learner.model, checkpoint), matchups, label)
    credit = assign_credit(run, checkpoint, rollouts, label)
    return update_policy(run, learner, checkpoint, credit.rollouts, credit.running, label)


@flow
def train(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False) -> None:
    """Train an agent with MAGE, from the newest checkpoint on, and publish DIR/train/checkpoint."""
    with (
        open_training(params, out, overrides, staged) as training,
        open_run(training.experiment, training.key, training.history.folder) as run,
    ):
        if training.is_finished:
            training.resume()
            return
        learner, members = start_learner(run, training), range(len(run.experiment.members))
        if not training.started:
            training.history.add_checkpoint(0, [start_policy(run, learner, member) for member in members])
        checkpoints = training.resume()
        progress = cast(UUID, create_progress_artifact(training.percent_done, description="Iterations done"))
        for iteration in range(training.done + 1, training.iterations + 1):
            labels = [f"iteration {iteration}" + f", learner {member}" * (len(members) > 1) for member in members]
            updates = [learn(run, learner, checkpoints[member], labels[member]) for member in members]
            judged = members if training.selects_at(iteration) else ()
            validations = [validate_policy(run, updates[member].checkpoint, labels[member]) for member in judged]
            checkpoints = record_iteration(run, training, iteration, updates, validations, progress)


def main() -> None:
    launch(train)


if __name__ == "__main__":
    main()
