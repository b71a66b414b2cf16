"""The stored form as a file, which is read without running code."""

import contextlib
import io
import os
import pickle
import pickletools
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netwrap._storage import legacy, limits
from netwrap._storage.atomic import replacing
from netwrap._utils.nested import map_leaves
from netwrap._utils.types import State

PathLike = str | os.PathLike[str]
File = PathLike | BinaryIO

FORMAT_VERSION = 3
_ARRAY = "__ndarray__"
_ZIP_START = b"PK\x03\x04"
_ZIP_FOLDER_FLAG = 0x10
_BEST_COMPRESSION = 9
_BYTES_PER_WRITE = 2**24  # each piece is copied, so this bounds the extra memory
_SIGNS_OF_DAMAGE = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def name_of(path: File) -> str:
    """Name a path or a file object in a message."""
    name = path if isinstance(path, str | os.PathLike) else getattr(path, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "The file"


def _check_binary(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"path must be a path or a file opened in binary mode, got {type(file)}.")


# Writing


def write(state: State, path: File, *, small: bool = False) -> None:
    """Write `state`. Whatever happens, a path holds either the old file or the new one."""
    content = {"netwrap_format": FORMAT_VERSION, **map_leaves(_encode, state)}
    if isinstance(path, str | os.PathLike):
        with replacing(path) as file:
            _dump(content, file, str(path), small)
        return

    _check_binary(path, "write")
    whole = io.BytesIO()  # the target may not seek
    _dump(content, whole, name_of(path), small)
    rest = whole.getbuffer()
    while rest:
        n_taken = path.write(bytes(rest[:_BYTES_PER_WRITE]))  # a raw stream may take only a part
        if n_taken is None:
            n_taken = _BYTES_PER_WRITE
        rest = rest[n_taken:]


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


def _dump(content: State, file: BinaryIO, name: str, small: bool) -> None:
    archive = io.BytesIO() if small else file
    earlier_error = sys.exception()  # the caller may be saving because of an interrupt
    try:
        torch.save(content, cast(BinaryIO, _Sink(archive)))
    except RuntimeError as error:
        # torch's zip writer fails again as it closes, which hides what went wrong first.
        first: BaseException = error
        if error.__context__ is not None and error.__context__ is not earlier_error:
            first = error.__context__
        if not isinstance(first, Exception):  # Ctrl-C, or an exit from a signal's handler
            raise first from None
        raise OSError(f"Could not write {name}: {first}") from error

    archive.seek(0)
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(archive)
    if unsafe:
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
            data = source.read(member)
            method = zipfile.ZIP_STORED
            if member.endswith("/data.pkl"):
                data = pickletools.optimize(data)  # the numbers of its objects do not compress
                if limits.may_inflate(len(zlib.compress(data, _BEST_COMPRESSION)), len(data)):
                    method = zipfile.ZIP_DEFLATED
            short_name = "n/" + member.partition("/")[2]  # torch takes any name for the folder
            target.writestr(zipfile.ZipInfo(short_name), data, method, _BEST_COMPRESSION)


def _encode(leaf: object) -> object:
    """Spell NumPy's types, which `weights_only` refuses, in those that it takes."""
    if isinstance(leaf, np.generic):
        if leaf.dtype.kind in "mMV":  # times and records would lose their type as an `item`
            return _encode(np.asarray(leaf))
        return leaf.item()
    if not isinstance(leaf, np.ndarray):
        return leaf
    values: object
    if leaf.dtype == object:
        values = [_encode(value) for value in leaf.flat]
    elif leaf.dtype.hasobject:  # records with objects, which `_dump` refuses
        return leaf
    else:
        values = torch.from_numpy(np.frombuffer(leaf.tobytes(), np.uint8).copy())
    return {_ARRAY: dtype_to_descr(leaf.dtype), "shape": leaf.shape, "values": values}


# Reading


def read(path: File) -> State:
    """Read a file onto the CPU, in the current format. The entry `n_bytes` is its size."""
    name = name_of(path)
    content, n_bytes = _load(path)
    version = content.get("netwrap_format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(
            f"{name} is not a netwrap file, as `save` writes them. Open a pickle with pickle or "
            "joblib, and load a state_dict into the module."
        )
    check_version(version, name)
    with reading(name, ValueError, RuntimeError):
        state = legacy.upgrade_file(map_leaves(_decode, content, is_leaf=_is_leaf))
    return {**state, "n_bytes": n_bytes}


def in_memory(file: BinaryIO) -> io.BytesIO:
    """Read the rest of a file object: a zip is read from its end, and the source may not seek."""
    _check_binary(file, "read")
    whole = io.BytesIO(file.read())
    whole.name = name_of(file)
    return whole


def check_version(version: int, what: str) -> None:
    """Refuse what a later release has stored."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has the newer format {version}; this netwrap reads up to {FORMAT_VERSION}. "
            "Upgrade netwrap."
        )


@contextlib.contextmanager
def reading(name: object, *more_signs: type[Exception]) -> Iterator[None]:
    """Report as damage what goes wrong while the entries of a file are taken apart."""
    signs: tuple[type[Exception], ...] = (*_SIGNS_OF_DAMAGE, *more_signs)
    try:
        yield
    except signs as error:
        reason = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged: {reason}.") from error


def _load(path: File) -> tuple[object, int]:
    """Return what `torch.save` has written, if it has, and the size of that in bytes."""
    name = name_of(path)
    hint = ""
    file: BinaryIO
    if isinstance(path, str | os.PathLike):
        file = open(os.path.expanduser(name), "rb")  # noqa: SIM115
    else:
        file = in_memory(path)
        hint = " If it was just written, seek(0)."

    with file:
        start = file.read(len(_ZIP_START))
        try:
            if zipfile.is_zipfile(file):
                return _load_archive(file)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{name} is not a netwrap file: loading it would run code.") from error
        except Exception as error:  # zipfile and torch have many ways to fail
            raise ValueError(f"{name} is damaged: {error}.") from error
    if _ZIP_START.startswith(start):
        raise ValueError(f"{name} is truncated: the end of the file is missing.{hint}")
    return None, 0


def _load_archive(file: BinaryIO) -> tuple[object, int]:
    """Load after testing the zip's size and checksums, which torch does not."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        n_bytes = sum(member.file_size for member in members)
        if not limits.may_inflate(file.seek(0, os.SEEK_END), n_bytes):
            raise zipfile.BadZipFile(f"it would inflate to {n_bytes:,} bytes")
        if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
            raise zipfile.BadZipFile("it is compressed in a way that torch does not read")
        damaged = archive.testzip()

    # torch reads a member that is flagged as a folder as uninitialized memory.
    flagged = [member.filename for member in members if member.external_attr & _ZIP_FOLDER_FLAG]
    if damaged is None and flagged:
        damaged = flagged[0]
    if damaged is not None:
        raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")

    names = {member.filename.partition("/")[2] for member in members}
    if "data.pkl" not in names or "constants.pkl" in names:  # the latter is TorchScript's
        return None, 0
    file.seek(0)
    content = torch.load(file, map_location="cpu", weights_only=True)
    limits.check_content(content, n_bytes)
    return content, n_bytes


def _is_array(node: object) -> bool:
    return isinstance(node, dict) and _ARRAY in node


def _is_leaf(node: object) -> bool:
    return _is_array(node) or limits.is_numbers(node)


def _decode(leaf: Any) -> object:
    if not _is_array(leaf):
        return leaf
    dtype = descr_to_dtype(leaf[_ARRAY])
    if dtype.hasobject:
        return np.fromiter(leaf["values"], object).reshape(leaf["shape"])
    return np.frombuffer(leaf["values"].numpy(), dtype).reshape(leaf["shape"]).copy()
