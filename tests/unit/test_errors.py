import errno
import os
import sqlite3

import pytest

from mage_pipeline.errors import exit_on_error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError("I/O error: No space left on device (os error 28)"),
        sqlite3.OperationalError("database or disk is full"),
    ],
)
def test_a_full_disk_gets_one_line_whichever_library_meets_it(error, capsys):
    with pytest.raises(SystemExit, match="1"), exit_on_error():
        try:
            raise error
        except Exception:
            raise ValueError("A later failure that hides it.") from None
    assert capsys.readouterr().err == "Error: the disk is full. Free some space and run again; finished work is kept.\n"
