"""A digest of what a game's source cannot show: the files that it reads, and how a few seeded episodes go.

The episodes are played in a new process. There, nothing has been read before, and sets have the same order each time.
"""

import json
import os
import random
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mage_pipeline.config.installation import PACKAGE, is_installed
from mage_pipeline.config.sections import EnvConfig, OpponentConfig
from mage_pipeline.config.sources import trace
from mage_pipeline.envs.base import Environment
from mage_pipeline.envs.conformance import Case, view
from mage_pipeline.envs.game import Game
from mage_pipeline.envs.guard import HUNG, Guard
from mage_pipeline.envs.registry import BUILT_IN, build_opponent, full_name, load_environment
from mage_pipeline.envs.tools import describe, tools_of
from mage_pipeline.errors import MageError
from mage_pipeline.storage.files import digest_of, digest_path

_EPISODES, _MOVES = 8, 64
_KNOWN = (*BUILT_IN, "openspiel", "textarena")
"""These games are told by their code and their library's version."""
_NOT_DATA = (str(PACKAGE), sysconfig.get_path("stdlib"), "/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib")


def probe(games: Iterable[tuple[Game, Sequence[OpponentConfig]]]) -> str | None:
    """One digest for the games, each against those opponents. None if no game needs it."""
    asked = [
        [game.config.model_dump(), [*game.seats], [entry.model_dump(mode="json") for entry in pool]]
        for game, pool in games
        if full_name(game.config.name).partition(":")[0] not in _KNOWN
    ]
    if not asked:
        return None
    environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=json.dumps(asked).encode(), capture_output=True, env=environment)
    if done.returncode:
        raise MageError(f"a test play of the game ended its process: {done.stderr.decode(errors='replace')[-600:]}")
    return done.stdout.split()[-1].decode()


def _show(config: EnvConfig, seats: Sequence[int], pool: Sequence[OpponentConfig]) -> Iterator[Any]:
    environment, _ = load_environment(config.name)
    rules = environment(options := environment.Options.model_validate(config.options))
    opponents = {entry.name: build_opponent(environment, entry, "") for entry in pool}
    yield rules.rules, rules.title, rules.action_opener, rules.note_opener, [*map(describe, tools_of(rules).values())]
    if environment.prepare is Environment.prepare:  # Prepared data may not be there yet, and has its own digest.
        game = _Unprepared(config, environment, options, "", opponents, seats, True, Path())
        first, second = ([*_play(game)] for _ in range(2))
        yield first if first == second else "It plays otherwise each time."


class _Unprepared(Game):
    def prepare_data(self) -> Path:
        return self.data_root


def _play(game: Game) -> Iterator[str]:
    """What each position shows. An episode that fails counts up to there."""
    names = [*game.opponents]
    for seed in range(max(_EPISODES, len(names))):
        random.seed(seed)
        np.random.seed(seed)
        case, seen = Case(game, names[seed % len(names)], seed, Guard(game.config.timeout)), list[str]()

        def walk(case: Case = case, seen: list[str] = seen) -> None:
            episode = case.start()
            seen += (repr((moves[-1:], view(episode))) for moves in islice(case.walk(episode), _MOVES))

        case.guard.call(walk)
        yield from seen
        if case.guard.traceback.endswith(HUNG):
            return


def _digest_files(paths: Iterable[Path]) -> list[str]:
    files = {path for path in paths if path.is_file() and not is_installed(path) and path.suffix != ".pyc"}
    files = {file for file in files if not any(map(file.is_relative_to, _NOT_DATA))}
    code = {file for file in files if file.suffix == ".py"}
    # A game that reads several files of one kind from a folder will read others there in other episodes.
    kinds = Counter((file.parent, file.suffix) for file in files - code if file.parent != Path.cwd())
    for (folder, suffix), count in kinds.items():
        files.update(file for file in folder.iterdir() if count > 1 and file.suffix == suffix and file.is_file())
    return [trace(code, follows=lambda *_: False).digest, *sorted(map(digest_path, files - code))]


def _main() -> None:
    read, written, shown = set[Any](), set[Any](), list[Any]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "sqlite3.connect") and not isinstance(arguments[0], int):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (written if writes else read).add(os.fsdecode(arguments[0]))

    sys.addaudithook(note)
    for config, seats, pool in json.load(sys.stdin):
        with suppress(Exception):  # The run will meet the same failure, and report it.
            shown += _show(EnvConfig(**config), seats, [OpponentConfig(**entry) for entry in pool])
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    paths = [Path(name).resolve() for name in {*(read - written), *filter(None, imported)}]
    print(f"\n{digest_of(shown, _digest_files(paths))}")


if __name__ == "__main__":
    _main()
