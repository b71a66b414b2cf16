"""What the processes of one fit exchange. A fit in one process exchanges nothing."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    """A single process. `_training.distributed` has the version for several."""

    rank = 0
    count = 1

    def gather(self, value: T) -> list[T]:
        """Return every worker's `value`, in order of rank."""
        return [value]

    def from_main(self, value: T) -> T:
        """Return the main worker's `value`."""
        return value

    def share(self, items: Iterable[T]) -> Iterable[T]:
        """Yield, on every worker, the items that the main worker reads."""
        return items

    def total(self, value: Any) -> Any:
        """Sum a number, a tensor or a list of numbers over the workers."""
        return value

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make these the workers that accumulators are reduced over."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


ALONE = Workers()
_current: ContextVar[Workers] = ContextVar("workers", default=ALONE)


def current_workers() -> Workers:
    """Return the workers of the fit that is running."""
    return _current.get()
