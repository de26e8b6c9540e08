"""Digests of Python code that follow its imports, and that ignore comments, docstrings and formatting."""

import ast
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.storage.files import digest_of, digest_path


class _Import(NamedTuple):
    level: int
    """The number of leading dots."""
    parts: tuple[str, ...]


class _Source(NamedTuple):
    digest: str
    imports: tuple[_Import, ...]


class Code(NamedTuple):
    """Some files, and all that they import in turn."""

    files: dict[Path, str]
    """The digest of each file."""
    libraries: set[str]
    """The top-level names of what was imported and not followed, the standard library aside."""

    @property
    def digest(self) -> str:
        """One digest for all the files, which does not depend on their folders."""
        return digest_of(sorted((file.name, digest) for file, digest in self.files.items()))


def trace(roots: Iterable[Path], follows: Callable[[str, Path], bool]) -> Code:
    """The roots and what they import. `follows(top-level name, file)` says whether to include an imported file."""
    code, waiting = Code({}, set()), list(roots)
    files_of = cache(module_files)  # Most modules are imported many times.
    while waiting:
        if (file := waiting.pop()) in code.files or (file := file.resolve()) in code.files:
            continue
        code.files[file], imports = _read(file)
        for level, parts in imports:
            if level:
                waiting += _files_along(parts, [file.parents[level - 1]])
            elif parts[0] not in sys.stdlib_module_names:
                found = files_of(parts)
                waiting += (followed := [module for module in found if follows(parts[0], module)])
                code.libraries.update(parts[:1] if found and not followed else ())
    return code


def module_files(parts: tuple[str, ...]) -> list[Path]:
    """The files that importing a dotted name would run. Nothing is imported to find them."""
    try:
        top = find_spec(parts[0])
    except ValueError:  # It was made at run time, as `__main__` may be.
        return []
    own = [Path(top.origin).resolve()] if top and top.origin and top.has_location else []
    folders = [Path(folder).resolve() for folder in (top and top.submodule_search_locations) or ()]
    return own + list(_files_along(parts[1:], folders))


def _files_along(parts: tuple[str, ...], folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        present = {*os.listdir(folder)} if folder.is_dir() else set()  # noqa: PTH208
        names = ["__init__.py", *(f"{part}{end}" for part in parts[:1] for end in all_suffixes())]
        yield from (folder / name for name in names if name in present and (folder / name).is_file())
        if parts and parts[0] in present:
            yield from _files_along(parts[1:], [folder / parts[0]])


def _read(file: Path) -> _Source:
    try:
        return _parse(file.read_bytes(), is_ours=file.is_relative_to(PACKAGE))
    except (SyntaxError, ValueError):  # Compiled code, or a broken file that may never be imported.
        return _Source(digest_path(file), ())


@lru_cache(maxsize=1024)
def _parse(text: bytes, is_ours: bool) -> _Source:
    imports: list[_Import] = []
    keeps_docstrings = not is_ours and b"__doc__" in text  # A game may take its rules from one.

    def matters(node: object) -> bool:
        return keeps_docstrings or not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))

    def outline(node: Any) -> Any:
        """Empty fields are left out, so that those which a newer Python adds change nothing."""
        if isinstance(node, list):
            return [outline(child) for child in node if matters(child)]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            return outline(node.orelse)
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = tuple(filter(None, (getattr(node, "module", None) or "").split(".")))
            imports.extend(
                _Import(getattr(node, "level", 0), (*origin, *alias.name.split("."))) for alias in node.names
            )
        fields = ((name, value) for name, value in ast.iter_fields(node) if value is not None and value != [])
        return [type(node).__name__, {name: outlined for name, value in fields if (outlined := outline(value))}]

    return _Source(digest_of(outline(ast.parse(text))), tuple(imports))
