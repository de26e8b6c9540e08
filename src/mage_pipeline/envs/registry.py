"""Environments and opponents by name."""

import inspect

from mage_pipeline.config import ChatConfig, OpponentConfig, parse
from mage_pipeline.envs.base import Environment, Opponent, Uniform
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.plugins import load_plugin

BUILT_IN = {
    "rps": "mage_pipeline.envs.rps:RockPaperScissors",
    "kuhn_poker": "mage_pipeline.envs.kuhn_poker:KuhnPoker",
    "tic_tac_toe": "mage_pipeline.envs.tic_tac_toe:TicTacToe",
}


def load_environment(name: str) -> tuple[type[Environment], str]:
    """The class that `env.name` names, and the digest of its file."""
    if ":" not in name and name.lower() not in BUILT_IN:
        raise InputError(f"no environment is called '{name}'. {suggest(name, BUILT_IN)}")
    game, digest = load_plugin(BUILT_IN.get(name.lower(), name))
    if not (isinstance(game, type) and issubclass(game, Environment)):
        raise InputError(f"{name} is not a subclass of mage_pipeline.envs.Environment.")
    missing = sorted(game.__abstractmethods__) + [text for text in ("rules", "title") if not hasattr(game, text)]
    if missing:
        raise InputError(f"{name} lacks {', '.join(missing)}.")
    return game, digest


def opponent_kinds(game: type[Environment]) -> dict[str, type[Opponent | ChatConfig] | Opponent]:
    return {"random": Uniform, "chat": ChatConfig, **game.opponents}


def build_opponent(game: type[Environment], config: OpponentConfig, at: str) -> Opponent | ChatConfig:
    """`at` is the entry's key in params.yaml, for error messages."""
    kinds, kind = opponent_kinds(game), config.kind or config.name
    found = kinds.get(kind, kinds.get(kind.lower()))
    if found is None:
        key = "kind" if config.kind else "name"
        raise InputError(f"{at}.{key}: this game has no opponent of kind '{kind}'. {suggest(kind, kinds)}")
    if inspect.isclass(found):
        return parse(found, config.options, f"{at}.options")
    return parse(type(found), found.model_dump() | config.options, f"{at}.options")
