"""A loss term of one's own: keep the first episode of a trial varied, and leave the later ones free to exploit.

train:
  loss_term: examples/explore_first.py:explore_first
"""

from torch import Tensor

from mage_pipeline.config.sections import TrainConfig
from mage_pipeline.core.losses import ReplyTokens

WEIGHT = 0.05


def explore_first(tokens: ReplyTokens, settings: TrainConfig) -> Tensor:
    """A value for each reply token. The learner adds it to its own terms, and minimises the mean."""
    is_first = tokens.per_step(step.episode == 0 for step in tokens.steps)
    tokens.logged["first_episode_entropy"] = is_first * tokens.entropy
    return -WEIGHT * is_first * tokens.entropy
