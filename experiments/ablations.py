"""Credit rules for the ablations in variants.yaml."""

import pandas as pd

from mage_pipeline.config import CreditConfig


def moves_only(steps: pd.DataFrame, settings: CreditConfig) -> pd.DataFrame:
    """The agent still writes notes and learns to use them, but nothing tells it which were good."""
    return steps.assign(advantage=steps["advantage"].where(steps["phase"] == "play", 0.0))
