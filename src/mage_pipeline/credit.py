"""Credit for users: the built-in rule on a frame of their own, and a rule of their own in place of the built-in one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mage_pipeline.config import CreditConfig
from mage_pipeline.config.plugins import load_plugin
from mage_pipeline.core.credit import COLUMNS, Credit, RunningStats
from mage_pipeline.core.types import Step
from mage_pipeline.errors import InputError
from mage_pipeline.tables import STEPS


def assign_credit(
    steps: pd.DataFrame,
    settings: CreditConfig,
    running: RunningStats | None = None,
    *,
    function: Callable[..., Any] | None = None,
) -> pd.DataFrame:
    """Return a copy of `steps` with `step_return` and `advantage`.

    A trial's rows are in turn order. `running` holds the statistics of the `opponent_running` baseline and is updated
    in place: start from `{}`. `function` stands in for `settings.function` when the caller has already loaded it.
    """
    _check(steps)
    if function is None and settings.function:
        function = load_plugin(settings.function).value
    return (OwnCredit(settings, function, running) if function else Credit(settings, running)).add_advantages(steps)


class OwnCredit(Credit):
    """A user's function gets every stored column, and has the last word."""

    def __init__(
        self, settings: CreditConfig, function: Callable[..., Any], running: RunningStats | None = None
    ) -> None:
        super().__init__(settings, running)
        self.function = function

    def frame(self, steps: Sequence[Step]) -> pd.DataFrame:
        return pd.DataFrame(STEPS.by_column(steps)).assign(**super().frame(steps))

    def add_advantages(self, steps: pd.DataFrame) -> pd.DataFrame:
        credited, name = super().add_advantages(steps), self.settings.function
        # Without its own name in the settings, the function can call assign_credit itself.
        answer = self.function(credited.copy(), self.settings.model_copy(update={"function": None}))
        is_frame = isinstance(answer, pd.DataFrame) and "advantage" in answer
        if not is_frame or not answer.index.sort_values().equals(credited.index.sort_values()):
            raise InputError(f"credit.function: {name} should return the steps with an 'advantage' column.")
        given = {column: answer[column].astype(float) for column in ("step_return", "advantage") if column in answer}
        own = credited.assign(**given)
        if not np.isfinite(own[["step_return", "advantage"]].to_numpy(float)).all():
            raise InputError(f"credit.function: {name} returned a value that is not finite.")
        return own


def _check(steps: pd.DataFrame) -> None:
    if missing := [column for column in COLUMNS if column not in steps]:
        raise InputError(f"the steps lack the columns {', '.join(missing)}.")
    if blank := [column for column in [*COLUMNS, "valid", "reply_tokens"] if column in steps and steps[column].hasnans]:
        raise InputError(f"the steps have missing values in {', '.join(blank)}.")
    if not steps["phase"].isin(["play", "reflect"]).all():
        raise InputError("a step's phase should be 'play' or 'reflect'.")
    if not np.isfinite(steps["reward"].to_numpy(float)).all():
        raise InputError("a step's reward should be finite.")
