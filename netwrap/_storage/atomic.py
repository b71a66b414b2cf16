"""Writing a file whole or not at all: to a temporary file, which is then renamed.

A killed process leaves its temporary file behind. To tell it from one that is being written, a
writer holds a lock on its file, which the system releases however the process ends. Windows needs
none, as it does not delete a file that is open.
"""

import contextlib
import errno
import glob
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NAME_LENGTH = 48  # characters of up to 4 bytes each, so that the whole stays below 255 bytes
_TAG_LENGTH = 8  # random digits, which tell the files of parallel writers apart
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole."""
    path = Path(os.path.expanduser(path)).resolve()  # writes through a link, as `open` does
    _check_target(path)
    with temporary_beside(path) as temporary:
        with open(temporary, "w+b") as file:
            yield file
            _sync_file(file)
        with contextlib.suppress(OSError):  # there may be no old file, or no modes on this disk
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    _sync_folder(path.parent)


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _sync_folder(folder: Path) -> None:
    """Make a new name outlast a power cut, on the disks that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_target(path: Path) -> None:
    """Refuse what renaming would replace without asking."""
    if not path.parent.exists():
        raise FileNotFoundError(f"Could not write {path}: the folder does not exist.")
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"Could not write {path}: it is a folder. Name a file in it.")
    if not stat.S_ISREG(mode):
        raise OSError(
            f"Could not write {path}: it is a pipe or a device, and no regular file. To save into "
            "it, pass open(path, 'wb')."
        )
    if not mode & _WRITABLE or not os.access(path, os.W_OK):
        raise PermissionError(
            f"Could not write {path}: it is read-only. Make it writable, or take another name."
        )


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
