"""The stored form as a file: written whole or not at all, and read without running code."""

import contextlib
import errno
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from netwrap._utils.nested import map_leaves

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 2
TEMPORARY_SUFFIX = ".partial"
_ARRAY = "__ndarray__"
_ZIP_START = b"PK\x03\x04"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def write(state: dict[str, Any], path: PathLike) -> None:
    """Write `state`; whatever happens, `path` holds either the old file or the new one."""
    path = Path(os.path.expanduser(path)).resolve()  # writes through a link, as `open` does
    if not path.parent.exists():
        raise FileNotFoundError(f"Could not write {path}: the folder does not exist.")
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    content = {"netwrap_format": FORMAT_VERSION, **map_leaves(_encode, state)}
    try:
        with open(temporary, "wb") as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch's zip writer hides the disk's own error
                raise OSError(f"Could not write {path}: {error.__context__ or error}") from error
            file.flush()
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno not in _CANNOT_SYNC:
                    raise
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(temporary)
        if unsafe:
            raise TypeError(
                f"Cannot save {sorted(unsafe)}: loading them would run code. A state_dict must "
                "hold only tensors, arrays, numbers, text, lists and dicts."
            )
        with contextlib.suppress(OSError):  # there may be no old file, or no modes on this disk
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # makes the name outlast a power cut, where a disk can
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: PathLike) -> dict[str, Any]:
    """Read what `write` wrote, onto the CPU."""
    with open(os.path.expanduser(path), "rb") as file:
        start = file.read(len(_ZIP_START))
        try:
            whole = zipfile.is_zipfile(file)
            content = _load_checked(file) if whole else None
        except pickle.UnpicklingError as error:
            raise ValueError(f"{path} is not a netwrap file: loading it would run code.") from error
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(f"{path} is damaged: {error}.") from error
    if not whole and _ZIP_START.startswith(start):
        raise ValueError(f"{path} is truncated: the end of the file is missing.")
    version = content.get("netwrap_format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(
            f"{path} is not a netwrap file. For a state_dict, load it into the module."
        )
    check_version(version, str(path))
    decoded: dict[str, Any] = map_leaves(_decode, content, is_leaf=_is_array)
    return decoded


def check_version(version: int, what: str) -> None:
    """Refuse what a later release has stored."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has the newer format {version}; this netwrap reads up to {FORMAT_VERSION}. "
            "Upgrade netwrap."
        )


def _load_checked(file: BinaryIO) -> Any:
    """Load after testing the zip's checksums, which torch does not."""
    with zipfile.ZipFile(file) as archive:
        # torch reads a member that is flagged as a folder as uninitialized memory.
        flagged = [each.filename for each in archive.infolist() if each.external_attr & 0x10]
        damaged = archive.testzip() or next(iter(flagged), None)
    if damaged is not None:
        raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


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
