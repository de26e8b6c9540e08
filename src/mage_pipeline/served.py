"""The champion as an MLflow model. MLflow keeps a copy of this file in the checkpoint's folder, and runs it to load."""

from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from mage_pipeline.agent import Agent

_one_at_a_time = Lock()


class Champion(PythonModel):
    @cached_property
    def agent(self) -> Agent:
        return Agent(Path(__file__).parent)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        with _one_at_a_time:
            return [self._answer(**turn) for turn in model_input.to_dict("records")]

    def _answer(self, observation: str, actions: list[str], recaps: list[str], notes: list[str]) -> dict[str, Any]:
        agent, notes = self.agent, [*map(str, notes)][: len(recaps)]
        agent.forget()
        for episode, recap in enumerate(recaps):
            agent.end_episode(str(recap), *notes[episode : episode + 1])
            if episode == len(notes):
                notes.append(agent.reflect() or "")
        return {"action": agent.act(observation, [*map(str, actions)]) or "", "notes": notes}


set_model(Champion())
