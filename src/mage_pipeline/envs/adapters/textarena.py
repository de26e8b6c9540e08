"""Any TextArena game for one or two. TextArena itself judges the moves, and punishes invalid ones."""

import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any, ClassVar

import textarena
from pydantic import Field
from textarena.envs.registration import ENV_REGISTRY

from mage_pipeline import config
from mage_pipeline.config import validation
from mage_pipeline.envs.adapters import Draws
from mage_pipeline.envs.base import Environment, Family, Move, Opponent, verdict
from mage_pipeline.errors import InputError, suggest

_BRACKETED = re.compile(r"\[[^\[\]\n]+\]")
_BROKEN = {"Bandit": "it pays the regret of the chosen button, so the best one scores least"}
"""Games that run in TextArena 0.7 and give wrong results, each with its fault."""
_Message = tuple[int, str, Any]
"""A message's sender, text and kind."""


class Echo(Opponent):
    """TextArena lists no actions. This picks one of those in brackets in the game's newest message that has any."""

    def act(self, game: "Arena", rng: random.Random, earlier: Sequence[Sequence[Move]]) -> str:
        messages = game.messages(game.env.state.current_player_id)
        own = (
            text
            for sender, text, kind in reversed(messages)
            if sender == textarena.GAME_ID and kind.name != "GAME_ADMIN"
        )
        return rng.choice(next(filter(None, map(_BRACKETED.findall, own)), ["[pass]"]))


class Arena(Environment):
    class Options(config.Section):
        arguments: validation.LibraryOptions = Field(default_factory=dict)
        """Arguments for the game's constructor."""

    arena_id: ClassVar[str]
    rules = "The game explains its own rules, below. Write your move as it asks, with its square brackets."
    action_opener = "My move:"
    note_opener = "Note:"

    def __init__(self, options: Any = None) -> None:
        super().__init__(options)
        self.max_turns = _turn_limit(type(self), self.options.model_dump_json())

    def reset(self, seed: int) -> None:
        self._draws = Draws(seed)
        with self._draws.swapped_in():
            self.env: Any = textarena.make(self.arena_id, **self.options.arguments)
            self.env.reset(num_players=self.seats, seed=seed)

    def to_move(self) -> int | None:
        return None if self.env.state.done else int(self.env.state.current_player_id)

    def messages(self, seat: int) -> list[_Message]:
        """Some games pass a player's move with its arguments in the wrong order, which is put right here."""
        return [
            (sender, text, kind) if isinstance(text, str) else (text, kind, sender)
            for sender, text, kind in self.env.state.observations[seat]
        ]

    def observe(self, seat: int) -> str:
        return self._transcript(seat, self.messages(seat))

    def read_action(self, text: str) -> str | None:
        text = text.strip(" \t\n*_`\"'\u201c\u201d")
        # Its games would take the first of two moves, and crash on an endless number.
        return None if not text or re.search(r"\]\W*or\W*\[|\d{100}", text, re.IGNORECASE) else text

    def step(self, action: str) -> None:
        with self._draws.swapped_in():
            self.env.step(action)

    def score(self, seat: int) -> float:
        return float((self.env.state.rewards or {}).get(seat, 0))

    def succeeded(self, seat: int) -> bool:
        """A game for one also pays for getting part of the way."""
        return self.score(seat) >= 1 if self.seats == 1 else self.score(seat) > 0

    def recap(self, seat: int) -> str:
        # TextArena's closing reason stays out: it can give away a secret that the next episode replays.
        played = [message for message in self.messages(seat) if message[2].name != "PROMPT"]
        return f"{self._transcript(seat, played)}\n{self.fact(seat)}".strip()

    def fact(self, seat: int) -> str:
        opposed = self.seats == 2 and self.score(0) == -self.score(1)
        return verdict(self.score(seat)) if opposed else f"I scored {self.score(seat):.2g}."

    @staticmethod
    def _transcript(seat: int, messages: Sequence[_Message]) -> str:
        old_boards = [index for index, (_, _, kind) in enumerate(messages) if kind.name == "GAME_BOARD"][:-1]
        speakers = {textarena.GAME_ID: "", seat: "I: "}
        return "\n".join(
            speakers.get(sender, "They: ") + text
            for index, (sender, text, _) in enumerate(messages)
            if index not in old_boards
        )


@cache
def arena_environment(arena_id: str) -> type[Arena]:
    known = {key.lower(): key for key in ENV_REGISTRY}
    if arena_id.lower() not in known:
        hint = suggest(arena_id, ENV_REGISTRY, "An id looks like TicTacToe-v0.")
        raise InputError(f"TextArena has no game '{arena_id}'. {hint} For Gymnasium's, write gymnasium:{arena_id}.")
    arena_id = known[arena_id.lower()]
    title = arena_id.partition("-")[0]
    if title in _BROKEN:
        raise InputError(f"{arena_id} is broken in TextArena: {_BROKEN[title]}.")
    members = {"arena_id": arena_id, "title": f"{title}.", "seats": _count_seats(arena_id)}
    if members["seats"] == 2:
        members |= {"forfeit_reward": -1.0, "opponents": {"random": Echo}}
    else:
        members |= {"redeal": False, "train_pool": [config.OpponentConfig(name="tasks")]}
        members["opponents"] = {"random": Echo, "tasks": Family}
    return type(re.sub(r"\W", "_", arena_id), (Arena,), members)


def _count_seats(arena_id: str) -> int:
    refusals = []
    for seats in (2, 1):
        with _starting(arena_id):
            env = textarena.make(arena_id)
            try:
                env.reset(num_players=seats, seed=0)
            except (AssertionError, ValueError) as refusal:  # That is how a game refuses a number of players.
                refusals.append(refusal)
            else:
                return seats
    raise InputError(f"{arena_id} does not start with one or two players: {refusals[0]!s:.300}")


@cache
def _turn_limit(game: type[Arena], options: str) -> int | None:
    """Twice the game's own limit under these options, since TextArena does not count an invalid move."""
    arguments = game.Options.model_validate_json(options).arguments
    with _starting(game.arena_id):
        env = textarena.make(game.arena_id, **arguments)
        env.reset(num_players=game.seats, seed=0)
    return 2 * int(env.state.max_turns) if env.state.max_turns else None


@contextmanager
def _starting(arena_id: str) -> Iterator[None]:
    """Wraps a test start of a game, which seeds the global generator, may print, and may fail."""
    try:
        with redirect_stdout(sys.stderr), Draws(0).swapped_in():
            yield
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).replace('*', '').split()):.300}"
        if isinstance(error, SyntaxError) and "f-string" in reason:
            reason += ". Its code needs Python 3.12 or newer."
        raise InputError(f"TextArena cannot start {arena_id}: {reason}") from None
