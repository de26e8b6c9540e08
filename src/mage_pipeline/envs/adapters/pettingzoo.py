"""PettingZoo's environments for two, turn by turn."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pettingzoo

from mage_pipeline.envs.adapters.observations import find_mask
from mage_pipeline.envs.adapters.stepped import RENDER, Stepped
from mage_pipeline.errors import InputError

_OPEN_RENDERINGS = ("classic/chess",)
"""A rendering is not one player's view, so by default it is shown only where it is known to hide nothing."""


class Zoo(Stepped):
    def start(self, seed: int, arguments: Mapping[str, Any]) -> None:
        text = self.options.text
        self._renders = text == RENDER or (not text and self.library_id.startswith(_OPEN_RENDERINGS))
        self.env = pettingzoo.make(
            "aec", self.library_id, **{**arguments, "render_mode": "ansi" if self._renders else None}
        )
        if self._renders and "ansi" not in self.env.metadata["render_modes"]:
            raise InputError("env.options.text: it has no rendering in text.")
        self.env.reset(seed=seed)
        if len(self.env.possible_agents) != self.seats:
            raise InputError(f"it is for {len(self.env.possible_agents)} players, and not for two.")

    def advance(self, action: int | str) -> Sequence[float]:
        self.env.step(action)
        return [self.env.rewards.get(agent, 0) for agent in self.env.possible_agents]

    def space(self) -> Any:
        return self.env.action_space(self.env.agent_selection)

    def mask(self) -> Any:
        observation, *_, info = self.env.last()
        return find_mask(observation, info)

    def to_move(self) -> int | None:
        is_over = any(self.env.terminations.values()) or any(self.env.truncations.values())
        return None if is_over else int(self.env.possible_agents.index(self.env.agent_selection))

    def observe(self, seat: int) -> str:
        agent = self.env.possible_agents[seat]
        return f"I am {agent}.\n{self.describe(self.env.observe(agent), self._renders)}"


@cache
def zoo_environment(name: str) -> type[Zoo]:
    """A name without a family, such as `tictactoe_v3`, is one of the classics."""
    title = re.sub(r"[-_]v\d.*", "", name.rpartition("/")[2])
    rules = f"The game is {title}, for two. Earn as much reward as you can."
    members = {"library_id": name if "/" in name else f"classic/{name}", "title": f"{title}.", "rules": rules}
    return type(re.sub(r"\W", "_", name), (Zoo,), members)
