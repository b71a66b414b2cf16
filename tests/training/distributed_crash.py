"""A worker for test_distributed.py. On the first attempt, worker 1 is killed inside epoch 3."""

import os
import pickle
import signal
import sys
from pathlib import Path

from netwrap.callbacks import Callback, Checkpoint
from tests.training.distributed_scenarios import (
    LABELS,
    RANK,
    WEIGHTS,
    X,
    build,
    normalizing,
    outcome,
)


class Crash(Callback):
    def __init__(self, armed):
        self.armed = armed

    def on_train_begin(self, ctx):
        self.first_epoch = ctx.epoch + 1

    def on_step_end(self, ctx, optimizer_name):
        first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if self.armed and first_attempt and RANK == 1 and ctx.step == 7:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(checkpoints, armed):
    chosen = [Checkpoint(checkpoints, resume=True), Crash(armed)]
    net = build(True, module=normalizing, max_epochs=5, callbacks=chosen).fit(X, LABELS, WEIGHTS)
    return outcome(net), net.callbacks_["Crash"].first_epoch


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = fit(folder / "broken", armed=True), fit(folder / "unbroken", armed=False)
    (folder / f"{RANK}.pickle").write_bytes(pickle.dumps(results))
