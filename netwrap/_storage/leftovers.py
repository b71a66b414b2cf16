"""Temporary files: their names, and telling one that a kill left from one that is being written.

A writer holds a lock on its file, which the system releases however the process ends. Windows
needs none, as it does not delete a file that is open.
"""

import contextlib
import glob
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_NAME_LENGTH = 48  # characters of up to 4 bytes each, so that the whole stays below 255 bytes
_TAG_LENGTH = 8


@contextlib.contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """Make an empty file that is gone afterwards, and clear those of killed writes to `path`."""
    name = path.name[:_NAME_LENGTH]
    remove_leftovers(path.parent, glob.escape(name))
    while True:
        temporary = path.with_name(f".{name}.{uuid.uuid4().hex[:_TAG_LENGTH]}.partial")
        try:
            temporary.touch(exist_ok=False)
            with _writing(temporary) as is_there:
                if is_there:  # or else another writer has cleared it, just before it was locked
                    yield temporary
                    return
        finally:
            temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, names: str) -> None:
    """Delete the temporary files that nobody writes to, of the files that match `names`."""
    for path in folder.glob(f".{names}.{'[0-9a-f]' * _TAG_LENGTH}.partial"):
        with contextlib.suppress(OSError):  # it is in use, or the disk has no locks to tell by
            if sys.platform == "win32":
                path.unlink()
            else:
                with open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[bool]:
    """Lock a file, and tell whether it is still there."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # some network disks have no locks
                file = stack.enter_context(open(path, "r+b"))
                fcntl.flock(file, fcntl.LOCK_EX)
        yield os.path.exists(path)
