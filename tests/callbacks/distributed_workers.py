"""Under torchrun: each worker augments in its own way, and all are pruned together."""

import os

import optuna
import torch

from netwrap.callbacks import Augment, OptunaPruning
from tests.support import Spy, classifier, seen

if __name__ == "__main__":
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))
    trial = study.ask() if os.environ["RANK"] == "0" else None
    callbacks = [Augment(torch.rand_like), Spy(), OptunaPruning(trial)]
    net = classifier(callbacks=callbacks, distributed=True, device="cpu")
    try:
        net.fit(torch.ones(40, 5), torch.arange(40) % 2)
    except optuna.TrialPruned:
        print(f"<{net.n_iter_} {seen(net)[0].X[0, 0]}>")
