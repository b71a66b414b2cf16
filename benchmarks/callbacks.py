"""What callbacks and scorers cost, beyond the validation pass that feeds them."""

from torch.optim.lr_scheduler import ExponentialLR

from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.loops import data_loader
from benchmarks.tasks import table_task
from netwrap.callbacks import Callback, EarlyStopping, LRScheduler


class Losses(Callback):
    def on_train_begin(self, ctx):
        self.losses_ = []


class EpochLosses(Losses):
    def on_epoch_end(self, ctx):
        self.losses_.append(ctx.history[-1, "train_loss"])


class BatchLosses(Losses):
    def on_batch_end(self, ctx, batch, output):
        self.losses_.append(output["loss"].item())


def fitting_on(make_data):
    def contender(task, seed, watch):
        net, data = netwrap_net(task, seed), make_data(task)
        with watch:
            net.fit(data)
        return net.score(task.X_test, task.y_test)

    return contender


def workloads():
    task = table_task()
    yield Workload(
        "Users' code between the steps: 20,000 × 20, MLP 64-64, batch 128, 5 epochs",
        task,
        {
            "arrays, no callback": fitting(netwrap_net),
            "on_epoch_end": fitting(netwrap_net, callbacks=[EpochLosses()]),
            "on_batch_end": fitting(netwrap_net, callbacks=[BatchLosses()]),
            "TensorDataset": fitting_on(lambda task: data_loader(task).dataset),
            "DataLoader": fitting_on(data_loader),
        },
        [
            Target("on_epoch_end", "arrays, no callback", 0.85),
            Target("on_batch_end", "arrays, no callback", 0.7),
            Target("TensorDataset", "arrays, no callback", 0.85),
        ],
        repeats=15,
    )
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
