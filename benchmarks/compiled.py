"""``compile=True``: its speed, and how much training repays the wait. And a long default fit."""

import math
from dataclasses import replace
from functools import partial

from benchmarks.architectures import USUAL
from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.loops import plain_loop
from benchmarks.tasks import table_task

COMPILED = "netwrap, compiled"


def break_even(task, results):
    compiled = results[COMPILED]
    # The warm-up is the same fit, and the only one that has to compile.
    wait = compiled.warm_up_seconds - compiled.seconds
    steps = task.epochs * math.ceil(len(task.X) / task.batch_size)
    verdicts = []
    for name in ("plain loop", "netwrap"):
        saved = (results[name].seconds - compiled.seconds) / steps
        when = f"after {wait / saved:,.0f} steps" if saved > 0 else "never"
        verdicts.append(f"{when} against {name}")
    return f"Compiling took {wait:.1f} s with an empty cache. Break-even: {'; '.join(verdicts)}."


def workloads():
    task = table_task()
    yield Workload(
        "Compiled step: 20,000 × 20, MLP 64-64, Adam, batch 128, 5 epochs",
        task,
        {
            "plain loop": plain_loop,
            "netwrap": fitting(netwrap_net),
            COMPILED: fitting(netwrap_net, compile=True),
        },
        [Target(COMPILED, "plain loop", 10)],
        repeats=3,
        remark=partial(break_even, task),
    )
    recurrent = USUAL["GRU 32"]()
    yield Workload(
        "A long default fit: GRU 32, batch 64, 1,000 epochs",
        replace(recurrent, epochs=1000),
        {"plain loop": plain_loop, "netwrap": fitting(netwrap_net)},
        [Target("netwrap", "plain loop", 2)],
        warm_up_task=recurrent.shortened(),
        repeats=1,
    )
