"""Run contenders side by side."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from benchmarks.stopwatch import Stopwatch

TOLERANCE = 0.01

# Runs have a fixed length; stopping before convergence is the intent.
warnings.filterwarnings("ignore", category=ConvergenceWarning)

# Does the job with the task and seed, the part that counts inside `with watch`; returns a score.
Contender = Callable[[Any, int, Stopwatch], float]


@dataclass(frozen=True)
class Target:
    """``contender`` should be at least ``speedup`` times as fast as ``reference``."""

    contender: str
    reference: str
    speedup: float


@dataclass(frozen=True)
class Result:
    seconds: float
    spread: float
    warm_up_seconds: float | None
    peak_bytes: float | None
    score: float


@dataclass(frozen=True)
class Workload:
    """One table. The first contender is the baseline."""

    title: str
    task: Any
    contenders: dict[str, Contender]
    targets: Sequence[Target] = ()
    warm_up: bool = True
    warm_up_task: Any = None  # A shorter stand-in, where a whole extra round is too slow.
    repeats: int = 5
    min_repeats: int = 1  # The seeds it takes for mean scores to be comparable.
    calls: int = 1  # How often the timed block repeats a call too short to time alone.
    metric: str = "accuracy"
    check: str | None = "equal"  # Against the baseline's score: "equal", "no worse" or None.
    tolerance: float = TOLERANCE
    remark: Callable[[dict[str, Result]], str] | None = None


def compare(workload, repeats=None):
    """Return each contender's median time, median peak memory and mean score."""

    def run(name, task, seed):
        watch = Stopwatch()
        return watch, workload.contenders[name](task, seed, watch)

    names = list(workload.contenders)
    warm_ups = dict.fromkeys(names)
    if workload.warm_up:
        task = workload.task if workload.warm_up_task is None else workload.warm_up_task
        warm_ups = {name: run(name, task, 0)[0].seconds for name in names}
    runs = {name: [] for name in names}
    for seed in range(max(repeats or workload.repeats, workload.min_repeats)):
        # Interleaved and rotated, so that drift in the machine's speed favours nobody.
        first = seed % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(run(name, workload.task, seed))
    return {name: _summarize(runs[name], warm_ups[name], workload.calls) for name in names}


def disagreeing(workload, results):
    """Return the contenders whose score is too far from the baseline's."""
    if workload.check is None:
        return []
    baseline = next(iter(results.values())).score
    lowest = baseline - workload.tolerance
    highest = baseline + workload.tolerance if workload.check == "equal" else float("inf")
    return [name for name, result in results.items() if not lowest <= result.score <= highest]


def _summarize(runs, warm_up_seconds, calls):
    times = [watch.seconds / calls for watch, _ in runs]
    peaks = [watch.peak_bytes for watch, _ in runs]
    return Result(
        seconds=median(times),
        spread=max(times) - min(times),
        warm_up_seconds=warm_up_seconds,
        peak_bytes=None if None in peaks else median(peaks),
        score=mean(float(score) for _, score in runs),
    )
