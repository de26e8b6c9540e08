"""What there is to play, for `mage-pipeline envs`."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from mage_pipeline.config import Section
from mage_pipeline.envs.registry import load_environment, opponent_kinds


def describe_game(name: str) -> dict[str, Any]:
    game, _ = load_environment(name)
    kinds = opponent_kinds(game)
    return {
        "name": name,
        "seats": game.seats,
        "options": _defaults(game.Options),
        "train": [each.name for each in game.train_pool],
        "heldout": [each.name for each in game.heldout_pool],
        "kinds": {
            kind: _defaults(found) if isinstance(found, type) else found.model_dump(mode="json")
            for kind, found in kinds.items()
        },
    }


def as_text(games: Sequence[dict[str, Any]], spiel: Sequence[str] | None) -> str:
    """With `spiel`, an overview. Without, each opponent's options too."""
    lines = []
    for game in games:
        lines.append(f"{game['name']}, for {('one', 'two')[game['seats'] - 1]}")
        lines += [
            _wrap(f"{label:10}{', '.join(names) or 'none'}")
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
        lines.append("`mage-pipeline envs NAME` describes any of them, with its opponents' options.")
    return "\n".join(lines).rstrip()


def _spelled(options: dict[str, Any]) -> list[str]:
    return [f"{name}={json.dumps(value, default=str)}" for name, value in options.items()]


def _wrap(line: str, indent: int = 12) -> str:
    return textwrap.fill(line, 110, initial_indent="  ", subsequent_indent=" " * indent)


def _defaults(section: type[Section]) -> dict[str, Any]:
    fields = section.model_fields.items()
    return {
        name: "required" if each.is_required() else each.get_default(call_default_factory=True) for name, each in fields
    }
