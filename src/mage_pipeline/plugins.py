"""A user's own code, named as `path/to/file.py:name` or `module:name`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mage_pipeline.errors import InputError, suggest
from mage_pipeline.files import digest_of, digest_path, read_text


class Plugin(NamedTuple):
    value: Any
    digest: str
    """Of the file that defines it, though not of what that file imports."""


def load_plugin(reference: str) -> Plugin:
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f"'{reference}' should look like path/to/file.py:name or module:name.")
    try:
        module, digest = _run_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {where}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        public = (other for other in vars(module) if not other.startswith("_"))
        raise InputError(f"{where} defines no '{name}'. {suggest(name, public)}")
    return Plugin(getattr(module, name), digest)


def _run_file(path: Path) -> tuple[ModuleType, str]:
    # One read serves both, so the digest is that of the code that runs, whatever is edited meanwhile.
    source = read_text(path)
    digest = digest_of(source)
    module = ModuleType(f"mage_plugin_{digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module, digest


def _import_module(name: str) -> tuple[ModuleType, str]:
    module = importlib.import_module(name)
    return module, digest_path(Path(module.__file__)) if module.__file__ else name
