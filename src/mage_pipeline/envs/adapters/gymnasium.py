"""Gymnasium's environments, and GEM's, which have the same interface with text for observations and actions."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any, ClassVar

import gymnasium

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs.adapters import Draws
from mage_pipeline.envs.adapters.stepped import RENDER, Stepped, find_mask
from mage_pipeline.envs.base import Family
from mage_pipeline.errors import InputError

_USUAL_LIMIT = 200
"""The steps of an episode, for an environment that may never end by itself."""
_SUCCESSES: dict[str, Callable[[Any, float, bool], bool]] = {
    "gymnasium.envs.classic_control.cartpole": lambda env, reward, terminated: not terminated,
    "gymnasium.envs.classic_control.mountain_car": lambda env, reward, terminated: terminated,
    "gymnasium.envs.classic_control.acrobot": lambda env, reward, terminated: terminated,
    "gymnasium.envs.toy_text.cliffwalking": lambda env, reward, terminated: terminated,
    "gymnasium.envs.toy_text.taxi": lambda env, reward, terminated: terminated,
    "gymnasium.envs.toy_text.frozen_lake": lambda env, reward, terminated: env.desc.flat[env.s] == b"G",
    "gymnasium.envs.toy_text.blackjack": lambda env, reward, terminated: reward > 0,
    "gem.envs.game_env.guess_the_number": lambda env, reward, terminated: reward >= 1,
}
"""By a game's module, what its authors call a success, from its last step. `terminated` may be a win or a fall."""


class Gym(Stepped):
    seats, redeal = 1, False
    opponents = {**Stepped.opponents, "tasks": Family}  # noqa: RUF012
    train_pool = (OpponentConfig(name="tasks"),)
    spec: ClassVar[Any]
    """What `gymnasium.make` takes: an id, or the spec of a class that has none."""
    _render_modes: ClassVar[Sequence[str] | None] = None
    """Only a made environment can tell, so the first one is asked for all."""

    def make(self, arguments: Mapping[str, Any]) -> Any:
        arguments = {"disable_env_checker": True, **arguments}  # It would check each episode's environment anew.
        if (modes := self._render_modes) is None:
            modes = gymnasium.make(self.spec, **arguments).metadata.get("render_modes", ())
            type(self)._render_modes = modes
        if self.options.text in (None, RENDER) and "ansi" in modes:
            arguments["render_mode"] = "ansi"
        elif self.options.text == RENDER:
            raise InputError("env.options.text: it has no rendering in text.")
        env = gymnasium.make(self.spec, **arguments)
        return env if env.spec and env.spec.max_episode_steps else gymnasium.wrappers.TimeLimit(env, _USUAL_LIMIT)

    def start(self, seed: int, arguments: Mapping[str, Any]) -> None:
        self.env, self.is_over = self.make(arguments), False
        self._module = type(self.env.unwrapped).__module__
        self._won: Any = None
        self._receive(*self.env.reset(seed=seed))

    def advance(self, action: int | str) -> Sequence[float]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over, rule = terminated or truncated, _SUCCESSES.get(self._module)
        self._won = info.get("is_success", rule(self.env.unwrapped, reward, terminated) if rule else None)
        self._receive(observation, info)
        return [reward]

    def _receive(self, observation: Any, info: Mapping[str, Any]) -> None:
        renders = self.options.text in (None, RENDER) and getattr(self.env, "render_mode", None) == "ansi"
        self.see(0, observation, renders)
        self._mask, self._suffix = find_mask(self.env, observation, info), info.get("suffix", "")

    def space(self) -> Any:
        return getattr(self.env, "action_space", None)

    def mask(self) -> Any:
        return self._mask

    def to_move(self) -> int | None:
        return None if self.is_over else 0

    def observe(self, seat: int) -> str:
        """Gymnasium's own games need only their newest state. Any other may call for a memory of the episode."""
        if self._module.startswith("gymnasium."):
            return self.trails[0][-1]
        return (self.story(0) if self.is_over else f"{self.story(0)}\n{self._suffix}").strip()

    def succeeded(self, seat: int) -> bool | None:
        return None if self._won is None else bool(self._won)


class Gem(Gym):
    def make(self, arguments: Mapping[str, Any]) -> Any:
        import gem

        return gem.make(self.library_id, **arguments)

    def sample_text(self, seed: int) -> str:
        with Draws(seed).swapped_in():
            return str(self.env.sample_random_action()).strip()


@cache
def gym_environment(name: str, module: ModuleType | None) -> type[Gym]:
    """`name` is an id, which the `module` may have registered, or else a class in the module."""
    maker = getattr(module, name, None)
    return _subclass(Gym, name, gymnasium.envs.registration.EnvSpec(name, maker) if maker else name)


@cache
def gem_environment(name: str) -> type[Gym]:
    return _subclass(Gem, name, name)


def _subclass(base: type[Gym], name: str, spec: Any) -> type[Gym]:
    title = re.sub(r"-v\d.*", "", name.rpartition(":")[2])
    rules = f"The game is {title}. Earn as much reward as you can. If it asks for a form of answer, keep to that."
    members = {"library_id": name, "spec": spec, "title": f"{title}.", "rules": rules}
    return type(re.sub(r"\W", "_", name), (base,), members)
