"""``fit`` against hand-written loops and other libraries."""

import logging
import warnings

import lightning

from benchmarks.estimators import fitting, netwrap_net, sklearn_mlp, skorch_net
from benchmarks.harness import Target, Workload
from benchmarks.loops import data_loader, plain_loop, tuned_loop
from benchmarks.tasks import block_cnn_task, mnist_cnn_task, mnist_mlp_task, table_task

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class LightningClassifier(lightning.LightningModule):
    def __init__(self, task, module):
        super().__init__()
        self.task = task
        self.module = module

    def training_step(self, batch):
        X, y = batch
        return self.task.loss(self.module(X), y)

    def configure_optimizers(self):
        return self.task.optimizer(self.parameters(), lr=self.task.lr)


def lightning_trainer(task, seed, watch):
    module = task.module(seed)
    # Barebones turns off logging, checkpoints and the progress bar: Lightning at its fastest.
    trainer = lightning.Trainer(max_epochs=task.epochs, accelerator="cpu", barebones=True)
    with watch:
        trainer.fit(LightningClassifier(task, module), data_loader(task))
    return task.accuracy(module)


def workloads():
    contenders = {
        "plain loop": plain_loop,
        "hand-tuned loop": tuned_loop,
        "skorch": fitting(skorch_net),
        "Lightning": lightning_trainer,
        "netwrap": fitting(netwrap_net),
    }
    table, digits, images = table_task(), mnist_mlp_task(), mnist_cnn_task()
    yield Workload(
        "Training: 20,000 × 20, MLP 64-64, Adam, batch 128, 5 epochs",
        table,
        {**contenders, "scikit-learn's MLP": fitting(sklearn_mlp)},
        [Target("netwrap", "plain loop", 4.5), Target("netwrap", "scikit-learn's MLP", 1)],
        warm_up_task=table.shortened(),
        repeats=3,
    )
    yield Workload(
        "Training: 3,500 MNIST digits, 784-128-10 with BatchNorm and dropout, Adam, 8 epochs",
        digits,
        contenders,
        [Target("netwrap", "plain loop", 1.6)],
        warm_up_task=digits.shortened(),
        repeats=3,
        min_repeats=3,
    )
    yield Workload(
        "Training: 1,280 MNIST digits, CNN, Adadelta, 1 epoch",
        images,
        contenders,
        [Target("netwrap", "plain loop", 1)],
        warm_up_task=images.shortened(),
        repeats=3,
    )
    blocks = block_cnn_task()
    yield Workload(
        "Training: 1,280 images of 3 × 32 × 32, three Conv-BatchNorm-pool blocks, SGD, 1 epoch",
        blocks,
        contenders,
        [Target("netwrap", "plain loop", 1.35)],
        warm_up_task=blocks.shortened(),
        repeats=3,
    )
