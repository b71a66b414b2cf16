"""Time netwrap's own rows here and in another checkout, in turns.

    python -m benchmarks.against ../earlier training prediction

Both run this checkout's workloads, each in a process of its own, on one thread.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.__main__ import THREAD_VARIABLES

OTHERS = ("loop", "skorch", "Lightning", "scikit-learn", "bare torch", "onnxruntime")


def use(checkout):
    sys.path.insert(0, str(checkout))
    importlib.import_module("netwrap")
    sys.path.pop(0)


@functools.cache
def workloads(family):
    return list(importlib.import_module(f"benchmarks.{family}").workloads())


def rows(family):
    return [
        (index, workload.title, name)
        for index, workload in enumerate(workloads(family))
        for name in workload.contenders
        if not any(other in name for other in OTHERS)
    ]


def seconds(family, index, name, seed):
    from benchmarks.stopwatch import Stopwatch

    workload, watch = workloads(family)[index], Stopwatch()
    workload.contenders[name](workload.task, seed, watch)
    return watch.seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("families", nargs="+")
    parser.add_argument("--seconds", type=float, default=4, help="to spend on each row, at least")
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    arguments = parser.parse_args()
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    spawn, here = multiprocessing.get_context("spawn"), Path(__file__).parents[1]
    pools = [ProcessPoolExecutor(1, spawn, use, [path]) for path in (arguments.checkout, here)]
    print("| row | there | here | time, here over there |\n|---|--:|--:|--:|")
    for family in arguments.families:
        for index, title, name in pools[1].submit(rows, family).result():
            if not re.search(arguments.only, f"{title}: {name}"):
                continue
            end = time.monotonic() + arguments.seconds
            pairs = []  # the first is a warm-up
            while len(pairs) < 3 or time.monotonic() < end:
                turns = pools[:: (-1) ** len(pairs)]
                times = {
                    p: p.submit(seconds, family, index, name, len(pairs)).result() for p in turns
                }
                pairs.append([times[pool] for pool in pools])
            there, ours = (1000 * median(times) for times in zip(*pairs[1:], strict=True))
            ratio = median(b / a for a, b in pairs[1:])
            print(f"| {title}: {name} | {there:.4g} ms | {ours:.4g} ms | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
