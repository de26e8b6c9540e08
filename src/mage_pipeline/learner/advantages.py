"""From stored steps to the frame that `credit` works on, and back."""

from collections.abc import Sequence

import pandas as pd

from mage_pipeline.credit import RunningStats, assign_credit
from mage_pipeline.experiment import Experiment
from mage_pipeline.tables import STEPS, CreditedStep, Step


def credit_steps(experiment: Experiment, steps: Sequence[Step], running: RunningStats) -> list[CreditedStep]:
    steps = sorted(steps, key=lambda step: (step.trial, step.episode, step.phase == "play", step.turn))
    frame = pd.DataFrame([vars(step) for step in steps], columns=STEPS.arrow.names).assign(
        valid=[step.valid for step in steps], reply_tokens=[len(step.reply_ids) for step in steps]
    )
    credited = assign_credit(frame, experiment.settings.credit, running, function=experiment.credit_function)
    return [
        CreditedStep(**vars(step), step_return=step_return, advantage=advantage)
        for step, step_return, advantage in zip(steps, credited["step_return"], credited["advantage"], strict=True)
    ]
