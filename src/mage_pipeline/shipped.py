"""Where the files from the top of the repository are: inside an installed package, and around a checked-out one."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
SHIPPED = _PACKAGE / "repository" if (_PACKAGE / "repository").is_dir() else _PACKAGE.parent.parent
