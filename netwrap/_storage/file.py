"""The stored form as a file: written whole or not at all, and read without running code."""

import contextlib
import errno
import io
import os
import pickle
import pickletools
import shutil
import stat
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netwrap._storage import entries, leftovers, limits
from netwrap._utils.nested import map_leaves

PathLike = str | os.PathLike[str]
File = PathLike | BinaryIO

FORMAT_VERSION = 3
_ARRAY = "__ndarray__"
_ZIP_START = b"PK\x03\x04"
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def write(state: dict[str, Any], path: File, *, small: bool = False) -> None:
    """Write `state`; whatever happens, a path holds either the old file or the new one."""
    content = {"netwrap_format": FORMAT_VERSION, **map_leaves(_encode, state)}
    if not isinstance(path, str | os.PathLike):
        _check_binary(path, "write")
        _dump(content, whole := io.BytesIO(), name_of(path), small)  # the target may not seek
        rest = whole.getbuffer()
        while rest:  # a raw stream may take only a part
            taken = path.write(bytes(rest[: 2**24]))
            rest = rest[2**24 if taken is None else taken :]
        return
    with replacing(path) as file:
        _dump(content, file, str(path), small)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole."""
    path = Path(os.path.expanduser(path)).resolve()  # writes through a link, as `open` does
    _check_target(path)
    with leftovers.temporary_beside(path) as temporary:
        with open(temporary, "w+b") as file:
            yield file
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _CANNOT_SYNC:
                    raise
        with contextlib.suppress(OSError):  # there may be no old file, or no modes on this disk
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    with contextlib.suppress(OSError):  # makes the name outlast a power cut, where a disk can
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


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


def read(path: File) -> dict[str, Any]:
    """Read what `write` wrote, onto the CPU. The entry `n_bytes` is the size of the content."""
    name, is_path = name_of(path), isinstance(path, str | os.PathLike)
    with open(os.path.expanduser(name), "rb") if is_path else in_memory(path) as file:
        start = file.read(len(_ZIP_START))
        try:
            whole = zipfile.is_zipfile(file)
            content, n_bytes = _load_checked(file) if whole else (None, 0)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{name} is not a netwrap file: loading it would run code.") from error
        except _ForeignArchive:
            content = None
        except Exception as error:  # zipfile and torch have many ways to fail
            raise ValueError(f"{name} is damaged: {error}.") from error
    if not whole and _ZIP_START.startswith(start):
        hint = "" if is_path else " If it was just written, seek(0)."
        raise ValueError(f"{name} is truncated: the end of the file is missing.{hint}")
    version = content.get("netwrap_format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(
            f"{name} is not a netwrap file, as `save` writes them. Open a pickle with pickle or "
            "joblib, and load a state_dict into the module."
        )
    check_version(version, name)
    with entries.reading(name, ValueError, RuntimeError):
        state = map_leaves(_decode, content, is_leaf=lambda x: _is_array(x) or limits.is_numbers(x))
    return {**state, "n_bytes": n_bytes}


def in_memory(file: Any) -> io.BytesIO:
    """Read the rest of a file object: a zip is read from its end, and the source may not seek."""
    _check_binary(file, "read")
    whole = io.BytesIO(file.read())
    whole.name = name_of(file)
    return whole


def name_of(path: File) -> str:
    """Name a path or a file object in a message."""
    name = path if isinstance(path, str | os.PathLike) else getattr(path, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "The file"


def check_version(version: int, what: str) -> None:
    """Refuse what a later release has stored."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has the newer format {version}; this netwrap reads up to {FORMAT_VERSION}. "
            "Upgrade netwrap."
        )


class _ForeignArchive(Exception):
    """A zip that `torch.save` did not write."""


def _check_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"path must be a path or a file opened in binary mode, got {type(file)}.")


class _Sink:
    """What torch's zip writer writes to.

    A writer that Ctrl-C has left unfinished ends its archive when it is collected. If that
    raises, as on a closed file, it aborts the process.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def write(self, data: bytes) -> None:
        if not self.file.closed:
            self.file.write(data)

    def flush(self) -> None:
        self.file.flush()


def _dump(content: dict[str, Any], file: BinaryIO, name: str, small: bool) -> None:
    archive = io.BytesIO() if small else file
    handled = sys.exception()  # the caller may be saving because of an earlier interrupt
    try:
        torch.save(content, cast(BinaryIO, _Sink(archive)))
    except RuntimeError as error:
        # torch's zip writer fails again as it closes, which hides what went wrong first.
        first = error if error.__context__ is handled else error.__context__ or error
        if not isinstance(first, Exception):  # Ctrl-C, or an exit from a signal's handler
            raise first from None
        raise OSError(f"Could not write {name}: {first}") from error
    archive.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(archive):
        raise TypeError(
            f"Cannot save {sorted(unsafe)}: loading them would run code. A state_dict must "
            "hold only tensors, arrays, numbers, text, lists and dicts."
        )
    if small:
        _shrink(archive, file)


def _shrink(archive: BinaryIO, file: BinaryIO) -> None:
    """Compress all but the tensors: beside a few adapters, a backbone's outline is large."""
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(file, "w") as target:
        for member in source.namelist():
            data, method = source.read(member), zipfile.ZIP_STORED
            if member.endswith("/data.pkl"):
                data = pickletools.optimize(data)  # the numbers of its objects do not compress
                if limits.may_inflate(len(zlib.compress(data, 9)), len(data)):
                    method = zipfile.ZIP_DEFLATED
            target.writestr(zipfile.ZipInfo("n/" + member.partition("/")[2]), data, method, 9)


def _load_checked(file: BinaryIO) -> tuple[Any, int]:
    """Load after testing the zip's size and checksums, which torch does not."""
    with zipfile.ZipFile(file) as archive:
        n_bytes = sum(each.file_size for each in archive.infolist())
        if not limits.may_inflate(file.seek(0, os.SEEK_END), n_bytes):
            raise zipfile.BadZipFile(f"it would inflate to {n_bytes:,} bytes")
        if any(each.compress_type > zipfile.ZIP_DEFLATED for each in archive.infolist()):
            raise zipfile.BadZipFile("it is compressed in a way that torch does not read")
        # torch reads a member that is flagged as a folder as uninitialized memory.
        flagged = [each.filename for each in archive.infolist() if each.external_attr & 0x10]
        damaged = archive.testzip() or next(iter(flagged), None)
        names = {name.partition("/")[2] for name in archive.namelist()}
    if damaged is not None:
        raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
    if "data.pkl" not in names or "constants.pkl" in names:  # the latter is TorchScript's
        raise _ForeignArchive
    file.seek(0)
    content = torch.load(file, map_location="cpu", weights_only=True)
    limits.check_content(content, n_bytes)
    return content, n_bytes


def _encode(leaf: Any) -> Any:
    """Spell NumPy's types, which `weights_only` refuses, in those it takes."""
    if isinstance(leaf, np.generic):
        return _encode(np.asarray(leaf)) if leaf.dtype.kind in "mMV" else leaf.item()
    if not isinstance(leaf, np.ndarray) or (leaf.dtype.hasobject and leaf.dtype != object):
        return leaf
    if leaf.dtype == object:
        values: Any = [_encode(value) for value in leaf.flat]
    else:
        values = torch.from_numpy(np.frombuffer(leaf.tobytes(), np.uint8).copy())
    return {_ARRAY: dtype_to_descr(leaf.dtype), "shape": leaf.shape, "values": values}


def _is_array(node: Any) -> bool:
    return isinstance(node, dict) and _ARRAY in node


def _decode(leaf: Any) -> Any:
    if not _is_array(leaf):
        return leaf
    dtype = descr_to_dtype(leaf[_ARRAY])
    if dtype.hasobject:
        return np.fromiter(leaf["values"], object).reshape(leaf["shape"])
    return np.frombuffer(leaf["values"].numpy(), dtype).reshape(leaf["shape"]).copy()
