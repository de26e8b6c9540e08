"""Turning a model into a player."""

from collections.abc import Callable
from pathlib import Path

from mage_pipeline.engines import Engine, Sampling
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.source import ModelSource
from mage_pipeline.models.text import Codec
from mage_pipeline.rollout.players import ModelPlayer

Relay = Callable[[Engine], Engine] | None
"""Moves an engine's sampling to another process."""


def seat_model(experiment: Experiment, engine: Engine, codec: Codec, evaluation: bool = False) -> ModelPlayer:
    rollout, evaluate = experiment.settings.rollout, experiment.settings.evaluate
    # Training never truncates: the learner could not give a cut distribution its gradient.
    sampling = (
        Sampling(evaluate.temperature, evaluate.top_p, evaluate.top_k) if evaluation else Sampling(rollout.temperature)
    )
    return ModelPlayer(experiment, engine, codec, sampling)


def seat_checkpoint(
    experiment: Experiment,
    model: ModelSource,
    folder: Path | None,
    evaluation: bool = True,
    relay: Relay = None,
) -> ModelPlayer:
    """With no folder, the base model."""
    # Imported late, so that scripted players need not wait for torch.
    from mage_pipeline.engines.selection import OnDemand
    from mage_pipeline.models.loading import load_codec

    engine = OnDemand(experiment.settings, model, folder)
    return seat_model(experiment, relay(engine) if relay else engine, load_codec(model), evaluation)
