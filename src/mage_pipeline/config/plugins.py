"""A user's own code, named as `path/to/file.py:name` or `module:name`."""

import importlib
import sys
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mage_pipeline.config.installation import PACKAGE, is_installed
from mage_pipeline.config.sources import Code, module_files, trace
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.storage.files import digest_of, read_text

_INTERFACE = {"mage_pipeline", "pydantic"}
"""Every plug-in imports these packages, so their versions are left out of its digest."""
_imported: dict[Path, str] = {}
"""The digests of users' files, as this process last imported them."""


class Plugin(NamedTuple):
    value: Any
    digest: str
    """A digest of the plug-in's code and all that it imports. An installed library counts by its version."""


def load_plugin(reference: str) -> Plugin:
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f"'{reference}' should look like path/to/file.py:name or module:name.")
    module, digest = load_module(where)
    if not hasattr(module, name):
        public = (other for other in vars(module) if not other.startswith("_"))
        raise InputError(f"{where} defines no '{name}'. {suggest(name, public)}")
    return Plugin(getattr(module, name), digest)


def load_module(where: str) -> Plugin:
    try:
        module, code = _run_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load {where}: {type(error).__name__}: {error}") from error
    return Plugin(module, digest_of(code.digest, [*map(_versions, sorted(code.libraries - _INTERFACE))]))


def _run_file(path: Path) -> tuple[ModuleType, Code]:
    source = read_text(path)
    _search_in(path.resolve().parent)
    code = _trace_afresh([path], package="")
    module = ModuleType(f"mage_plugin_{code.digest}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module, code


def _import_module(name: str) -> tuple[ModuleType, Code]:
    parts = tuple(name.split("."))
    if parts[0] != "mage_pipeline":
        _search_in(Path.cwd())
    code = _trace_afresh(module_files(parts), parts[0])
    return importlib.import_module(name), code


def _search_in(folder: Path) -> None:
    """Let a plug-in import its neighbours and the project's modules, whichever command loads it."""
    sys.path += [place for place in dict.fromkeys(map(str, (folder, Path.cwd()))) if place not in sys.path]
    importlib.invalidate_caches()


def _trace_afresh(roots: list[Path], package: str) -> Code:
    """If one of the user's files has changed, Python forgets them all, so that the digest is of the code that runs."""

    def follows(top: str, file: Path) -> bool:
        if file.is_relative_to(PACKAGE):  # The rest of it is in the digest of each stage's code.
            return file.is_relative_to(PACKAGE / "envs")
        return top == package or not is_installed(file)

    code = trace(roots, follows)
    own = {file: digest for file, digest in code.files.items() if not file.is_relative_to(PACKAGE)}
    if any(_imported.get(file, digest) != digest for file, digest in own.items()):
        names = {file.name for file in own}
        for name, module in list(sys.modules.items()):
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if file.name in names and file.resolve() in own and name != "__main__":
                del sys.modules[name]
    _imported.update(own)
    return code


@cache
def _versions(library: str) -> list[str]:
    try:
        return [version("open-spiel" if library == "pyspiel" else library)]
    except ModuleNotFoundError:  # It is distributed under another name, which takes longer to find.
        return sorted(map(version, packages_distributions().get(library, ())))
