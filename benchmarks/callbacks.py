"""What callbacks and scorers cost, beyond the validation pass that feeds them."""

from torch.optim.lr_scheduler import ExponentialLR

from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import table_task
from netwrap.callbacks import EarlyStopping, LRScheduler


def workloads():
    task = table_task()
    # Patient and gentle enough that both fits run every epoch and reach the same accuracy.
    callbacks = [EarlyStopping(patience=task.epochs), LRScheduler(ExponentialLR, gamma=0.99)]
    yield Workload(
        "Early stopping, a scheduler and two scorers: 20,000 × 20, 20% held out, 5 epochs",
        task,
        {
            "validation only": fitting(netwrap_net, valid_split=0.2),
            "with callbacks": fitting(
                netwrap_net,
                valid_split=0.2,
                callbacks=callbacks,
                scoring=["accuracy", "neg_log_loss"],
            ),
        },
        [Target("with callbacks", "validation only", 1 / 1.1)],
        repeats=7,
    )
