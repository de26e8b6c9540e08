"""Where a game's league keeps its entrants, matches and champion, and how DVC versions that."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.config.sections import LeagueConfig
from mage_pipeline.envs.registry import BUILT_IN, full_name
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment import GameSetup
from mage_pipeline.storage.checkpoint import Checkpoint
from mage_pipeline.storage.files import FORMAT, copy_folder, digest_of, digest_path, read_record, write_json
from mage_pipeline.storage.ownership import CHECKPOINT, is_record, require_own_file, require_own_folder

_GAME = "game.json"
"""This file in a ledger and in its inbox names the game that they belong to."""


class Verdict(NamedTuple):
    """A challenger's rating less the incumbent's, with the interval that decided."""

    date: str
    rules: str
    challenger: str
    incumbent: str
    lead: float
    lead_low: float
    lead_high: float
    promoted: bool


class Ledger:
    def __init__(self, setup: GameSetup) -> None:
        game = setup.game
        self._identity = " ".join(
            filter(None, (full_name(game.config.name), game.variant, game.label if game.has_twin else ""))
        )
        self.game = _choose_name(setup, self._identity)
        self.folder = _root(setup) / self.game
        self.inbox = self.folder.parent / "inbox" / self.game
        """Training writes only here, outside what DVC versions, so that no checkout can take a new entrant away."""
        self.entrants, self.table = self.folder / "entrants", self.folder / "table.json"
        self.champion, self._verdicts = self.folder / "champion", self.folder / "verdicts.json"

    def open_inbox(self) -> Path:
        self.inbox.mkdir(parents=True, exist_ok=True)
        if not (ignored := self.inbox.parent / ".gitignore").exists():
            ignored.write_text("*\n")
        self._sign(self.inbox)
        return self.inbox

    def open(self) -> None:
        """Get ready for a night, which will replace the table and the champion."""
        require_own_file(self.table, is_record)
        require_own_folder(self.champion, CHECKPOINT, Checkpoint(self.champion).state_file.name)
        self._sign(self.folder)

    def _sign(self, folder: Path) -> None:
        require_own_file(folder / _GAME, is_record)
        if not (folder / _GAME).exists():
            write_json(folder / _GAME, {"format": FORMAT, "game": self._identity})

    def match(self, rules: str, first: str, second: str) -> Path:
        return self.folder / "matches" / rules / f"{first}-{second}.parquet"

    def verdicts(self) -> list[Verdict]:
        return (
            [Verdict(**record) for record in read_record(self._verdicts)["verdicts"]] if self._verdicts.exists() else []
        )

    def add_verdicts(self, verdicts: Iterable[Verdict]) -> None:
        write_json(
            self._verdicts,
            {"format": FORMAT, "verdicts": [verdict._asdict() for verdict in (*self.verdicts(), *verdicts)]},
        )

    def champion_id(self) -> str | None:
        return next((verdict.challenger for verdict in reversed(self.verdicts()) if verdict.promoted), None)

    def copy_champion(self, entrant: Path) -> None:
        if not self.champion.exists() or digest_path(self.champion) != digest_path(entrant):
            copy_folder(entrant, self.champion)

    def read_table(self) -> dict[str, Any] | None:
        return read_record(self.table) if self.table.exists() else None


def _root(setup: GameSetup) -> Path:
    """A queued DVC experiment runs in a copy of the project that is then discarded, so it uses the project's league."""
    project, folder = Path(os.environ.get("DVC_ROOT", "")), Path(setup.settings.league.folder)
    return project / folder if Path.cwd().is_relative_to(project.resolve() / ".dvc") else folder


def _choose_name(setup: GameSetup, identity: str) -> str:
    """The game's short name, or a longer one where another game has that."""
    root, words = _root(setup), re.sub(r"\W+", "_", identity).strip("_").lower()[-100:]
    short = identity if identity in BUILT_IN else re.sub(r"\W", "_", setup.game.environment.__name__).lower()
    is_plain = identity == full_name(setup.game.config.name)
    longer = [words, f"{words}_{digest_of(identity)[:8]}"]
    names = [short, *longer] if is_plain else longer

    def owner(name: str) -> str | None:
        folders = (root / name / "entrants", root / "inbox" / name)
        if signed := [file for file in (root / name / _GAME, folders[1] / _GAME) if is_record(file, "game")]:
            return str(read_record(signed[0])["game"])
        if name not in BUILT_IN:
            return None
        # A ledger that names no game tells it by the title in its entrants' prompts.
        titles = set()
        for entrant in (entrant for folder in folders for entrant in folder.glob("*/")):
            with suppress(InputError, KeyError):
                titles.add(Checkpoint(entrant).peek()["manner"]["texts"]["title"])
        if identity == name:
            return name if setup.game.environment.title in titles or not titles else "another game"
        return identity if titles == {setup.game.environment.title} else name

    owners = {name: owner(name) for name in names}
    return next(name for wanted in (identity, None) for name in names if owners[name] == wanted)


_PATIENCE = 3600


def pointer_of(ledger: Path) -> Path:
    return ledger.with_name(f"{ledger.name}.dvc")


def require_pulled(ledger: Path) -> None:
    """Refuse a ledger that DVC versions but has not pulled. A fresh one would replace the pointer to it."""
    if pointer_of(ledger).exists() and not ledger.exists():
        raise InputError(f"{ledger} is versioned, but not here. Run: dvc pull {pointer_of(ledger)}")


def version(ledger: Path, settings: LeagueConfig) -> bool:
    """Add the ledger to DVC, and push it if asked to. Returns False outside a DVC project."""
    if not any((folder / ".dvc").is_dir() for folder in ledger.resolve().parents):
        if settings.push:
            raise InputError(f"league.push: {ledger} is not in a DVC project.")
        return False
    _dvc(ledger.parent, "add", ledger.name)
    if settings.push:
        _dvc(
            ledger.parent, "push", *(["--remote", settings.remote] if settings.remote else []), pointer_of(ledger).name
        )
    return True


def _dvc(folder: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "dvc", "--wait-for-lock", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise MageError(f"dvc {arguments[0]} did not finish within an hour.") from None
    if done.returncode:
        raise MageError(f"dvc {arguments[0]} failed: {' '.join(done.stderr.split())[-400:]}")
