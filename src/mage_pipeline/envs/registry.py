"""Environments and opponents by name."""

import re
from importlib.metadata import entry_points, version

from mage_pipeline.config import ChatConfig, OpponentConfig
from mage_pipeline.envs.base import Environment, Opponent, Uniform
from mage_pipeline.envs.composite import Drawn, Strategy, Switching, has_range
from mage_pipeline.errors import InputError, require_extra, suggest
from mage_pipeline.plugins import load_plugin
from mage_pipeline.validation import parse

BUILT_IN = {
    "rps": "mage_pipeline.envs.rps:RockPaperScissors",
    "doors": "mage_pipeline.envs.doors:Doors",
    "kuhn_poker": "mage_pipeline.envs.kuhn_poker:KuhnPoker",
    "tic_tac_toe": "mage_pipeline.envs.tic_tac_toe:TicTacToe",
    "sokoban": "mage_pipeline.envs.sokoban:Sokoban",
    "minesweeper": "mage_pipeline.envs.minesweeper:Minesweeper",
    "alfworld": "mage_pipeline.envs.alfworld.game:AlfWorld",
    "webshop": "mage_pipeline.envs.webshop.game:WebShop",
}


def installed_games() -> dict[str, str]:
    """Those that other packages offer, by entry point."""
    return {each.name.lower(): each.value for each in entry_points(group="mage_pipeline.envs")}


def load_environment(name: str) -> tuple[type[Environment], str]:
    """The class that `env.name` names, and the digest of its file or library."""
    library, _, rest = name.partition(":")
    if library.lower() == "textarena" or (not rest and re.search(r"-v\d", name, re.IGNORECASE)):
        require_extra("textarena", "textarena")
        from mage_pipeline.envs.arena import arena_environment

        return arena_environment(rest or name), f"textarena {version('textarena')}"
    if library.lower() == "openspiel":
        return _load_spiel(rest)
    reference = name if rest else BUILT_IN.get(name.lower()) or installed_games().get(name.lower())
    if reference is None:
        return _load_spiel(name)
    game, digest = load_plugin(reference)
    if not (isinstance(game, type) and issubclass(game, Environment)):
        raise InputError(f"{name} is not a subclass of mage_pipeline.envs.Environment.")
    missing = sorted(game.__abstractmethods__) + [text for text in ("rules", "title") if not hasattr(game, text)]
    if missing:
        raise InputError(f"{name} lacks {', '.join(missing)}.")
    if game.seats not in (1, 2):
        raise InputError(f"{name} has {game.seats} seats, not 1 or 2.")
    return game, digest


def _load_spiel(name: str) -> tuple[type[Environment], str]:
    from mage_pipeline.envs.any_spiel import spiel_environment, spiel_names

    short, bracket, parameters = name.partition("(")
    if short.lower() not in spiel_names():
        hint = suggest(
            short, [*BUILT_IN, *installed_games(), *spiel_names()], otherwise="`mage-pipeline envs` lists them."
        )
        raise InputError(f"no environment is called '{name}'. {hint}")
    return spiel_environment(short.lower() + bracket + parameters), f"openspiel {version('open-spiel')}"


def opponent_kinds(game: type[Environment]) -> dict[str, type[Opponent | ChatConfig] | Opponent]:
    kinds: dict[str, type[Opponent | ChatConfig] | Opponent] = {"random": Uniform, "chat": ChatConfig}
    return {**kinds, **({"switching": Switching} if game.seats == 2 else {}), **game.opponents}


def build_opponent(game: type[Environment], config: OpponentConfig, at: str) -> Opponent | ChatConfig:
    """`at` is the entry's key in params.yaml, for error messages."""
    kinds, kind = opponent_kinds(game), config.kind or config.name
    found = kinds.get(kind, kinds.get(kind.lower()))
    if found is None:
        key = "kind" if config.kind else "name"
        raise InputError(f"{at}.{key}: this game has no opponent of kind '{kind}'. {suggest(kind, kinds)}")
    model, options = (
        (found, config.options) if isinstance(found, type) else (type(found), found.model_dump() | config.options)
    )
    at = f"{at}.options"
    if issubclass(model, Switching):
        return parse(model, options, at).seat(lambda strategy, key: _build_script(game, strategy, f"{at}.{key}"))
    if issubclass(model, Opponent) and has_range(options):
        return Drawn.checked(model, options, at)
    return parse(model, options, at)


def _build_script(game: type[Environment], strategy: Strategy, at: str) -> Opponent:
    script = build_opponent(game, OpponentConfig(name=strategy.kind, **strategy.model_dump()), at)
    if isinstance(script, ChatConfig):
        raise InputError(f"{at}: only scripted players can switch.")
    return script


def random_player(game: type[Environment]) -> Opponent:
    found = game.opponents.get("random", Uniform)
    return found() if isinstance(found, type) else found
