"""A file may take memory only in proportion to its size."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_T = TypeVar("_T")

SLACK, _MORE_TENSORS = 2**26, 4096  # what any file may ask for
_UNMEASURED = 2**31  # more bytes for code that the meta device cannot run
_MAKERS = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.arange, torch.linspace),
    *(torch.logspace, torch.rand, torch.randn, torch.randint, torch.randperm),
}


def may_inflate(packed: int, unpacked: int) -> bool:
    """Tell whether an archive's content is in proportion to it."""
    return unpacked <= 2 * packed + min(100 * packed, SLACK // 2)


def is_numbers(node: Any) -> bool:
    """Tell a list or tuple of numbers, which needs no slow walk however long it is."""
    return type(node) in (list, tuple) and {int, float}.issuperset(map(type, node))


def check_content(content: Any, n_bytes: int) -> None:
    """Refuse tensors larger than the file, and parts that repeat until they fill the memory."""
    sizes: dict[int, int] = {}

    def size(node: Any) -> int:
        if isinstance(node, str | bytes | bytearray):
            return 64 + len(node)
        if isinstance(node, torch.Tensor) and node.layout == torch.strided:
            if max(node.nbytes, node.untyped_storage().nbytes()) > n_bytes + 2**20:
                raise ValueError(f"a tensor of shape {tuple(node.shape)} is larger than the file")
            return 64 + node.nbytes
        if not isinstance(node, list | tuple | set | dict):
            return 64
        if id(node) not in sizes and is_numbers(node):
            sizes[id(node)] = 64 * len(node) + 64
        elif id(node) not in sizes:
            children = (*node, *node.values()) if isinstance(node, dict) else node
            sizes[id(node)] = 64 + sum(map(size, children))
        return sizes[id(node)]

    if size(content) > 128 * n_bytes + SLACK:
        raise ValueError("its parts repeat far beyond the size of the file")


def within(
    n_bytes: int, n_tensors: int, load: Callable[[], _T], build: Callable[[], dict[str, Any]]
) -> _T | None:
    """Return what `load` does, or `None` if it makes far more than the stored bytes can fill.

    A constructor may make more than it keeps, as when it cuts a pretrained net short. So once
    `load` passes the limit, `build` shows on the meta device what the components would hold.
    """
    limit, n_tensors = 4 * n_bytes + SLACK, 4 * n_tensors + _MORE_TENSORS
    with contextlib.suppress(_Exceeded), _Budget(limit, n_tensors):
        return load()
    with contextlib.suppress(_Exceeded):
        try:
            with torch.device("meta"), _Budget(math.inf, n_tensors) as sketch:
                parts = [part for part in build().values() if isinstance(part, nn.Module)]
        except Exception:  # it reads values, or its sizes overflow
            limit += _UNMEASURED
        else:
            held = [x for part in parts for x in (*part.parameters(), *part.buffers())]
            if sum(x.nbytes for x in held if not nn.parameter.is_lazy(x)) > limit:
                return None
            limit += 4 * sketch.n_bytes
        with _Budget(limit, 4 * n_tensors):
            return load()
    return None


class _Exceeded(BaseException):
    """No `except Exception` in a constructor may swallow it."""


class _Budget(TorchFunctionMode):
    """Measures each new tensor of this thread on the meta device, before it is made."""

    def __init__(self, most_bytes: float, most_tensors: int) -> None:
        self.most_bytes, self.most_tensors = most_bytes, most_tensors
        self.n_bytes = self.n_tensors = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAKERS:
            sizing = {k: kwargs[k] for k in kwargs.keys() - {"generator", "pin_memory", "out"}}
            with contextlib.suppress(TypeError, RuntimeError):  # the real call will say it
                self.n_bytes += func(*args, **sizing | {"device": "meta"}).nbytes
            self.n_tensors += func is torch.empty  # as each layer's weights begin
            if self.n_bytes > self.most_bytes or self.n_tensors > self.most_tensors:
                raise _Exceeded
        return func(*args, **kwargs)
