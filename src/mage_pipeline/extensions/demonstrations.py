"""Trials to imitate, as JSON Lines. A line holds only moves, so it serves any prompt, style and kind of memory."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, model_validator

from mage_pipeline.config import Section
from mage_pipeline.config.sections import WarmupConfig
from mage_pipeline.config.validation import Name, parse
from mage_pipeline.core.imitation import Student, collect_examples
from mage_pipeline.core.players import ModelPlayer
from mage_pipeline.core.types import Decision, Episode, Matchup, Player, Step, Trial, Turn
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.registry import full_name
from mage_pipeline.envs.seeds import world_seed
from mage_pipeline.errors import InputError, blaming
from mage_pipeline.extensions.tools import offer_tools
from mage_pipeline.storage.files import read_text, write_text

MAX_BYTES = 16 << 20


class ShownEpisode(Section):
    moves: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = Field(min_length=1)
    """The moves of both players, in the order in which the game asks for them."""
    note: str | None = None
    """The note to write after this episode."""

    @model_validator(mode="before")
    @classmethod
    def _from_moves(cls, data: Any) -> Any:
        return {"moves": data} if isinstance(data, list) else data


class Demonstration(Section):
    game: Name | None = None
    options: dict[str, Any] | None = None
    opponent: Name | None = None
    seat: NonNegativeInt = 0
    """The seat whose moves are taught."""
    seed: int = 0
    """It deals the cards as `play --record --seed` does."""
    redeal: bool | None = None
    episodes: tuple[ShownEpisode, ...] = Field(min_length=1)


def read_demonstrations(path: Path, game: Game) -> dict[int, Demonstration]:
    """The file's demonstrations, by the number of their line."""
    found = {}
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):
        if line.strip():
            with blaming(f"{path}, line {number}"):
                found[number] = _check(parse(Demonstration, _decode(line)), game)
    return found


def add_demonstration(path: Path, demonstration: Demonstration) -> None:
    """The file is replaced and not appended to, since DVC may have linked it to its cache."""
    earlier = read_text(path).rstrip() if path.exists() else ""
    write_text(path, f"{earlier}\n{demonstration.model_dump_json(exclude_none=True)}\n".lstrip())


def replay(shown: Demonstration, game: Game, model: ModelPlayer, warmup: WarmupConfig) -> Sequence[Step]:
    """The examples in one demonstration. The game is played again with its moves, which must all be legal."""
    game = game if shown.redeal is None else replace(game, redeal=shown.redeal)
    opponent, seed = shown.opponent or next(iter(game.opponents)), world_seed(shown.seed, evaluation=False)
    script = _Replay(shown)
    student = Student(model, script, script, warmup.thoughts)
    trial = Trial(Matchup(0, 0, "train", opponent, shown.seat, seed, 0), game, offer_tools(student, game), script)

    def known(episode: Episode) -> str:
        return shown.episodes[episode.episode].note or (episode.fact if warmup.facts is True else "")

    collect_examples([trial], len(shown.episodes), student, known if model.spec.writes_free_notes else None)
    if student.left_out:
        raise InputError(
            f"{len(student.left_out)} of its moves and notes cannot be taught, since {student.left_out[0]}"
        )
    for number, moves in enumerate(script.moves, 1):
        if (move := next(moves, None)) is not None:
            raise InputError(f"episode {number} is over before the move {move!r:.80}.")
    return trial.agent.steps


class _Replay(Player):
    """Makes a demonstration's moves, in both seats."""

    def __init__(self, shown: Demonstration) -> None:
        self.moves = [iter(episode.moves) for episode in shown.episodes]

    def act(self, turns: Sequence[Turn]) -> Iterator[Decision]:
        for turn in turns:
            number, listed = turn.situation.episode + 1, " | ".join(turn.situation.actions)
            if (move := next(self.moves[number - 1], None)) is None:
                raise InputError(f"episode {number} has too few moves. It needs those of both players, to the end.")
            if (action := turn.read_action(move)) is None:
                legal = f": {listed:.200}" if listed else ""
                raise InputError(f"in episode {number}, {move!r:.80} is not a legal move{legal}.")
            yield Decision(action)


def _decode(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"each line should be one whole JSON object: {getattr(error, 'msg', error)}.") from None
    if not isinstance(value, dict):
        raise InputError('each line should be one JSON object, such as {"episodes": [["paper", "rock"]]}.')
    return value


def _check(shown: Demonstration, game: Game) -> Demonstration:
    if shown.game and full_name(shown.game) != full_name(game.config.name):
        raise InputError(f"game: it is of {shown.game}, and env.name is {game.config.name}.")
    if shown.options is not None and parse(game.environment.Options, shown.options, "options") != game.options:
        raise InputError(f"options: they differ from env.options, which are {json.dumps(game.config.options)}.")
    if shown.seat >= game.environment.seats:
        raise InputError(f"seat: this game has no seat {shown.seat}. Seats count from 0.")
    if shown.opponent and game.environment.seats == 1:
        game.opponent(shown.opponent, "opponent")
    return shown
