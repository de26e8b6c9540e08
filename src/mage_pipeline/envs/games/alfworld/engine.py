"""Many games at once on one copy of TextWorld's planner.

The planner is a 30 MB library that holds a single state, and TextWorld loads a copy of it for each game. Here each step
puts the one copy back where that game stood. This reaches into TextWorld, whose version is therefore capped.
"""

import sys
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import textworld
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from textworld.envs.pddl import textgen
from textworld.envs.pddl.logic import Atom
from textworld.envs.pddl.pddl import PddlEnv
from textworld.logic import Rule

from mage_pipeline.storage.files import read_json

_BANNER = "-= Welcome to TextWorld, ALFRED! =-"


@dataclass(frozen=True, eq=False)
class Visit:
    """A game after some commands. It never changes, so trials that began alike share it."""

    env: Any
    operators: tuple[Any, ...] = ()

    @property
    def text(self) -> str:
        return str(self.env.state.feedback).replace(_BANNER, "").strip()

    @property
    def commands(self) -> list[str]:
        return [command for command in self.env.state["admissible_commands"] if command != "help"]

    @property
    def won(self) -> bool:
        return bool(self.env.state["won"])


@cache
def _template() -> Any:
    # TextWorld parses the same few phrases again at every step, which takes nine tenths of its time.
    parse = lru_cache(maxsize=4096)(textgen._parse_and_convert)
    textgen._parse_and_convert = lambda *text, **options: deepcopy(parse(*text, **options))
    Rule.parse_conjunctive_query = lru_cache(maxsize=1024)(Rule.parse_conjunctive_query)
    return PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True))


@lru_cache(maxsize=256)
def enter(file: Path) -> Visit:
    env, arguments = copy(_template()), sys.argv
    try:
        AlfredDemangler(env).load(read_json(file))
        env.reset()
    finally:
        sys.argv = arguments  # The planner's translator overwrites them.
    return Visit(env)


@lru_cache(maxsize=4096)
def follow(visit: Visit, command: str) -> Visit:
    env, before = copy(visit.env), visit.env._pddl_state
    env.downward_lib.load_sas(before.sas.encode())
    for operator in visit.operators:
        env.downward_lib.apply_operator(operator.id, (Atom * operator.nb_effect_atoms)())
    state = env._pddl_state = copy(before)
    for name in ("_facts", "_vars_by_name", "_vars_by_type", "_var_counts"):
        table = copy(getattr(before, name))
        if name in ("_facts", "_vars_by_type"):
            table.update({key: set(members) for key, members in table.items()})
        setattr(state, name, table)
    env.step(command)
    return Visit(env, (*visit.operators, before._operators[env._last_action.id]))
