"""Environments and opponents by name."""

import os
import re
import warnings
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from mage_pipeline.config import OpponentConfig
from mage_pipeline.config.installation import how_to_install, require_extra
from mage_pipeline.config.plugins import load_module, load_plugin
from mage_pipeline.config.sections import AgentConfig, ChatConfig, FrozenModel
from mage_pipeline.config.validation import parse
from mage_pipeline.envs.base import Environment, Opponent, Uniform
from mage_pipeline.envs.composite import Drawn, Strategy, Switching, has_range
from mage_pipeline.errors import InputError, suggest

BUILT_IN = {
    "rps": "mage_pipeline.envs.games.rps:RockPaperScissors",
    "roshambo": "mage_pipeline.envs.games.roshambo:Roshambo",
    "prisoners_dilemma": "mage_pipeline.envs.games.dilemma:PrisonersDilemma",
    "matrix_game": "mage_pipeline.envs.games.matrix:MatrixGame",
    "doors": "mage_pipeline.envs.games.doors:Doors",
    "kuhn_poker": "mage_pipeline.envs.games.kuhn_poker:KuhnPoker",
    "tic_tac_toe": "mage_pipeline.envs.games.tic_tac_toe:TicTacToe",
    "sokoban": "mage_pipeline.envs.games.sokoban:Sokoban",
    "minesweeper": "mage_pipeline.envs.games.minesweeper:Minesweeper",
    "alfworld": "mage_pipeline.envs.games.alfworld:AlfWorld",
    "webshop": "mage_pipeline.envs.games.webshop:WebShop",
}


_STEPPED = ("gymnasium", "pettingzoo", "gem")


def installed_games() -> dict[str, str]:
    """The games that other packages offer by entry point."""
    return {point.name.lower(): point.value for point in entry_points(group="mage_pipeline.envs")}


def full_name(name: str) -> str:
    """One spelling of `env.name` for each game: a short name of ours or of a package, or else one with a colon."""
    library, _, rest = name.partition(":")
    if not rest and (name.lower() in BUILT_IN or name.lower() in installed_games()):
        return name.lower()
    if not rest:
        library, rest = "textarena" if re.search(r"-v\d", name, re.IGNORECASE) else "openspiel", name
    if library.lower() in ("textarena", "openspiel"):
        short, bracket, parameters = rest.partition("(")
        return f"{library.lower()}:{short.lower()}{bracket}{parameters}"
    if library.lower() in _STEPPED:
        return f"{library.lower()}:{rest}"
    where, _, attribute = name.rpartition(":")
    return f"{Path(os.path.relpath(where)).as_posix()}:{attribute}" if where.endswith(".py") else name


def load_environment(name: str) -> tuple[type[Environment], str]:
    """The class that `env.name` names, and the digest of its code or library."""
    library, _, rest = full_name(name).partition(":")
    if library in ("textarena", "openspiel"):
        return (_load_arena if library == "textarena" else _load_spiel)(re.sub(f"(?i)^{library}:", "", name))
    if library in _STEPPED:
        return _load_stepped(library, rest)
    reference = name if rest else BUILT_IN.get(library) or installed_games()[library]
    game, digest = load_plugin(reference)
    if not (isinstance(game, type) and issubclass(game, Environment)):
        raise InputError(f"{name} is not a subclass of mage_pipeline.envs.Environment.")
    missing = sorted(game.__abstractmethods__) + [text for text in ("rules", "title") if not hasattr(game, text)]
    if missing:
        raise InputError(f"{name} lacks {', '.join(missing)}.")
    if game.seats not in (1, 2):
        raise InputError(f"{name} has {game.seats} seats, not 1 or 2.")
    return game, digest


def _load_arena(name: str) -> tuple[type[Environment], str]:
    if not find_spec("textarena"):
        raise InputError(
            f"no installed library has a game '{name}'. For Gymnasium's, write gymnasium:{name}. "
            f"If it is TextArena's, {how_to_install('textarena')}."
        )
    from mage_pipeline.envs.adapters.textarena import arena_environment

    return arena_environment(name), f"textarena {version('textarena')}"


def _load_stepped(library: str, name: str) -> tuple[type[Environment], str]:
    extra = "gymnasium" if library == "gem" else library
    require_extra(extra, extra)
    if library == "gem":
        if not find_spec("gem"):
            raise InputError(
                "this game needs GEM: run `pip install reasoning-gym==0.1.23`, and `pip install --no-deps gem-llm`."
            )
        from mage_pipeline.envs.adapters.gymnasium import gem_environment

        return gem_environment(name), f"gem {version('gem-llm')}"
    where, _, name = name.rpartition(":")
    with warnings.catch_warnings(action="ignore"):  # A file that is run again registers its environments again.
        module, digest = load_module(where) if where else (None, "")
    digest = f"{library} {version(library)} {digest}".strip()
    if library == "pettingzoo":
        from mage_pipeline.envs.adapters.pettingzoo import zoo_environment

        return zoo_environment(name, module), digest
    from mage_pipeline.envs.adapters.gymnasium import gym_environment

    return gym_environment(name, module), digest


def _load_spiel(name: str) -> tuple[type[Environment], str]:
    from mage_pipeline.envs.adapters.openspiel import is_spiel_game, spiel_environment, spiel_names

    short, bracket, parameters = name.partition("(")
    if not is_spiel_game(short.lower()):
        hint = suggest(
            short, [*BUILT_IN, *installed_games(), *spiel_names()], otherwise="`mage-pipeline envs` lists them."
        )
        raise InputError(f"no environment is called '{name}'. {hint}")
    return spiel_environment(short.lower() + bracket + parameters), f"openspiel {version('open-spiel')}"


def opponent_kinds(game: type[Environment]) -> dict[str, type[Opponent | FrozenModel] | Opponent]:
    kinds: dict[str, type[Opponent | FrozenModel] | Opponent] = {"random": Uniform, "chat": ChatConfig}
    return {**kinds, **({"agent": AgentConfig, "switching": Switching} if game.seats == 2 else {}), **game.opponents}


def build_opponent(game: type[Environment], config: OpponentConfig, at: str) -> Opponent | FrozenModel:
    """The opponent that an entry of a pool describes. `at` is the entry's key, for error messages."""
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
    if isinstance(script, FrozenModel):
        raise InputError(f"{at}: only scripted players can switch.")
    return script


def random_player(game: type[Environment]) -> Opponent:
    found = game.opponents.get("random", Uniform)
    return found() if isinstance(found, type) else found
