"""Threads that take the steps of several packs at once.

Most kernels of a step are too small for torch to divide among cores. They release the interpreter's
lock, though, so whole packs can run side by side. Each thread gets its share of torch's threads.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

_T = TypeVar("_T")
_POLL_SECONDS = 0.1  # on some systems, a wait without a limit does not wake for Ctrl-C


def available_threads() -> int:
    """Return how many threads may take steps at once."""
    count = torch.get_num_threads()
    if count == 1 or torch.is_autocast_enabled("cpu"):  # other threads would not be under autocast
        return 1
    return count if _can_limit_threads() else 1


@contextlib.contextmanager
def limiting_threads(count: int) -> Iterator[None]:
    """Let torch's kernels use `count` threads when this thread calls them.

    `torch.set_num_threads` would also set the default of all later threads. So this calls OpenMP
    and MKL, which torch's private extension module has loaded.
    """
    before = torch.get_num_threads()  # at its first call in a thread, torch sets both limits
    libraries = ctypes.CDLL(torch._C.__file__)
    with contextlib.ExitStack() as undo:
        libraries.omp_set_num_threads(count)
        undo.callback(libraries.omp_set_num_threads, before)
        if torch.backends.mkl.is_available():
            set_for_mkl = libraries.MKL_Set_Num_Threads_Local
            undo.callback(set_for_mkl, set_for_mkl(count))
        yield


@functools.cache
def _can_limit_threads() -> bool:
    """Tell whether this build of torch has those functions, and follows them."""
    try:
        with limiting_threads(1):
            return torch.get_num_threads() == 1
    except (AttributeError, OSError):
        return False


class Threads:
    """Runs jobs side by side. Leaving the block, as by Ctrl-C, sets `stop` and waits for them."""

    def __init__(self, count: int) -> None:
        self.stop = threading.Event()  # a job looks at it between its steps
        self.python_lock = threading.Lock()  # held while the user's code takes a step
        self._budget = torch.get_num_threads()
        self._pool = concurrent.futures.ThreadPoolExecutor(count)  # which starts them when needed

    def run(self, jobs: Sequence[Callable[[], _T]]) -> list[_T]:
        """Return the results in order, or raise the error of the first job that has one."""
        if len(jobs) == 1:
            return [jobs[0]()]
        share = self._budget // len(jobs)
        futures = [self._pool.submit(_run_with_threads, job, share) for job in jobs]
        while concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
            pass
        for future in futures:
            if isinstance(future.exception(), KeyboardInterrupt):  # no error may hide it
                future.result()
        return [future.result() for future in futures]

    def __enter__(self) -> "Threads":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop.set()
        self._pool.shutdown()


def _run_with_threads(job: Callable[[], _T], count: int) -> _T:
    with limiting_threads(count):
        return job()
