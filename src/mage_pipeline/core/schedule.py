"""How the settings move over a run: first it explores for the last episode's sake, and then it settles."""

from mage_pipeline.config import Settings

_LAST_RATE = 0.1
"""The share of the learning rate that is left at the horizon."""


def scheduled(settings: Settings, iteration: int) -> Settings:
    """The settings of one iteration. They follow `train.horizon`, so that a longer run begins as a shorter one does."""
    train = settings.train
    left = max(0, 1 - iteration / train.horizon) if train.horizon else 0
    changes: dict[str, object] = {
        "learning_rate": train.learning_rate * (min(1, _LAST_RATE + 3 * left) if train.horizon else 1)
    }
    if train.entropy_target:
        first, last = train.entropy_target
        changes |= {"entropy_target": 2 * [last + (first - last) * left]}
    settled = min(1, max(0, 2 - 3 * left))
    credit = {
        "early_weight": settings.credit.early_weight * settled,
        "note_information": settings.credit.note_information * (1 - settled if train.horizon else 1),
    }
    return settings.changed(train=changes, credit=credit)
