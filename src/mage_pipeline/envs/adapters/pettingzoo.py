"""PettingZoo's environments for two, turn by turn."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any, ClassVar

import pettingzoo

from mage_pipeline.envs.adapters.stepped import RENDER, Stepped, find_mask
from mage_pipeline.envs.base import Environment
from mage_pipeline.errors import InputError

_OPEN_RENDERINGS = ("classic/chess",)
"""A rendering is not one player's view, so by default it is shown only where it is known to hide nothing."""
_BOARDS = ("classic/chess", "classic/connect_four", "classic/go", "classic/tictactoe")
"""The games in which both players see every move, and the newest board says all."""


class Zoo(Stepped):
    make: ClassVar[Callable[..., Any]]

    def start(self, seed: int, arguments: Mapping[str, Any]) -> None:
        text = self.options.text
        self._renders = text == RENDER or (not text and self.library_id.startswith(_OPEN_RENDERINGS))
        if self._renders:
            arguments = {**arguments, "render_mode": "ansi"}
        env = type(self).make(**arguments)
        self.env = pettingzoo.utils.parallel_to_aec(env) if isinstance(env, pettingzoo.ParallelEnv) else env
        if self._renders and "ansi" not in self.env.metadata["render_modes"]:
            raise InputError("env.options.text: it has no rendering in text.")
        self.env.reset(seed=seed)
        if len(self.env.possible_agents) != self.seats:
            raise InputError(f"it is for {len(self.env.possible_agents)} players, and not for two.")
        self._infos: list[Mapping[str, Any]] = [{}, {}]
        self._go_on()

    def advance(self, action: int | str) -> Sequence[float]:
        self.env.step(action)
        rewards = [self.env.rewards.get(agent, 0) for agent in self.env.possible_agents]
        self._go_on()
        return rewards

    def _go_on(self) -> None:
        """As in PettingZoo's own loop, an agent that is done has a last look and leaves, and the other plays on."""
        while (seat := self.to_move()) is not None:
            observation, _, terminated, truncated, self._infos[seat] = self.env.last()
            self.see(seat, observation, self._renders)
            if not (terminated or truncated):
                self._mask = find_mask(self.env, observation, self._infos[seat])
                return
            self.env.step(None)

    def space(self) -> Any:
        return self.env.action_space(self.env.agent_selection)

    def mask(self) -> Any:
        return self._mask

    def to_move(self) -> int | None:
        return int(self.env.possible_agents.index(self.env.agent_selection)) if self.env.agents else None

    def observe(self, seat: int) -> str:
        agent = self.env.possible_agents[seat]
        if not self.library_id.startswith(_BOARDS):
            return f"I am {agent}.\n{self.story(seat)}"
        is_behind = self.to_move() == 1 - seat
        board = self.describe(self.env.observe(agent), self._renders) if is_behind else self.trails[seat][-1]
        return f"I am {agent}.\n{board}"

    def recap(self, seat: int) -> str:
        lines = [self.observe(seat), self.fact(seat)]
        if self.library_id.startswith(_BOARDS):
            moves = (f"{'I' if move.seat == seat else 'they'} {move.action}" for move in self.moves)
            lines.insert(0, f"Moves: {', '.join(moves)}.")
        return "\n".join(lines)

    def succeeded(self, seat: int) -> bool | None:
        if self.library_id.startswith("classic/hanabi"):  # Both play for one score, and only the best is a success.
            rules = self.env.unwrapped.hanabi_env.game_state.get_game()
            return bool(self.score(seat) >= rules.max_utility())
        if self.library_id.startswith("classic/"):
            return Environment.succeeded(self, seat)
        return bool(self._infos[seat]["is_success"]) if "is_success" in self._infos[seat] else None


@cache
def zoo_environment(name: str, module: ModuleType | None) -> type[Zoo]:
    """`name` is an id, or what makes the environment in the `module`. A bare id such as `rps_v2` is a classic's."""
    maker, library_id = getattr(module, name, None), name if module or "/" in name else f"classic/{name}"
    words = module.__name__.rpartition(".")[2] if module and name.endswith("env") and module.__spec__ else name
    title = re.sub(r"[-_]v\d.*", "", words.rpartition("/")[2])
    rules = f"The game is {title}, for two. Earn as much reward as you can."
    members = {"library_id": library_id, "title": f"{title}.", "rules": rules}
    make = maker or partial(pettingzoo.make, "aec", library_id)
    return type(re.sub(r"\W", "_", name), (Zoo,), members | {"make": make})
