from typing import TYPE_CHECKING, cast
from uuid import UUID

from prefect import flow
from prefect.artifacts import create_progress_artifact

from mage_pipeline.config.params import Overrides
from mage_pipeline.runtime.launch import launch
from mage_pipeline.runtime.training_run import TrainingRun, open_training
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.tasks.caching import Shards
from mage_pipeline.tasks.run import Run, name_flow_run, open_run
from mage_pipeline.tasks.training import (
    Update,
    assign_credit,
    link_notes,
    open_learner,
    record_iteration,
    sample_population,
    start_policy,
    update_policy,
    validate_policy,
)

from .trials import roll_out

if TYPE_CHECKING:
    from mage_pipeline.training.learner import Learner


def sample(run: Run, training: TrainingRun, checkpoint: Checkpoint, iteration: int, member: int) -> Shards:
    """The trials of one iteration, as the checkpoint plays them."""
    label = training.label(iteration, member)
    matchups = sample_population(run, checkpoint, iteration, label)
    return roll_out(run, Weights(training.model, checkpoint), matchups, label)


def learn(
    run: Run, training: TrainingRun, learner: "Learner", checkpoint: Checkpoint, member: int, ahead: dict[int, Shards]
) -> Update:
    """One iteration of MAGE, for one member of the population. `ahead` holds the trials that were played early."""
    iteration = training.done + 1
    label, keep = training.label(iteration, member), training.keeps(iteration)
    rollouts = ahead.pop(member, None) or sample(run, training, training.sampler(checkpoint), iteration, member)
    if run.experiment.settings.bank.kind == "amem":
        rollouts = [link_notes(run, checkpoint, rollouts, label)]
    credit = assign_credit(run, checkpoint, rollouts, label)
    if not training.samples_ahead(iteration):
        return update_policy(run, learner, checkpoint, credit, keep, label)
    # It is the update that goes to the background, since a game's time limit works in the main thread alone.
    update = update_policy.submit(run, learner, checkpoint, credit, keep, label)
    ahead[member] = sample(run, training, checkpoint, iteration + 1, member)
    return update.result()


@flow
def train(params: str = "params.yaml", out: str = "outputs", overrides: Overrides = None, staged: bool = False) -> None:
    """Train an agent with MAGE, from the newest checkpoint on, and publish DIR/train/checkpoint."""
    with open_training(params, out, overrides, staged) as training:
        name_flow_run(training.experiment.settings, "train")
        if training.is_finished:
            training.resume()
            return
        with (
            open_run(training.experiment, training.key, training.history.folder) as run,
            open_learner(run, training) as learner,
        ):
            members = range(len(run.experiment.members))
            if not training.started:
                training.history.add_checkpoint(0, [start_policy(run, learner, member) for member in members])
            checkpoints = training.resume()
            progress = cast(UUID, create_progress_artifact(training.percent_done, description="Iterations done"))
            ahead: dict[int, Shards] = {}
            for iteration in range(training.done + 1, training.iterations + 1):
                updates = [learn(run, training, learner, checkpoints[member], member, ahead) for member in members]
                validations = {
                    member: validate_policy(run, updates[member].checkpoint, training.label(iteration, member))
                    for member in training.to_validate(iteration)
                }
                first = training.start_to_validate(iteration)
                start = validate_policy(run, first, "before RL") if first else None
                checkpoints = record_iteration(run, training, iteration, updates, validations, start, ahead, progress)


def main() -> None:
    launch(train)


if __name__ == "__main__":
    main()
