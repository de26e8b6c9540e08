"""A new project, from the installed package."""

import shutil
import subprocess
from pathlib import Path

from mage_pipeline.errors import InputError, suggest
from mage_pipeline.files import read_text, write_text
from mage_pipeline.shipped import SHIPPED

_COPIED = (
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitignore",
    "dvc.yaml",
    "prefect.yaml",
    "flows/__init__.py",
)
_ENTRY_POINT = '''"""The flow lives in the installed package, so an upgrade reaches this project."""

from mage_pipeline.flows.{name} import {imported}

__all__ = ["{name}"]

if __name__ == "__main__":
    main()
'''


def create_project(folder: Path, preset: str | None) -> None:
    """Replaces no file."""
    files = {name: read_text(SHIPPED / name) for name in _COPIED} | {"params.yaml": read_text(_params_file(preset))}
    for name in ("train", "evaluate", "league"):
        files[f"flows/{name}.py"] = _ENTRY_POINT.format(name=name, imported=", ".join(sorted([name, "main"])))
    if not shutil.which("git"):
        raise InputError("DVC needs git, which is not installed.")
    try:
        if taken := [name for name in files if (folder / name).exists()]:
            raise InputError(f"{folder} already has {', '.join(taken)}. Name another folder.")
        for name, text in files.items():
            write_text(folder / name, text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}.") from None
    # Status 1: a repository around the folder will track it.
    if subprocess.run(["git", "check-ignore", "dvc.yaml"], cwd=folder, capture_output=True).returncode != 1:
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)


def _params_file(preset: str | None) -> Path:
    if preset is None:
        return SHIPPED / "params.yaml"
    presets = {file.stem: file for file in sorted(SHIPPED.glob("presets/*.yaml"))}
    if found := presets.get(preset.lower().removesuffix(".yaml")):
        return found
    raise InputError(f"--preset: none is called '{preset}'. {suggest(preset, presets)}")
