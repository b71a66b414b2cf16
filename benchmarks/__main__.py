"""Run the benchmarks and print Markdown tables.

The exit status is non-zero if a workload crashes or its contenders' scores disagree. A missed
speed target is only reported, because timings depend on what else the machine is doing.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import traceback

FAMILIES = (
    "defaults",
    "training",
    "networks",
    "deep",
    "prediction",
    "scaling",
    "callbacks",
    "gan",
    "research",
    "search",
    "compiled",
    "distributed",
    "tables",
    "tuned_tables",
)
# Their question has the same answer at any thread count, or fixes the count itself.
ONE_THREAD_ONLY = ("scaling", "distributed")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(FAMILIES)} (default: all)")
    parser.add_argument("--threads", choices=["1", "default"], help="default: each in turn")
    parser.add_argument("--repeats", type=int, help="timed rounds (default: set per workload)")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in FAMILIES:
            parser.error(f"unknown benchmark {name!r}; choose from {', '.join(FAMILIES)}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def run_families(names, threads, repeats):
    """Return the titles of what failed."""
    if threads == "1":
        os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    else:
        names = [name for name in names if name not in ONE_THREAD_ONLY]
    if not names:
        return []
    # Imported late: thread pools read their size when the libraries load.
    from benchmarks import harness, report

    print(report.heading(threads), flush=True)
    failures = []
    for name in names:
        try:
            family = importlib.import_module(f"benchmarks.{name}")
            if hasattr(family, "lines"):  # one report for all its workloads
                for line in family.lines():
                    print(line, flush=True)
                continue
            for workload in family.workloads():
                results = harness.compare(workload, repeats)
                print(report.section(workload, results), flush=True)
                if harness.disagreeing(workload, results):
                    failures.append(workload.title)
        except Exception:  # One broken family must not cost the others' figures.
            traceback.print_exc()
            failures.append(name)
    return failures


def main():
    arguments = parse_arguments()
    if arguments.threads is None:
        # A process each, so that thread pools and compiled code start fresh.
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--threads"]
        return int(any([subprocess.call([*command, threads]) for threads in ("1", "default")]))
    with tempfile.TemporaryDirectory() as cache:
        # Kernels left on disk by an earlier run would hide the compile time.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        failures = run_families(arguments.names or FAMILIES, arguments.threads, arguments.repeats)
    return f"Failed: {'; '.join(failures)}" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
