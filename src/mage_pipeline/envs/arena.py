"""Any TextArena game for one or two. TextArena itself judges the moves, and punishes invalid ones."""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar

import textarena
from pydantic import Field
from textarena.envs.registration import ENV_REGISTRY

from mage_pipeline import config, validation
from mage_pipeline.envs.base import Environment, Family, Move, Opponent, verdict
from mage_pipeline.errors import InputError, suggest

_BRACKETED = re.compile(r"\[[^\[\]\n]+\]")


class Echo(Opponent):
    """TextArena lists no actions. This picks one of those in brackets in the game's newest message that has any."""

    def act(self, game: "Arena", rng: random.Random, earlier: Sequence[Sequence[Move]]) -> str:
        messages = game.env.state.observations[game.to_move()]
        own = (
            text
            for sender, text, kind in reversed(messages)
            if sender == textarena.GAME_ID and kind.name != "GAME_ADMIN"
        )
        return rng.choice(next(filter(None, map(_BRACKETED.findall, own)), ["[pass]"]))


class Arena(Environment):
    class Options(config.Section):
        arguments: validation.Options = Field(default_factory=dict)
        """For the game's constructor."""

    arena_id: ClassVar[str]
    rules = "The game explains its own rules, below. Write your move as it asks, with its square brackets."
    action_opener = "My move:"
    note_opener = "Note:"

    def reset(self, seed: int) -> None:
        self._draws = random.Random(seed).getstate()
        with self._own_draws():
            self.env: Any = textarena.make(self.arena_id, **self.options.arguments)
            self.env.reset(num_players=self.seats, seed=seed)

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Its games all draw from the global generator, so games in a batch would disturb each other."""
        others = random.getstate()
        random.setstate(self._draws)
        try:
            yield
        finally:
            self._draws = random.getstate()
            random.setstate(others)

    def to_move(self) -> int | None:
        return None if self.env.state.done else int(self.env.state.current_player_id)

    def observe(self, seat: int) -> str:
        return self._transcript(seat, self.env.state.observations[seat])

    def read_action(self, text: str) -> str | None:
        text = text.strip(" \t\n*_`\"'\u201c\u201d")
        # Its games would take the first of two moves, and crash on an endless number.
        return None if not text or re.search(r"\]\W*or\W*\[|\d{100}", text, re.IGNORECASE) else text

    def step(self, action: str) -> None:
        with self._own_draws():
            self.env.step(action)

    def score(self, seat: int) -> float:
        return float((self.env.state.rewards or {}).get(seat, 0))

    def succeeded(self, seat: int) -> bool:
        """A game for one also pays for getting part of the way."""
        return self.score(seat) >= 1 if self.seats == 1 else self.score(seat) > 0

    def recap(self, seat: int) -> str:
        # TextArena's closing reason stays out: it can give away a secret that the next episode replays.
        played = [each for each in self.env.state.observations[seat] if each[2].name != "PROMPT"]
        return f"{self._transcript(seat, played)}\n{self.fact(seat)}".strip()

    def fact(self, seat: int) -> str:
        return verdict(self.score(seat)) if self.seats == 2 else f"I scored {self.score(seat):.2g}."

    @staticmethod
    def _transcript(seat: int, messages: Sequence[tuple[int, str, Any]]) -> str:
        old_boards = [index for index, (_, _, kind) in enumerate(messages) if kind.name == "GAME_BOARD"][:-1]
        speakers = {textarena.GAME_ID: "", seat: "I: "}
        return "\n".join(
            speakers.get(sender, "They: ") + text
            for index, (sender, text, _) in enumerate(messages)
            if index not in old_boards
        )


@cache
def arena_environment(arena_id: str) -> type[Arena]:
    known = {each.lower(): each for each in ENV_REGISTRY}
    if arena_id.lower() not in known:
        raise InputError(
            f"TextArena has no game '{arena_id}'. {suggest(arena_id, ENV_REGISTRY, 'An id looks like TicTacToe-v0.')}"
        )
    arena_id = known[arena_id.lower()]
    name = re.sub(r"\W", "_", arena_id)
    for seats in (2, 1):
        members = {"arena_id": arena_id, "title": f"{arena_id.partition('-')[0]}.", "seats": seats}
        game: type[Arena] = type(name, (Arena,), members | {"opponents": {"random": Echo}})
        with suppress(AssertionError, ValueError):  # That is how a game refuses a number of players.
            _start(sample := game())
            game.max_turns = 2 * (sample.env.state.max_turns or 25)
            if seats == 2:
                game.forfeit_reward = -1.0
            else:
                game.redeal, game.train_pool = False, [config.OpponentConfig(name="tasks")]
                game.opponents = {**game.opponents, "tasks": Family}
            return game
    raise InputError(f"{arena_id} does not start with one or two players.")


def _start(game: Arena) -> None:
    try:
        game.reset(0)
    except (ImportError, LookupError, OSError) as error:
        raise InputError(f"TextArena cannot start {game.arena_id}: {' '.join(str(error).split()):.300}") from None
