"""Gymnasium's environments, and GEM's, which have the same interface with text for observations and actions."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar

import gymnasium

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.adapters.draws import Draws
from mage_pipeline.envs.adapters.observations import find_mask
from mage_pipeline.envs.adapters.stepped import RENDER, Stepped
from mage_pipeline.envs.base import Family
from mage_pipeline.errors import InputError

_USUAL_LIMIT = 200
"""The steps of an episode, for an environment that may never end by itself."""


class Gym(Stepped):
    seats, redeal = 1, False
    opponents = {**Stepped.opponents, "tasks": Family}  # noqa: RUF012
    train_pool = (OpponentConfig(name="tasks"),)
    _render_modes: ClassVar[Sequence[str] | None] = None
    """Only a made environment can tell, so the first one is asked for all."""

    def make(self, arguments: Mapping[str, Any]) -> Any:
        arguments = {"disable_env_checker": True, **arguments}  # It would check each episode's environment anew.
        if (modes := self._render_modes) is None:
            modes = gymnasium.make(self.library_id, **arguments).metadata.get("render_modes", ())
            type(self)._render_modes = modes
        if self.options.text in (None, RENDER) and "ansi" in modes:
            arguments["render_mode"] = "ansi"
        elif self.options.text == RENDER:
            raise InputError("env.options.text: it has no rendering in text.")
        env = gymnasium.make(self.library_id, **arguments)
        return env if env.spec and env.spec.max_episode_steps else gymnasium.wrappers.TimeLimit(env, _USUAL_LIMIT)

    def start(self, seed: int, arguments: Mapping[str, Any]) -> None:
        self.env, self.is_over, self._won = self.make(arguments), False, False
        self._texts: list[str] = []
        self._see(*self.env.reset(seed=seed))

    def advance(self, action: int | str) -> Sequence[float]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over, self._won = terminated or truncated, bool(info.get("is_success", terminated and reward > 0))
        self._see(observation, info)
        return [reward]

    def _see(self, observation: Any, info: Mapping[str, Any]) -> None:
        renders = self.options.text in (None, RENDER) and getattr(self.env, "render_mode", None) == "ansi"
        self._texts.append(self.describe(observation, renders))
        self._mask = find_mask(observation, info)
        self._converses, self._suffix = isinstance(observation, str) and not renders, info.get("suffix", "")

    def space(self) -> Any:
        return getattr(self.env, "action_space", None)

    def mask(self) -> Any:
        return self._mask

    def to_move(self) -> int | None:
        return None if self.is_over else 0

    def observe(self, seat: int) -> str:
        """The newest state. An environment that speaks in text only answers the last action, so all of that is kept."""
        if not self._converses:
            return self._texts[-1]
        said = (f"I: {move.action}\n{text}" for move, text in zip(self.moves, self._texts[1:], strict=True))
        return "\n".join([self._texts[0].strip(), *said, self._suffix * (not self.is_over)]).strip()

    def recap(self, seat: int) -> str:
        return f"{self.observe(seat)}\n{self.fact(seat)}" if self._converses else super().recap(seat)

    def succeeded(self, seat: int) -> bool:
        return self._won


class Gem(Gym):
    def make(self, arguments: Mapping[str, Any]) -> Any:
        import gem

        return gem.make(self.library_id, **arguments)

    def sample_text(self, seed: int) -> str:
        with Draws(seed).swapped_in():
            return str(self.env.sample_random_action()).strip()


@cache
def gym_environment(library: str, name: str) -> type[Gym]:
    title = re.sub(r"-v\d.*", "", name.rpartition(":")[2])
    rules = f"The game is {title}. Earn as much reward as you can. If it asks for a form of answer, keep to that."
    members = {"library_id": name, "title": f"{title}.", "rules": rules}
    return type(re.sub(r"\W", "_", name), (Gem if library == "gem" else Gym,), members)
