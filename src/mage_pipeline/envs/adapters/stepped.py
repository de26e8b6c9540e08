"""What the environments of Gymnasium, GEM and PettingZoo share: their options, their text and their records."""

import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from itertools import accumulate, islice, takewhile
from random import Random
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces
from pydantic import Field, field_validator

from mage_pipeline import config
from mage_pipeline.config import validation
from mage_pipeline.config.plugins import load_plugin
from mage_pipeline.envs.adapters import Draws
from mage_pipeline.envs.base import Environment, Move, Opponent
from mage_pipeline.errors import InputError

RENDER, OBSERVATION = "render", "observation"
_TRIED_EPISODES, _TRIED_TURNS = 4, 1000
_MOST_CHARACTERS = 1500
"""Of a longer episode, the newest turns are told. A record that fits no prompt would be lost whole."""


class Sampler(Opponent):
    """Random play: any legal action, or where actions are free text, one that the environment makes up."""

    def act(self, game: "Stepped", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        return rng.choice(game.legal_actions() or [game.sample_text(rng.getrandbits(32))])


class _Findings(NamedTuple):
    worst_score: float = 0.0
    max_turns: int | None = None
    has_success: bool = False


class Stepped(Environment):
    class Options(config.Section):
        arguments: validation.LibraryOptions = Field(default_factory=dict)
        """Arguments for the library's `make`."""
        draw: validation.Name | None = None
        """A function of the episode's seed that gives more arguments, such as a map."""
        text: validation.Name | None = None
        """`render`, `observation`, or a function of the environment and an observation."""
        actions: tuple[validation.Name, ...] = ()
        """The names of the actions. By default, their numbers."""

        @field_validator("actions")
        @classmethod
        def _check_actions(cls, names: tuple[str, ...]) -> tuple[str, ...]:
            if len({*names}) < len(names):
                raise ValueError("should name no two actions alike.")
            return names

    library_id: ClassVar[str]
    can_run_out = truncates = True
    note_opener = "Note:"
    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {"random": Sampler}
    _functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    """The user's functions, as they were when a params file last named them."""

    def __init__(self, options: Any = None, findings: _Findings | None = None) -> None:
        super().__init__(options)
        findings = findings or _try_out(type(self), self.options.model_dump_json())
        self._worst_score, self.max_turns, self.has_success = findings

    def digest_data(self) -> str | None:
        """It loads the user's functions anew, so that an edit counts."""
        named, digests = {self.options.draw, self.options.text} - {None, RENDER, OBSERVATION}, []
        for name in sorted(named):
            self._functions[name], digest = load_plugin(name)
            digests.append(digest)
        return " ".join(digests) or None

    @abstractmethod
    def start(self, seed: int, arguments: Mapping[str, Any]) -> None:
        """Make and reset `env`."""

    @abstractmethod
    def advance(self, action: int | str) -> Sequence[float]:
        """Step the environment, and give each seat's reward."""

    @abstractmethod
    def space(self) -> Any:
        """The action space of the seat to move. None stands for any text."""

    @abstractmethod
    def mask(self) -> Any:
        """Which of its actions are legal, or None if all are."""

    @abstractmethod
    def succeeded(self, seat: int) -> bool | None:
        """Whether the seat has succeeded by the rule of the game's authors, or None if that rule is not known."""

    def sample_text(self, seed: int) -> str:
        self.space().seed(seed)
        return str(self.space().sample()).strip() or "pass"

    def reset(self, seed: int) -> None:
        self.env: Any = None
        self.scores, self.moves, self.draws = [0.0] * self.seats, list[Move](), Draws(seed)
        self.trails: list[list[str]] = [[] for _ in range(self.seats)]
        """What each seat has seen and played, in order."""
        with self.draws.swapped_in():
            drawn = self._function(self.options.draw)(seed) if self.options.draw else {}
            self.start(seed % 2**31, self.options.arguments | drawn)

    def describe(self, observation: Any, renders: bool) -> str:
        if renders:
            return without_colours(self.env.render())
        if self.options.text in (None, OBSERVATION):
            return in_words(observation)
        return str(self._function(self.options.text)(self.env, observation))

    def see(self, seat: int, observation: Any, renders: bool) -> None:
        self.trails[seat].append(self.describe(observation, renders).strip("\n"))
        self._converses = isinstance(observation, str) and not renders

    def story(self, seat: int) -> str:
        """The seat's episode so far. A conversation is never cut, since its start holds the rules."""
        trail = self.trails[seat]
        lengths = accumulate(len(line) + 1 for line in islice(reversed(trail), 1, None))
        kept = 1 + len([*takewhile(lambda length: self._converses or length <= _MOST_CHARACTERS, lengths)])
        return "\n".join(["(Earlier turns are left out.)", *trail[-kept:]] if kept < len(trail) else trail)

    def legal_actions(self) -> Sequence[str]:
        if (space := self.space()) is None or isinstance(space, spaces.Text):
            return ()
        names, mask = self._names(space), self.mask()
        return names if mask is None else [names[index] for index in np.flatnonzero(mask).tolist()]

    def step(self, action: str) -> None:
        space = self.space()
        self.moves.append(Move(seat := self.to_move() or 0, action))
        self.trails[seat].append(f"I: {action}")
        chosen = int(space.start) + self._names(space).index(action) if isinstance(space, spaces.Discrete) else action
        with self.draws.swapped_in():
            self.scores = [score + float(paid) for score, paid in zip(self.scores, self.advance(chosen), strict=True)]

    def score(self, seat: int) -> float:
        return self.scores[seat]

    @property
    def forfeit_reward(self) -> float:  # type: ignore[override]
        """A forfeit loses as much as random play's worst, or stalling would pay where moves cost. Gains are kept."""
        return min(0.0, self._worst_score - min(0.0, self.scores[self.to_move() or 0]))

    def recap(self, seat: int) -> str:
        return f"{self.story(seat)}\n{self.fact(seat)}"

    def recap_unfinished(self, seat: int) -> str:
        return f"{self.recap(seat)} {'I' if self.to_move() == seat else 'They'} ran out of turns."

    def fact(self, seat: int) -> str:
        return f"I scored {self.score(seat):.3g}."

    def _function(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            self._functions[name] = load_plugin(name).value
        return self._functions[name]

    def _names(self, space: Any) -> Sequence[str]:
        if not isinstance(space, spaces.Discrete):
            raise InputError(f"its actions are {space!s:.100}, and only discrete ones and text can be played.")
        if len(self.options.actions) not in (0, space.n):
            raise InputError(f"env.options.actions: it has {space.n} actions, and each needs a name.")
        return self.options.actions or _numbers(int(space.start), int(space.n))


@cache
def _numbers(start: int, count: int) -> tuple[str, ...]:
    return tuple(map(str, range(start, start + count)))


@cache
def _try_out(game: type[Stepped], options: str) -> _Findings:
    """Play a few episodes at random, and refuse an environment that cannot be played in text."""
    episode, worst = game(game.Options.model_validate_json(options), _Findings()), 0.0
    has_success = False
    try:
        with redirect_stdout(sys.stderr):
            for seed in range(_TRIED_EPISODES):
                episode.reset(2 * seed)
                rng = Random(seed)
                while (seat := episode.to_move()) is not None and len(episode.moves) < _TRIED_TURNS:
                    episode.observe(seat)
                    episode.step(Sampler().act(episode, rng, ()))
                worst = min(worst, *episode.scores)
                has_success |= episode.succeeded(0) is not None
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"env.name: {game.library_id} cannot be played: {' '.join(reason.split()):.400}") from None
    return _Findings(worst, getattr(getattr(episode.env, "spec", None), "max_episode_steps", None), has_success)


MOST_NUMBERS = 1024
_COLOURS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white", "red")
"""By the last digit of a terminal's code. Gymnasium calls 8 crimson."""


def without_colours(rendering: str) -> str:
    """A colour often marks the player or the goal, so it becomes a word, as in `[red F]`."""
    opened = re.sub(r"\x1b\[[34]([0-8])(;\d+)*m", lambda code: f"[{_COLOURS[int(code[1])]} ", rendering)
    return re.sub(r"\x1b\[[\d;]*m", "", opened.replace("\x1b[0m", "]")).strip("\n")


def in_words(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    if isinstance(observation, Mapping):
        shown = {key: in_words(value) for key, value in observation.items() if key != "action_mask"}
        return "\n".join(text if len(shown) == 1 else f"{key}: {text}" for key, text in shown.items())
    if isinstance(observation, tuple):
        return ", ".join(map(in_words, observation))
    array = np.asarray(observation)
    if array.dtype.kind not in "biuf" or array.size > MOST_NUMBERS:
        kind = f"{array.size:,} numbers" if array.dtype.kind in "biuf" else f"a {type(observation).__name__}"
        raise InputError(
            f"an observation is {kind}, and at most {MOST_NUMBERS:,} numbers are put into text. "
            "Name a function that describes it in env.options.text."
        )
    if array.size > 8 and np.isin(array, (0, 1)).all():
        return "Ones at " + (" ".join(",".join(map(str, place)) for place in np.argwhere(array)) or "no place")
    return " ".join(f"{number:.10g}" for number in array.astype(float).round(3).ravel())


def find_mask(env: Any, observation: Any, info: Mapping[str, Any]) -> Any:
    """The action mask: in the observation, in the info, or from the method that Stable-Baselines3 asks for."""
    mask = (observation if isinstance(observation, Mapping) else {}).get("action_mask", info.get("action_mask"))
    while mask is None and env is not None:
        mask = env.action_masks() if hasattr(env, "action_masks") else None
        env = getattr(env, "env", None)  # What a wrapper wraps.
    return mask
