"""The ledger under DVC."""

import subprocess
import sys
from pathlib import Path

from mage_pipeline.config.sections import LeagueConfig
from mage_pipeline.errors import InputError, MageError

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
