"""Members that differ in the width of their input, against scikit-learn's own search."""

import numpy as np
import pytest
import torch
from sklearn import model_selection as plain
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

from netwrap.callbacks import EarlyStopping
from netwrap.model_selection import GridSearchCV
from tests.packs.test_dropout import packs, using
from tests.packs.test_packs import (
    Y,
    assert_one_pack,
    classifier,
    packs_of_two,  # noqa: F401
    summary,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


CODES = np.column_stack([Y, np.arange(70) // 12, np.arange(70) % 5])
FOLDS = [(np.arange(n), np.arange(55, 70)) for n in (49, 33, 42)]  # with 13, 11 and 12 columns


def compare_one_hot(net, grid):
    def scoring(pipeline, X, y):
        return summary(pipeline[-1], pipeline[0].transform(X), y)

    pipeline = Pipeline([("hot", OneHotEncoder(handle_unknown="ignore")), ("net", net)])
    grid = {f"net__{name}": values for name, values in grid.items()}
    options = {"cv": FOLDS, "scoring": scoring, "refit": False, "error_score": "raise"}
    ours, theirs = (
        search(pipeline, grid, **options).fit(CODES, Y)
        for search in (GridSearchCV, plain.GridSearchCV)
    )
    for key in (key for key in theirs.cv_results_ if key.startswith("split")):
        np.testing.assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], 1e-6, 1e-6)
    return ours


class WideAndDeep(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.deep = nn.Sequential(nn.Linear(in_features, 12), nn.ReLU(), nn.Linear(12, 3))
        self.wide = nn.Linear(in_features, 3, bias=False)

    def forward(self, x):
        return (self.deep(x.flatten(1)) + self.wide(x)).view(x.size(0), -1)


@pytest.mark.parametrize(
    "net, grid",
    [
        (classifier(), {"module__dropout": [0.1, 0.3]}),
        (classifier(WideAndDeep), {"clip_grad_norm": [None, 0.1], "optimizer__weight_decay": [1]}),
        (classifier(WideAndDeep, optimizer=torch.optim.SGD), {"optimizer__momentum": [0, 0.9]}),
        (classifier(WideAndDeep, optimizer=torch.optim.RMSprop), {}),
        (classifier(max_epochs=8, callbacks=[EarlyStopping(patience=1)]), {"lr": [0.01, 0.5]}),
    ],
)
def test_widths_differ(net, grid):
    assert_one_pack(compare_one_hot(net, grid))


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.first(x - x.mean(1, keepdim=True)),
        lambda m, x: m.first(m.drop(x)),
        lambda m, x: m.first(x) / x.shape[1],
        lambda m, x: m.first(x) / x.size(1),
        lambda m, x: m.first(x) / m.n,
        lambda m, x: m.first(x) / m.first.in_features,
        lambda m, x: m.first(x) + m.first.weight.mean(),
        lambda m, x: m.first(x) + torch.cat([x, x], 1)[:, -8:],
    ],
)
def test_code_that_would_see_the_padding_is_packed_by_width(use):
    search = compare_one_hot(classifier(using(use)), {"lr": [0.01, 0.03]})
    assert packs(search) == [0, 1, 2] * 2
