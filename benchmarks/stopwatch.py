"""Time and peak memory of a block of code."""

import ctypes
import gc
import re
import time
from pathlib import Path


class Stopwatch:
    """Records ``seconds`` and ``peak_bytes``, the peak resident memory above the starting level.

    The kernel keeps the high-water mark, so nothing runs beside the timed code. That needs Linux
    with glibc; elsewhere ``peak_bytes`` is None.
    """

    seconds = None
    peak_bytes = None

    def __enter__(self):
        gc.collect()
        self._level = _reset_peak()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *exception):
        self.seconds = time.perf_counter() - self._start
        if self._level is not None:
            self.peak_bytes = max(0, _read_peak() - self._level)


def _reset_peak():
    try:
        # Otherwise pages freed by the previous contender would be reused and go uncounted.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _read_peak()
    except OSError:
        return None


def _read_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
