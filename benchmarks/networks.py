"""Small transformers, recurrent networks, CNNs and table models, against the loops for them."""

from benchmarks.architectures import OTHERS, USUAL
from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.loops import compiled_loop, plain_loop, tuned_loop

CONTENDERS = {
    "plain loop": plain_loop,
    "hand-tuned loop": tuned_loop,
    "netwrap": fitting(netwrap_net),
}
COMPILING = {
    "hand-tuned loop, torch.compile": compiled_loop,
    "netwrap, compiled": fitting(netwrap_net, compile=True),
}


def workloads():
    for name, make_task in {**USUAL, **OTHERS}.items():
        task = make_task()
        yield Workload(
            f"Networks: {name}, batch {task.batch_size}, {task.epochs} epochs",
            task,
            {**CONTENDERS, **COMPILING} if name in USUAL else CONTENDERS,
            [Target("netwrap", "plain loop", 1.1)],
            warm_up_task=task.shortened(),
            repeats=3,
            # Each contender has its own order of rows and masks, which moves a score by points.
            tolerance=0.05,
        )
