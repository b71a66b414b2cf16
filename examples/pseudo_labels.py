"""What the recipes gain on digits with 50 labels: `python examples/pseudo_labels.py [seeds]`.

Each seed draws its own 50 labelled, 1,247 unlabeled and 500 test images.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Mixup, PseudoLabel, SignalAnnealing


def accuracies(seed):
    """Return each recipe's test accuracy on one split."""
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=500, stratify=y, random_state=seed)
    X, X_unlabeled, y, _ = train_test_split(X, y, train_size=50, stratify=y, random_state=seed)
    pseudo = PseudoLabel(X_unlabeled)
    settings = {
        "labels only": {},
        # Pseudo-labels add steps to each epoch; this shows what more steps alone would give.
        "labels only, ten times the epochs": {"max_epochs": 2000},
        "PseudoLabel": {"callbacks": [pseudo]},
        "Mixup": {"callbacks": [Mixup()]},
        "SignalAnnealing": {"callbacks": [SignalAnnealing()]},
        "PseudoLabel and Mixup": {"callbacks": [pseudo, Mixup()]},
        "all three": {"callbacks": [pseudo, Mixup(), SignalAnnealing()]},
    }
    return {
        name: NeuralNetClassifier(random_state=seed, **params).fit(X, y).score(X_test, y_test)
        for name, params in settings.items()
    }


if __name__ == "__main__":
    runs = [accuracies(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 10)]
    percent = {name: 100 * np.array([run[name] for run in runs]) for name in runs[0]}
    print("| recipe | accuracy, % | gain, points | worst and best gain | seeds that gain |")
    print("|---|---|---|---|---|")
    for name, values in percent.items():
        gain = values - percent["labels only"]
        print(
            f"| {name} | {values.mean():.1f} ± {values.std():.1f} | {gain.mean():+.1f} "
            f"| {gain.min():+.1f}, {gain.max():+.1f} | {(gain > 0).sum()} of {len(runs)} |"
        )
