"""The files that the pipeline writes in the places that it replaces. Any other file there is a user's."""

import re
from collections.abc import Callable
from pathlib import Path

from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import read_json

CHECKPOINT = (
    r"((peers|snapshots)/\d+/|initial/|behind/)*"
    r"((adapter_config|state|entrant)\.json|(adapter_model|optimizer)\.safetensors|(bank|notes)\.parquet|model/.+)"
)
"""Matches the name of every file that a checkpoint may hold."""

_TABLE = r"(matchups|episodes|steps|advantages|failures|results)\.parquet"
_RECORDS = r"(run|curve|metrics)\.json|params\.yaml"
_ROLLOUTS = rf"rollouts/\d+/(peers/\d+/)?(\.digest|metrics\.json|{_TABLE})"
TRAINING = rf"{_RECORDS}|(checkpoint|start|unpublished)/{CHECKPOINT}|{_ROLLOUTS}"
EVALUATION = rf"{_RECORDS}|(summary|controls|bounds)\.json|(trials/([\w-]+/)?)?{_TABLE}"
REPORT = r"report\.html|reward\.png"
_LITTER = r"(.*/)?(\.DS_Store|\._[^/]*|Thumbs\.db|desktop\.ini|\.gitignore|\.[^/]*\.(tmp|draft))"
"""What file managers, DVC and a killed run leave behind."""


def require_own_folder(folder: Path, layout: str, record: str | None = None) -> None:
    """Refuse to replace a folder that holds more than the `layout`, or that holds files but no `record` of ours."""
    if folder.is_file():
        raise _refusal(folder)
    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if not file.is_dir()]
    names = [name for name in names if not re.fullmatch(_LITTER, name)]
    for name in names:
        if not re.fullmatch(layout, name):
            raise _refusal(folder / name)
    if names and record and not is_record(folder / record):
        raise _refusal(folder / names[0])


def require_own_file(file: Path, is_ours: Callable[[Path], bool]) -> None:
    if file.is_dir():
        raise InputError(f"cannot write {file}: it is a folder.")
    if file.exists() and file.stat().st_size and not is_ours(file):
        raise _refusal(file)


def is_record(file: Path, holding: str = "format") -> bool:
    try:
        return isinstance(record := read_json(file), dict) and {"format", holding} <= record.keys()
    except InputError:
        return False


def _refusal(path: Path) -> InputError:
    return InputError(f"{path} would be lost, and the pipeline did not write it. Move it, or choose another place.")
