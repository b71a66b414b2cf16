"""A file may take memory only in proportion to its size."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from netwrap._utils.types import Params

_T = TypeVar("_T")

SLACK = 2**26  # bytes that any file may ask for
_SLACK_TENSORS = 4096  # and tensors
_GROWTH = 4  # a constructor makes temporary tensors, and may widen weights in half precision
_UNMEASURED = 2**31  # more bytes, for code that the meta device cannot run

_TENSOR_COMPRESSION = 2  # what zip reaches at best on weights
_OUTLINE_COMPRESSION = 100  # and on the description of a module, whose layers repeat
_OBJECT_BYTES = 64  # about the least that a Python object takes
_TENSOR_SLACK = 2**20  # bytes; an expanded view is larger than its stored numbers
_CONTENT_GROWTH = 128  # one byte of a pickle may stand for an object, and for its place in a list

_FACTORIES = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.arange, torch.linspace),
    *(torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
}
_NOT_FOR_META = ("generator", "pin_memory", "out")  # arguments of those


def may_inflate(packed: int, unpacked: int) -> bool:
    """Tell whether an archive's content is in proportion to it."""
    outline = min(_OUTLINE_COMPRESSION * packed, SLACK // 2)
    return unpacked <= _TENSOR_COMPRESSION * packed + outline


def is_numbers(node: object) -> bool:
    """Tell a list or tuple of numbers, which needs no slow walk however long it is."""
    if type(node) is list or type(node) is tuple:
        return {int, float}.issuperset(map(type, node))
    return False


def check_content(content: object, n_bytes: int) -> None:
    """Refuse tensors larger than the file, and parts that repeat until they fill the memory."""
    sizes: dict[int, int] = {}  # of containers, by id: each is walked once, but counts each time

    def size(node: object) -> int:
        if isinstance(node, str | bytes | bytearray):
            return _OBJECT_BYTES + len(node)
        if isinstance(node, torch.Tensor) and node.layout == torch.strided:
            if max(node.nbytes, node.untyped_storage().nbytes()) > n_bytes + _TENSOR_SLACK:
                raise ValueError(f"a tensor of shape {tuple(node.shape)} is larger than the file")
            return _OBJECT_BYTES + node.nbytes
        if not isinstance(node, list | tuple | set | dict):
            return _OBJECT_BYTES
        if id(node) not in sizes:
            if is_numbers(node):
                held = _OBJECT_BYTES * len(node)
            elif isinstance(node, dict):
                held = sum(map(size, (*node, *node.values())))
            else:
                held = sum(map(size, node))
            sizes[id(node)] = _OBJECT_BYTES + held
        return sizes[id(node)]

    if size(content) > _CONTENT_GROWTH * n_bytes + SLACK:
        raise ValueError("its parts repeat far beyond the size of the file")


def within(
    n_bytes: int, n_tensors: int, load: Callable[[], _T], build: Callable[[], Mapping[str, object]]
) -> _T | None:
    """Return what `load` does, or `None` if it makes far more than the stored bytes can fill.

    A constructor may make more than it keeps, as when it cuts a pretrained net short. So once
    `load` passes the limit, `build` shows on the meta device what the components would hold.
    """
    most_bytes = _GROWTH * n_bytes + SLACK
    most_tensors = _GROWTH * n_tensors + _SLACK_TENSORS
    with contextlib.suppress(_Exceeded), _Budget(most_bytes, most_tensors):
        return load()

    with contextlib.suppress(_Exceeded):
        try:
            with torch.device("meta"), _Budget(math.inf, most_tensors) as measured:
                modules = [part for part in build().values() if isinstance(part, nn.Module)]
        except Exception:  # it reads values, or its sizes overflow
            most_bytes += _UNMEASURED
        else:
            if _bytes_held(modules) > most_bytes:
                return None
            most_bytes += _GROWTH * measured.n_bytes
        with _Budget(most_bytes, _GROWTH * most_tensors):
            return load()
    return None


def _bytes_held(modules: Sequence[nn.Module]) -> int:
    tensors = [x for module in modules for x in (*module.parameters(), *module.buffers())]
    return sum(tensor.nbytes for tensor in tensors if not nn.parameter.is_lazy(tensor))


class _Exceeded(BaseException):
    """No `except Exception` in a constructor may swallow it."""


class _Budget(TorchFunctionMode):
    """Measures each new tensor of this thread on the meta device, before it is made."""

    def __init__(self, most_bytes: float, most_tensors: int) -> None:
        self.most_bytes = most_bytes
        self.most_tensors = most_tensors
        self.n_bytes = 0
        self.n_tensors = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Params | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        if func in _FACTORIES:
            sizing = {name: x for name, x in kwargs.items() if name not in _NOT_FOR_META}
            sizing["device"] = "meta"
            with contextlib.suppress(TypeError, RuntimeError):  # the real call will say it
                self.n_bytes += func(*args, **sizing).nbytes
            if func is torch.empty:  # as each layer's weights begin
                self.n_tensors += 1
            if self.n_bytes > self.most_bytes or self.n_tensors > self.most_tensors:
                raise _Exceeded
        return func(*args, **kwargs)
