from typing import TYPE_CHECKING, cast
from uuid import UUID

from prefect import flow
from prefect.artifacts import create_progress_artifact

from mage_pipeline.config.params import Overrides
from mage_pipeline.core.iteration import train_iteration
from mage_pipeline.core.rollout import report_failures
from mage_pipeline.core.types import Step
from mage_pipeline.experiment.trials import validation_matchups
from mage_pipeline.pipeline.launch import launch
from mage_pipeline.pipeline.training_run import TrainingRun, open_training
from mage_pipeline.storage.checkpoint import Checkpoint, Weights
from mage_pipeline.tables import MATCHUPS
from mage_pipeline.tasks.batch import Batch, grow_bank
from mage_pipeline.tasks.run import Run, name_flow_run, open_run
from mage_pipeline.tasks.training import (
    Update,
    open_trainer,
    record_iteration,
    sample_population,
    start_policy,
    update_policy,
)
from mage_pipeline.training.state import Parts

if TYPE_CHECKING:
    from mage_pipeline.training.trainer import Trainer


def sample(run: Run, training: TrainingRun, checkpoint: Checkpoint, iteration: int, member: int) -> Batch:
    """The trials that the checkpoint is to play in that iteration."""
    saved = sample_population(run, checkpoint, iteration, label := training.label(iteration, member))
    batch = Batch(run, label, Weights(training.model, checkpoint), MATCHUPS.load(saved.folder))
    batch.take("sample_population", [saved], parts=())
    return batch


def learn(
    run: Run, training: TrainingRun, trainer: "Trainer", checkpoint: Checkpoint, member: int, ahead: dict[int, Batch]
) -> tuple[Batch, Update]:
    """One iteration of MAGE, for one member of the population. `ahead` holds the trials that were played early."""
    iteration, parts = training.done + 1, Parts(run.experiment, checkpoint, run.engine)
    batch = ahead.pop(member, None) or sample(run, training, training.sampler(checkpoint), iteration, member)

    def update(steps: list[Step]) -> Update:
        if parts.bank:
            batch.take("grow_bank", [grow_bank(run, batch, batch.saved, checkpoint, [parts.bank])], [parts.bank])
        arguments = (run, trainer, checkpoint, batch, batch.saved, parts, training.keeps(iteration))
        if not training.samples_ahead(iteration):
            return update_policy(*arguments)
        # It is the update that goes to the background, since a game's time limit works in the main thread alone.
        updating = update_policy.submit(*arguments)
        ahead[member] = sample(run, training, checkpoint, iteration + 1, member).play()
        return updating.result()

    episodes = run.experiment.settings.trial.episodes
    return batch, train_iteration(batch.trials, episodes, parts.credit, update, run=batch.run_as_task)


def validate(run: Run, training: TrainingRun, checkpoint: Checkpoint, label: str) -> Batch:
    agent, matchups = Weights(training.model, checkpoint), validation_matchups(run.experiment)
    batch = Batch(run, f"{label}, validation", agent, matchups, evaluating=True).play()
    report_failures(batch.trials)
    return batch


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
            open_trainer(run, training) as trainer,
        ):
            members = range(len(run.experiment.members))
            if not training.started:
                training.history.add_checkpoint(0, [start_policy(run, trainer, member) for member in members])
            checkpoints, ahead = training.resume(), dict[int, Batch]()
            progress = cast(UUID, create_progress_artifact(training.percent_done, description="Iterations done"))
            for iteration in range(training.done + 1, training.iterations + 1):
                updates = [learn(run, training, trainer, checkpoints[member], member, ahead) for member in members]
                validations = {
                    member: validate(run, training, updates[member][1].checkpoint, training.label(iteration, member))
                    for member in training.to_validate(iteration)
                }
                first = training.start_to_validate(iteration)
                start = validate(run, training, first, "before RL") if first else None
                checkpoints = record_iteration(run, training, iteration, updates, validations, start, progress)
                del updates, validations, start  # Two iterations' trials need not be in memory together.


def main() -> None:
    launch(train)


if __name__ == "__main__":
    main()
