"""Turning a loaded model into a player."""

from mage_pipeline.engines import Sampling
from mage_pipeline.engines.transformers_engine import TransformersEngine
from mage_pipeline.experiment import Experiment
from mage_pipeline.models.policy import Policy
from mage_pipeline.rollout.players import ModelPlayer


def seat_model(experiment: Experiment, policy: Policy, evaluation: bool = False) -> ModelPlayer:
    rollout, evaluate = experiment.settings.rollout, experiment.settings.evaluate
    # Training never truncates: the learner could not give a cut distribution its gradient.
    sampling = (
        Sampling(evaluate.temperature, evaluate.top_p, evaluate.top_k) if evaluation else Sampling(rollout.temperature)
    )
    return ModelPlayer(
        experiment, TransformersEngine(policy, rollout.pack_tokens), policy.codec, policy.context, sampling
    )
