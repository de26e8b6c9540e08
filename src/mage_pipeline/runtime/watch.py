"""Links through which DVC watches the files behind params.yaml. dvc.yaml cannot list them, since params name them.

They are outputs of the `resolve` stage, so DVC runs that again when a linked file changes.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mage_pipeline.config.installation import PACKAGE
from mage_pipeline.storage.files import digest_of, remove

FOLDER = Path("outputs/watched")
_LEAGUE = FOLDER / "league.json"
"""A link to the first league's table, or a plain file while any league has none."""


def watch(files: Iterable[Path], tables: Sequence[Path]) -> None:
    files = [*files, *filter(Path.exists, tables[1:])]
    remove(FOLDER)
    (FOLDER / "files").mkdir(parents=True)
    _link(FOLDER / "package", PACKAGE)
    for file in {file.absolute() for file in files if not file.resolve().is_relative_to(PACKAGE)}:
        _link(FOLDER / "files" / f"{file.name}-{digest_of(os.path.relpath(file))[:8]}", file)
    # DVC skips a link to a folder. In a copy that has replaced the links by files, it sees this one as a change.
    _link(FOLDER / "files" / "uncopied", Path("outputs/resolved/pin"))
    if tables and all(map(Path.exists, tables)):
        _link(_LEAGUE, tables[0])
    else:
        _LEAGUE.write_text("null\n")


def notice_league() -> None:
    """Have DVC resolve again after a first night, whose table it has no link to yet."""
    if not _LEAGUE.is_symlink():
        remove(_LEAGUE)


def _link(link: Path, target: Path) -> None:
    """Within the project a link is relative, so that it survives a copy or a move."""
    target = target.absolute()
    link.symlink_to(os.path.relpath(target, link.parent.resolve()) if target.is_relative_to(Path.cwd()) else target)
