"""Turning a model into a player."""

from mage_pipeline.engines import Engine, Sampling
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.text import Codec
from mage_pipeline.rollout.players import ModelPlayer


def seat_model(experiment: Experiment, engine: Engine, codec: Codec, evaluation: bool = False) -> ModelPlayer:
    rollout, evaluate = experiment.settings.rollout, experiment.settings.evaluate
    # Training never truncates: the learner could not give a cut distribution its gradient.
    sampling = (
        Sampling(evaluate.temperature, evaluate.top_p, evaluate.top_k) if evaluation else Sampling(rollout.temperature)
    )
    return ModelPlayer(experiment, engine, codec, codec.context, sampling)
