"""Where this package and the files that ship with it are, and how to install its extras."""

from importlib.util import find_spec
from pathlib import Path

from mage_pipeline.errors import InputError

PACKAGE = Path(__file__).resolve().parent.parent
SHIPPED = PACKAGE / "repository" if (PACKAGE / "repository").is_dir() else PACKAGE.parent.parent
"""The folder with flows/, presets/ and dvc.yaml: inside an installed package, and around a checked-out one."""


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*file.parts})


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise InputError(f"this game needs the package {module}: {how_to_install(extra)}.")


def how_to_install(extra: str, target: str = "") -> str:
    """Advice that names the Makefile's `target` in a checkout, and pip in a project made by `init`."""
    if Path.cwd() == SHIPPED:
        return f"run `make {target or f'install-{extra}'}`"
    return f"install this package again with its extra, as in `pip install './mage-pipeline[{extra}]'`"
