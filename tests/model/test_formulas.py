"""The formulas give scikit-learn's scores, to the bit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import _classification, get_scorer

from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore:The y_prob values do not sum")

NAMES = ("accuracy", "neg_log_loss")
LABELS = {
    "three": lambda y: y,
    "two": lambda y: y == 1,
    "many": lambda y: np.arange(len(y)) % 11 * 5,
    "text": lambda y: np.array(["c", "a", "b"])[y],
    "series": lambda y: pd.Series(np.array(["c", "a", "b"])[y], index=np.arange(len(y))[::-1]),
    "categories": lambda y: pd.Series(pd.Categorical.from_codes(y, ["c", "a", "b"])),
    "list": lambda y: y.tolist(),
}


def scores(X, y, precision="32", **arguments):
    scoring = {name: name for name in NAMES} | {f"{name}_": get_scorer(name) for name in NAMES}
    options = {"max_epochs": 6, "lr": 0.3, "valid_split": 0.3, "precision": precision}
    history = classifier(scoring=scoring, **options).fit(X, y, **arguments).history_
    return [[history[:, f"valid_{name}{end}"] for name in NAMES] for end in ("", "_")]


@pytest.mark.parametrize("precision", ["32", "64"])
@pytest.mark.parametrize("labels", LABELS)
def test_scores_are_scikit_learns_and_it_is_asked_once(blobs, monkeypatch, labels, precision):
    calls, check = [], _classification._check_targets
    monkeypatch.setattr(
        _classification, "_check_targets", lambda *a, **k: calls.append(1) or check(*a, **k)
    )
    ours, theirs = scores(blobs[0], LABELS[labels](blobs[1]), precision)
    assert ours == theirs
    assert len(calls) == 6 + 1


def test_weights_and_several_labels_a_row_are_left_to_scikit_learn(blobs):
    X, y = blobs
    for ours, theirs in (scores(X, y, sample_weight=1.0 + y), scores(X, np.eye(3, dtype=int)[y])):
        assert ours == theirs
