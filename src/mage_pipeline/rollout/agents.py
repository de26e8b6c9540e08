"""Turning a model into a player."""

from collections.abc import Callable
from pathlib import Path

from mage_pipeline.engines import Engine, Sampling
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.checkpoint import read_traits
from mage_pipeline.models.source import ModelSource
from mage_pipeline.models.text import Codec
from mage_pipeline.rollout.bank import Bank, open_bank
from mage_pipeline.rollout.manner import as_learner
from mage_pipeline.rollout.players import Briefing, ModelPlayer

Relay = Callable[[Engine], Engine] | None
"""Moves an engine's sampling to another process."""


def seat_model(
    experiment: Briefing, engine: Engine, codec: Codec, evaluation: bool = False, bank: Bank | None = None
) -> ModelPlayer:
    rollout, evaluate = experiment.settings.rollout, experiment.settings.evaluate
    # Training never truncates: the learner could not give a cut distribution its gradient.
    sampling = (
        Sampling(evaluate.temperature, evaluate.top_p, evaluate.top_k) if evaluation else Sampling(rollout.temperature)
    )
    return ModelPlayer(experiment, engine, codec, sampling, bank)


def seat_checkpoint(
    experiment: Experiment,
    model: ModelSource,
    folder: Path | None,
    evaluation: bool = True,
    relay: Relay = None,
) -> ModelPlayer:
    """With no folder, the base model. A learner of a population brings its own temperature and prompts."""
    # Imported late, so that scripted players need not wait for torch.
    from mage_pipeline.engines.selection import OnDemand
    from mage_pipeline.models.loading import load_codec

    engine = OnDemand(experiment.settings, model, folder)
    own, bank = (
        as_learner(experiment, read_traits(folder) if folder else {}),
        open_bank(folder, experiment.settings.bank.shown),
    )
    return seat_model(own, relay(engine) if relay else engine, load_codec(model), evaluation, bank)
