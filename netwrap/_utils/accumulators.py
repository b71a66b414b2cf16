"""Folding values over batches."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from netwrap._utils.nested import concatenate, map_leaves, map_tensors, to_device
from netwrap._utils.types import Nested
from netwrap._utils.workers import current_workers


class Accumulator:
    """Folds numbers or tensors with a binary operation, and counts their rows.

    Inside a distributed fit, ``compute`` folds the values of all workers, so every worker must
    call it.

    Parameters
    ----------
    op : callable
        ``op(accumulated, value)`` returns the new accumulated value. The first value starts the
        fold.
    device : str or torch.device, optional
        Where tensors are kept. By default they stay where they are.

    Examples
    --------
    >>> import torch
    >>> largest = Accumulator(torch.maximum)
    >>> largest.update(torch.tensor(2.0), n_rows=128)
    >>> largest.update(torch.tensor(5.0), n_rows=22)
    >>> largest.compute()
    (tensor(5.), 150)
    """

    def __init__(self, op: Callable[..., Nested], device: str | torch.device | None = None) -> None:
        if not callable(op):
            raise TypeError(f"op must be a function of two arguments, got {op!r}.")
        self.op = op
        self.device = device
        self.reset()

    def reset(self) -> None:
        """Forget all updates."""
        self._value: Nested = None
        self._n_rows = 0

    def update(self, value: float | torch.Tensor, n_rows: int | None = None) -> None:
        """Fold in one value.

        Parameters
        ----------
        value : number or torch.Tensor
            Tensors are detached.
        n_rows : int, optional
            The rows that `value` stands for: by default its length, or 1 for a scalar. A value
            that stands for no rows is left out.
        """
        if isinstance(value, torch.Tensor):
            value = to_device(value.detach(), self.device)
            if self._value is None:
                value = value.clone()  # `op` may work in place
        elif not isinstance(value, Real):
            raise TypeError(f"An Accumulator takes numbers or tensors, got {type(value).__name__}.")
        if n_rows is None:
            n_rows = len(value) if isinstance(value, torch.Tensor) and value.ndim else 1
        if not isinstance(n_rows, Integral) or n_rows < 0:
            raise ValueError(f"n_rows must be an integer of at least 0, got {n_rows!r}.")
        if n_rows:
            self._fold(value, int(n_rows))

    def compute(self) -> tuple[Nested, int]:
        """Return the accumulated value and the number of rows.

        Returns
        -------
        value : number or torch.Tensor
        n_rows : int
        """
        values, counts = self._gather()
        value = functools.reduce(self.op, values)
        if isinstance(value, torch.Tensor):
            # A copy, which later updates cannot change. Workers exchange values on the CPU.
            value = value.to(getattr(self._value, "device", self.device), copy=True)
        return value, sum(counts)

    def _fold(self, value: Nested, n_rows: int) -> None:
        if self._value is None:
            self._value = value
        else:
            self._value = self.op(self._value, value)
        self._n_rows += n_rows

    def _gather(self) -> tuple[list[Nested], list[int]]:
        """Return the values and the row counts of the workers that have any."""
        values = []
        counts = []
        for value, n_rows in current_workers().gather((self._value, self._n_rows)):
            if value is not None:
                values.append(value)
                counts.append(n_rows)
        if not values:
            raise ValueError("The Accumulator is empty: call update before compute.")
        return values, counts


def per_weight(total: Any, weight: Any) -> Any:
    """Divide a number or a tensor by a total weight, or by 1 where that is 0."""
    # For speed there is no `if`, which would have to wait for a tensor's device.
    return total / (weight + (weight == 0))


class WeightedMean:
    """The weighted mean of scalar tensors, over all workers."""

    _READ_EVERY = 256  # reading a value waits for an accelerator, so many are read at once

    def __init__(self) -> None:
        self.weight = 0.0  # of all workers, once `compute` has run
        self._total = 0.0
        self._weight = 0.0
        self._unread: list[tuple[torch.Tensor | float, torch.Tensor | float]] = []

    def update(self, value: torch.Tensor | float, weight: float | torch.Tensor) -> None:
        """Add a detached scalar."""
        if isinstance(value, float) and getattr(weight, "is_cpu", True):  # nothing to wait for
            self._total += value * float(weight)
            self._weight += float(weight)
            return
        if isinstance(value, torch.Tensor):
            value = value.clone()  # it may be a parameter or a reused buffer
        self._unread.append((value, weight))
        if len(self._unread) == self._READ_EVERY:
            self._read()

    def compute(self) -> float:
        """Return the mean; 0 if nothing had any weight, unless a value was not finite."""
        if self._unread:
            self._read()
        by_worker = current_workers().gather((self._total, self._weight))
        totals, weights = zip(*by_worker, strict=True)
        self.weight = sum(weights)
        return per_weight(sum(totals), self.weight)

    def _read(self) -> None:
        """Fetch the waiting values from their device, and add them."""
        values, weights = zip(*self._unread, strict=True)
        self._unread = []
        for value, weight in zip(_floats(values), _floats(weights), strict=True):
            self.update(value, weight)


def _floats(values: Sequence[Any]) -> list[float]:
    """Read numbers or scalar tensors; for speed, tensors of one device all at once."""
    devices = {getattr(value, "device", None) for value in values}
    if len(devices) == 1 and torch.is_tensor(values[0]):
        values = torch.stack(list(values)).tolist()
    return list(map(float, values))


class Collector:
    """Keeps nested batches on the CPU and joins them once, in linear time."""

    def __init__(self) -> None:
        self._batches = Accumulator(operator.iadd)  # of lists of batches
        self._keep = functools.partial(_Kept, bytearray())

    def update(self, data: Nested, n_rows: int) -> None:
        """Keep one batch."""
        kept = map_tensors(self._keep, data)
        self._batches._fold([(kept, n_rows)], n_rows)

    def batches(self) -> list[tuple[Nested, int]]:
        """Return all workers' batches with their row counts, in the order of the rows."""
        by_worker, _ = self._batches._gather()
        # Each worker has a share of every batch, so their lists are interleaved.
        in_order = itertools.chain.from_iterable(zip(*by_worker, strict=True))
        return [(map_leaves(_restored, data), n_rows) for data, n_rows in in_order if n_rows]

    def compute(self) -> Nested:
        """Return the batches joined row-wise."""
        return concatenate([data for data, _ in self.batches()])


class _Kept:
    """A copy of a tensor, which may be a view of something large or a buffer that is reused.

    All copies share one growing block of bytes. Small allocations that outlive their batches keep
    glibc from reusing the memory that the batches free, so that it would grow with all rows read.
    """

    def __init__(self, block: bytearray, tensor: torch.Tensor) -> None:
        self.block = block
        self.start = len(block)
        self.dtype = tensor.dtype
        self.shape = tuple(tensor.shape)
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(self.shape).copy_(tensor.detach().to_dense())
        block += flat.view(torch.uint8).numpy().data

    def tensor(self) -> torch.Tensor:
        flat = torch.empty(math.prod(self.shape), dtype=self.dtype, device="cpu")
        stored = memoryview(self.block)[self.start : self.start + flat.nbytes]
        flat.view(torch.uint8).numpy()[:] = stored
        return flat.view(self.shape)


def _restored(leaf: object) -> object:
    return leaf.tensor() if isinstance(leaf, _Kept) else leaf
