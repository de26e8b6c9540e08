"""Content digests, and files that appear whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mage_pipeline.errors import InputError, MageError

FORMAT = 1
"""The version of everything stored: tables, checkpoints and JSON records."""

_SEAL = ".digest"
_LARGE = 4 << 20
_digests: dict[tuple[int, ...], str] = {}


def check_format(found: object, path: Path) -> None:
    if not isinstance(found, int):
        raise InputError(f"{path} is damaged: it states no format.")
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this release reads format {FORMAT}. Upgrade mage-pipeline.")


def digest_of(*values: Any) -> str:
    """A digest of plain JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def digest_path(path: Path) -> str:
    """A digest of a file's bytes, or of the names and bytes of a folder's files, without hidden ones and bytecode."""
    if path.is_dir():
        children = (child for child in path.iterdir() if not child.name.startswith((".", "__pycache__")))
        return digest_of({child.name: digest_path(child) for child in children})
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        digest = _digests.get(_identity(status)) or hashlib.file_digest(file, "sha256").hexdigest()[:20]
    # Weights are read once. A small file could be rewritten within one tick of the clock, and look unchanged.
    if status.st_size >= _LARGE:
        _digests[_identity(status)] = digest
    return digest


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, which then takes the target's place by rename."""
    draft, old = (target.with_name(f".{target.name}.{os.getpid()}.{suffix}") for suffix in ("draft", "old"))
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        if target.is_dir() and draft.is_dir():  # A rename cannot replace a folder that holds files.
            remove(old)
            target.rename(old)
        draft.replace(target)
        remove(old)
    finally:
        remove(draft)


def remove_drafts(folder: Path) -> None:
    """Remove the unfinished folders that a killed process left. The caller must hold the folder's lock."""
    for draft in folder.glob(".*/"):
        if re.fullmatch(r"\.(train|evaluation|\d+)\.\d+\.(draft|old)", draft.name):
            remove(draft)


@contextmanager
def claim(
    folder: Path, advice: str = "Wait for it, or choose another output folder.", name: str = ""
) -> Iterator[None]:
    """Lock a folder, so that one run at a time uses it under each `name`. The lock is freed when its holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / f"{name}.lock").acquire(timeout=3)
    except Timeout:
        raise MageError(f"another run is using {folder}. {advice}") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from None
    with lock:
        yield


def seal(folder: Path) -> str:
    (folder / _SEAL).write_text(digest := digest_path(folder))
    return digest


def is_intact(folder: Path) -> bool:
    """Whether the folder's files are what they were when it was sealed."""
    return (folder / _SEAL).is_file() and (folder / _SEAL).read_bytes() == digest_path(folder).encode()


def is_damaged_database(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path)) as database:
            database.execute("SELECT count(*) FROM sqlite_master")  # It notices a cut, and needs no pass over the rest.
    except sqlite3.DatabaseError as error:
        return error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
    return False


def copy_file(source: Path | str, target: Path | str) -> None:
    """A plain copy, since DVC's read-only modes must not come along. A digest that is known does."""
    shutil.copyfile(source, target)
    if digest := _digests.get(_identity(Path(source).stat())):
        _digests[_identity(Path(target).stat())] = digest


def copy_folder(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        shutil.copytree(source, draft, copy_function=copy_file)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_text(path: Path, limit: int | None = None) -> str:
    try:
        if limit and path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit >> 10} KiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}.") from None


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file that states its format, and refuse any other format than ours."""
    record = read_json(path)
    check_format(record.get("format") if isinstance(record, dict) else None, path)
    return dict(record)
