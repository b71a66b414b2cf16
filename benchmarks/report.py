"""Results as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.harness import disagreeing

LIBRARIES = ("netwrap", "torch", "scikit-learn", "numpy", "skorch", "lightning")


def heading(threads):
    title = "One thread" if threads == "1" else f"Default threads ({torch.get_num_threads()})"
    versions = ", ".join(f"{name} {_version(name)}" for name in LIBRARIES)
    machine = f"{_cpu_name()}, {os.cpu_count()} logical cores, {platform.system()}"
    return f"## {title}\n\n{machine}. Python {platform.python_version()}, {versions}.\n"


def section(workload, results):
    baseline = next(iter(results.values()))
    lines = [
        f"### {workload.title}\n",
        f"| contender | median time | max − min | speed | peak memory | {workload.metric} |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, result in results.items():
        memory = "n/a" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:.1f} MB"
        spread = _duration(result.spread) if result.spread else "n/a"
        lines.append(
            f"| {name} | {_duration(result.seconds)} | {spread} "
            f"| {baseline.seconds / result.seconds:.2f}× | {memory} | {result.score:.3f} |"
        )
    notes = [_verdict(target, results) for target in workload.targets]
    if workload.remark:
        notes.append(workload.remark(results))
    notes += [
        f"**FAILED**: {name}'s {workload.metric} is over {workload.tolerance} off the baseline's."
        for name in disagreeing(workload, results)
    ]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes), ""])


def _verdict(target, results):
    speedup = results[target.reference].seconds / results[target.contender].seconds
    if target.speedup >= 1:
        claim = f"{speedup:.2f}× the speed of {target.reference} (at least {target.speedup:g}×)"
    else:
        limit = 1 / target.speedup
        claim = f"{1 / speedup:.2f}× the time of {target.reference} (at most {limit:.3g}×)"
    return f"{target.contender}: {claim}: {'met' if speedup >= target.speedup else '**missed**'}."


def _duration(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def _version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu_name():
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
