"""What the pipeline assumes of a game, checked by playing it."""

import json
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from random import Random
from typing import Any

from mage_pipeline.envs import Environment, Family, Move, Opponent
from mage_pipeline.envs.base import ENDLESS, MOST_METRICS, read_metrics
from mage_pipeline.envs.composite import playing
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.guard import Guard
from mage_pipeline.envs.registry import random_player
from mage_pipeline.envs.seeds import episode_seed
from mage_pipeline.envs.tools import Call, describe, run_tool, tool_names, tools_of
from mage_pipeline.log import printable

_TRIED_ACTIONS, _EARLY_MOVES = 8, 20
_ODD_TEXTS = (
    "",
    " ",
    "\n",
    "-1",
    "0",
    "1e999",
    "9" * 5000,
    "2,3",
    "[1]",
    "None",
    "{}",
    "%s",
    "\x00",
    "\u00b2",
    "\U0001f3b2 \u00e9",
)


class Broken(Exception):
    pass


class CannotTell(Exception):
    pass


@dataclass(frozen=True)
class Case:
    game: Game
    opponent: str
    seed: int
    guard: Guard
    """The guard of the whole check. Its time limit starts anew with each move."""

    def start(self) -> Environment:
        self.guard.renew()
        return self.game.start(self.seed, self.opponent)

    def after(self, moves: list[Move]) -> Environment:
        game = self.start()
        for move in moves:
            self.guard.renew()
            game.step(move.action)
        self.guard.renew()
        return game

    def early_turns(self, game: Environment) -> Iterator[list[Move]]:
        return (moves for moves in self.walk(game) if game.to_move() is not None and len(moves) < _EARLY_MOVES)

    def walk(self, game: Environment) -> Iterator[list[Move]]:
        """The moves so far, in each state up to the end. The opponent meets random play, in either seat by turns."""
        rng, moves, seats = Random(self.seed), list[Move](), self.game.seats
        script, own_seat = self.game.opponents[self.opponent], seats[self.seed // 2 % len(seats)]
        turns = Counter[int]()
        while (seat := game.to_move()) is not None:
            self.guard.renew()
            yield moves
            self.guard.renew()
            if turns[seat] >= max(ENDLESS, self.game.config.max_turns or 0):
                return
            turns[seat] += 1
            _require(seat in range(game.seats), f"to_move() gave {seat!r}, which is no seat.")
            if seat != own_seat and isinstance(script, Opponent) and not isinstance(script, Family):
                action: str | None = playing(script, self.seed, 0).act(game, rng, [])
            elif game.legal_actions() or "random" in game.opponents:
                action = random_player(type(game)).act(game, rng, [])
            else:
                action = next(filter(None, map(game.read_action, _texts(rng, game))), None)
            if action is None:
                return
            _require(game.read_action(action) == action, f"the action {action!r} was played, and is not legal.")
            moves = [*moves, Move(seat, action)]
            game.step(action)
        yield moves


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise Broken(complaint)


def view(game: Environment) -> tuple[Any, ...]:
    seats = range(game.seats)
    is_over = game.to_move() is None
    endings = ((game.recap(seat), game.fact(seat), game.succeeded(seat), read_metrics(game, seat)) for seat in seats)
    shown = list(endings) if is_over else list(game.legal_actions())
    return game.to_move(), shown, [(game.observe(seat), game.anchor(seat), game.score(seat)) for seat in seats]


def _texts(rng: Random, game: Environment) -> list[str]:
    words = f"{game.rules} {' '.join(game.legal_actions())} 1 2 3".split()
    noise = ["".join(rng.choices(string.printable, k=rng.randint(1, 30))) for _ in range(8)]
    texts = [*_ODD_TEXTS, *noise, *(" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(8))]
    return rng.sample(texts, len(texts))


def same_seed_same_game(case: Case) -> None:
    alone = [view(game) for game in [case.start()] for _ in case.walk(game)]
    # In a batch, other games start and move in between.
    game, other = case.start(), replace(case, seed=case.seed + 2)
    beside, seen = other.walk(other.start()), []
    for _ in case.walk(game):
        next(beside, None)
        seen.append(view(game))
    _require(seen == alone, "the same seed and moves gave another game. Draw from Random(seed), and share no state.")


def replays_start_alike(case: Case) -> None:
    game = case.start()
    first = view(game)
    list(case.walk(game))
    _require(view(case.start()) == first, "a new game with the same seed started otherwise after one was played.")
    game.reset(case.seed)
    _require(view(game) == first, "reset() left something of the last episode behind.")


def listed_actions_are_legal(case: Case) -> None:
    game, rng = case.start(), Random(case.seed)
    for moves in case.walk(game):
        actions = list(game.legal_actions()) if game.to_move() is not None else []
        _require(len({*actions}) == len(actions), f"an action is listed twice in {actions}.")
        for action in actions:
            _require(
                game.read_action(action) == action, f"{action!r} is listed, but read_action() does not give it back."
            )
        if len(moves) < _EARLY_MOVES:
            for action in rng.sample(actions, min(len(actions), _TRIED_ACTIONS)):
                case.after(moves).step(action)


def episodes_end(case: Case) -> None:
    game, limit = case.start(), case.game.config.max_turns
    for moves in case.walk(game):
        if limit and not game.can_run_out and sum(move.seat == game.to_move() for move in moves) >= limit:
            raise Broken(
                f"legal play ran out of its {limit} turns, and would forfeit. Raise max_turns or leave it out. "
                "If the limit is a part of the task, set `can_run_out = True`."
            )
        tell = (game.recap, game.fact) if game.to_move() is None else (game.observe, game.recap_unfinished)
        for method in tell:
            _require(
                all(isinstance(method(seat), str) for seat in range(game.seats)), f"{method.__name__}() gave no text."
            )
    if limit and game.can_run_out:
        return
    if game.to_move() is not None and not (game.legal_actions() or "random" in game.opponents):
        raise CannotTell("random text did not finish an episode. Give the game a `random` opponent.")
    _require(game.to_move() is None, f"random play had not ended after {ENDLESS} turns.")


def rewards_are_finite(case: Case) -> None:
    game = case.start()
    for _ in case.walk(game):
        scores = [game.score(seat) for seat in range(game.seats)]
        _require(all(map(isfinite, scores)), f"the scores were {scores}.")
    if game.to_move() is None:
        count = max(len(read_metrics(game, seat)) for seat in range(game.seats))
        _require(count <= MOST_METRICS, f"metrics() gave {count} figures, and only {MOST_METRICS} would be shown.")


def random_text_never_crashes_it(case: Case) -> None:
    game, rng = case.start(), Random(case.seed)
    for moves in case.early_turns(game):
        for text in _texts(rng, game):
            case.guard.renew()
            if (action := game.read_action(text)) is not None:
                _require(isinstance(action, str), f"read_action({text!r:.80}) gave {action!r}.")
                (tried := case.after(moves)).step(action)
                view(tried)


def tools_answer_and_change_nothing(case: Case) -> None:
    game, rng = case.start(), Random(case.seed)
    for _ in case.early_turns(game):
        for name, function in (tools := tools_of(game)).items():
            schema, before = json.loads(describe(function))["function"], view(game)
            _require(schema["description"], f"the tool {name} has no docstring to tell the model what it does.")
            kinds = schema["parameters"].get("properties", {})
            for argument, kind in kinds.items():
                _require(bool(kind.keys() - {"title", "default"}), f"the argument {argument} of {name} has no type.")
            call = Call(name, json.dumps({argument: _example(kind, rng, game) for argument, kind in kinds.items()}))
            first, second = (run_tool(tools, call, game.tool_timeout).result for _ in range(2))
            case.guard.renew()
            _require(not first.startswith("Error: no result"), f"{name} took too long with {call.arguments:.200}.")
            _require(view(game) == before, f"{name} changed the game. A trial is replayed from its actions alone.")
            _require(first == second, f"{name} gave two results for {call.arguments:.200}.")


def _example(schema: dict[str, Any], rng: Random, game: Environment) -> Any:
    examples = {"string": rng.choice(_texts(rng, game)), "integer": rng.randint(0, 9), "number": rng.random()}
    examples |= {"boolean": True, "array": [], "object": {}}
    return rng.choice(schema["enum"]) if "enum" in schema else examples.get(schema.get("type", ""))


CHECKS: tuple[Callable[[Case], None], ...] = (
    same_seed_same_game,
    replays_start_alike,
    listed_actions_are_legal,
    episodes_end,
    rewards_are_finite,
    random_text_never_crashes_it,
)


def check_game(game: Game, opponents: Sequence[str], seeds: int) -> Iterator[tuple[str, str, str]]:
    """Yields each check's name, its status (`ok`, `FAILED` or `unknown`) and why. An opponent gets `seeds` games."""
    game.prepare_data()
    timeout = game.config.timeout
    for check in (*CHECKS, tools_answer_and_change_nothing) if tool_names(game.environment) else CHECKS:
        cases = (Case(game, name, episode_seed(n, 0), Guard(timeout)) for n in range(seeds) for name in opponents)
        outcomes = (_try(check, case) for case in cases)
        yield check.__name__.replace("_", " "), *next(filter(None, outcomes), ("ok", ""))


def _try(check: Callable[[Case], None], case: Case) -> tuple[str, str] | None:
    def run() -> tuple[str, str]:
        try:
            check(case)
        except (Broken, CannotTell) as error:
            return "FAILED" if isinstance(error, Broken) else "unknown", printable(str(error))
        return "ok", ""

    status, reason = case.guard.call(run) or ("FAILED", case.guard.traceback)
    return (status, f"Against {case.opponent}, with seed {case.seed}: {reason}") if reason else None
