"""Commands that list the games and check one."""

import json
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from mage_pipeline.cli.options import PARAMS, AsJson, Params, load_with
from mage_pipeline.config import Section
from mage_pipeline.envs.registry import BUILT_IN, installed_games, load_environment, opponent_kinds
from mage_pipeline.errors import exit_on_error, listing

_IN_OVERVIEW = 16
"""The most names that the overview lists in one place."""


def envs(
    name: Annotated[str | None, typer.Argument(help="One game, to see its opponents' options.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the environments, their opponents and their options."""
    with exit_on_error(), redirect_stdout(sys.stderr):
        from mage_pipeline.envs.adapters.openspiel import spiel_names

        games = [_describe_game(game_name) for game_name in ([name] if name else {**BUILT_IN, **installed_games()})]
    if as_json:
        print(json.dumps({"games": games, "openspiel": spiel_names()}, indent=2, default=str))
    else:
        print(_as_text(games, None if name else spiel_names()))


def check_env(
    name: Annotated[str | None, typer.Argument(help="As env.name, or a label. By default, the file's games.")] = None,
    params: Params = PARAMS,
    seeds: Annotated[int, typer.Option(min=1, help="Episodes for each check and opponent.")] = 10,
) -> None:
    """Play a game, and check what the pipeline assumes of it."""
    with exit_on_error():
        from mage_pipeline.envs.conformance import check_game

        experiment, statuses = load_with(params, name), []
        for setup in experiment.games:
            opponents = [entry.name for split in ("train", "heldout") for entry in setup.pool(split)]
            for check_name, status, reason in check_game(setup.game, opponents, seeds):
                title = f"{setup.label}: {check_name}" if setup.label and not name else check_name
                print(f"{status:8}{title}" + (f"\n{textwrap.indent(reason, ' ' * 8)}" if reason else ""))
                statuses.append(status)
    raise typer.Exit(int("FAILED" in statuses))


def _describe_game(name: str) -> dict[str, Any]:
    game, _ = load_environment(name)
    kinds = opponent_kinds(game)
    return {
        "name": name,
        "seats": game.seats,
        "options": _defaults(game.Options),
        "train": [entry.name for entry in game.train_pool],
        "heldout": [entry.name for entry in game.heldout_pool],
        "kinds": {
            kind: _defaults(found) if isinstance(found, type) else found.model_dump(mode="json")
            for kind, found in kinds.items()
        },
    }


def _as_text(games: Sequence[dict[str, Any]], spiel: Sequence[str] | None) -> str:
    """The games in words: an overview if OpenSpiel's names are given, and otherwise with each opponent's options."""
    lines = []
    for game in games:
        lines.append(f"{game['name']}, for {('one', 'two')[game['seats'] - 1]}")
        lines += [
            _wrap(f"{label:10}{listing([*names], len(names) if spiel is None else _IN_OVERVIEW) or 'none'}")
            for label, names in (
                ("options", _spelled(game["options"])),
                ("training", game["train"]),
                ("held out", game["heldout"]),
                ("kinds", game["kinds"]),
            )
        ]
        if spiel is None:
            lines += [
                _wrap(f"  {kind}: {', '.join(_spelled(options))}") for kind, options in game["kinds"].items() if options
            ]
        lines.append("")
    if spiel is not None:
        lines += ["OpenSpiel's games, by name", _wrap(", ".join(spiel), 2), ""]
        lines.append("Also TextArena's games by id, such as TicTacToe-v0, and your own as file.py:Class.")
        lines.append("Other libraries' are named as gymnasium:FrozenLake-v1, pettingzoo:tictactoe_v3 or gem:ID.")
        lines.append("`mage-pipeline envs NAME` describes any of them, with its opponents' options.")
    return "\n".join(lines).rstrip()


def _spelled(options: dict[str, Any]) -> list[str]:
    return [f"{name}={json.dumps(value, default=str)}" for name, value in options.items()]


def _wrap(line: str, indent: int = 12) -> str:
    return textwrap.fill(line, 110, initial_indent="  ", subsequent_indent=" " * indent)


def _defaults(section: type[Section]) -> dict[str, Any]:
    fields = section.model_fields.items()
    return {
        name: "required" if field.is_required() else field.get_default(call_default_factory=True)
        for name, field in fields
    }
