"""params.yaml: its models, how it is read and checked, and the code that it can name."""

from mage_pipeline.config.sections import CreditConfig, OpponentConfig, Settings
from mage_pipeline.config.validation import Section

__all__ = ["CreditConfig", "OpponentConfig", "Section", "Settings"]
