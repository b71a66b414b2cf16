import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import LabelEncoder
from torch import nn

from netwrap import (
    NeuralNet,
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetRegressor,
    TabularClassifier,
    TabularRegressor,
    pad_sequences,
)
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(60, 4))
AMOUNTS = 2 * X[:, 0] + 1
LABELS = (AMOUNTS > 1).astype(int)
QUICK = {"max_epochs": 1, "random_state": 0}
CLASSIFIERS = [
    NeuralNetClassifier(valid_split=0.2, **QUICK),
    TabularClassifier(n_members=2, **QUICK),
    NeuralNetEnsemble(NeuralNetClassifier(**QUICK), 2, folds=True),
]
REGRESSORS = [NeuralNetRegressor(valid_split=0.2, **QUICK), TabularRegressor(n_members=2, **QUICK)]


@pytest.mark.parametrize("model", [*CLASSIFIERS, *REGRESSORS, NeuralNet(**QUICK)])
def test_the_name_of_a_column_is_no_y(model):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(label=LABELS)
    with pytest.raises(ValueError, match=r"X.drop\(columns='label'\), X\['label'\]"):
        model.fit(frame, "label")
    assert model.fit(frame.drop(columns="label"), frame["label"]).n_features_in_ == 4


@pytest.mark.parametrize("model", CLASSIFIERS)
@pytest.mark.parametrize(
    "y", [AMOUNTS.astype(str), pd.Series(AMOUNTS).astype(str), AMOUNTS * 1e200]
)
def test_amounts_are_no_labels(model, y):
    with pytest.raises(ValueError, match="continuous.*60 different numbers.*NeuralNetRegressor"):
        model.fit(X, y)


def test_labels_that_look_like_amounts_pass():
    text = AMOUNTS.astype(str)
    with pytest.raises(ValueError, match="to_numeric"):
        NeuralNetRegressor().fit(X, text)
    assert NeuralNetRegressor(random_state=0).fit(X, text.astype(float)).score(X, AMOUNTS) > 0.9
    ratings = (np.arange(60) % 10 / 2).astype(str)
    for y in (ratings, np.arange(60).astype(str), LabelEncoder().fit_transform(text)):
        assert NeuralNetClassifier(**QUICK).fit(X, y).classes_.tolist() == sorted(set(y))


@pytest.mark.parametrize("model", REGRESSORS)
@pytest.mark.parametrize("unit", [1e200, -1e200, 1e-200])
def test_targets_whose_squares_are_no_floats_are_refused(model, unit):
    with pytest.raises(ValueError, match="y reaches .e.200.*Divide y"):
        model.fit(X, AMOUNTS * unit)


def test_other_units_change_no_prediction():
    net = NeuralNetRegressor(**QUICK)
    expected = net.fit(X, AMOUNTS).predict(X)
    for unit in (1e140, 1e-140):
        np.testing.assert_allclose(net.fit(X, AMOUNTS * unit).predict(X) / unit, expected, 1e-4)


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_a_missing_group_is_refused(model):
    names = [*"abcdefghij"] * 6
    with_none = [*names[:7], None, *names[8:]]
    for groups in (
        with_none,
        [*names[:7], np.nan, *names[8:]],
        pd.Series(with_none, dtype="string"),
        pd.Categorical(with_none),
        np.where(np.arange(60) == 7, np.nan, np.arange(60) % 10),
    ):
        with pytest.raises(ValueError, match="groups has a missing value in row 7"):
            model.fit(X, LABELS, groups=groups)
    with pytest.raises(ValueError, match="groups is 'person'"):
        model.fit(X, LABELS, groups="person")
    expected = model.fit(X, LABELS, groups=[*names[:7], "0", *names[8:]]).predict_proba(X)
    mixed = pd.Series([*names[:7], 0, *names[8:]])
    np.testing.assert_array_equal(model.fit(X, LABELS, groups=mixed).predict_proba(X), expected)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(3)

    def forward(self, a, b):
        return self.head(torch.cat([a, b], dim=1))


@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame])
def test_two_inputs_in_a_list_get_a_remedy_that_works(width, convert, blobs):
    a = convert(blobs[0][:, :2])
    b = convert(blobs[0][:, 2 : 2 + width])
    net = classifier(TwoInputs, lr=0.1)
    for model in (net, NeuralNetEnsemble(net, 2, folds=True)):
        with pytest.raises(ValueError, match=r"pass tuple\(X\)"):
            model.fit([a, b], blobs[1])
        assert model.fit(tuple([a, b]), blobs[1]).score((a, b), blobs[1]) > 0.95
    with pytest.raises(ValueError, match=r"pass tuple\(X\)"):
        net.fit((a, b), blobs[1], X_val=[a, b], y_val=blobs[1])
    with pytest.raises(ValueError, match=r"pass tuple\(X\)"):
        net.predict([a, b])


def test_a_list_of_as_many_arrays_as_targets_holds_rows():
    rows = list(np.random.default_rng(0).normal(size=(4, 4, 2)))
    module = nn.Sequential(nn.Flatten(), nn.Linear(8, 2))
    for params in ({}, {"loader__collate_fn": pad_sequences}):
        assert len(classifier(module, **params).fit(rows, [0, 1, 0, 1]).predict(rows)) == 4


def test_too_many_members_are_refused_at_once():
    with pytest.raises(ValueError, match="at most 1,000"):
        NeuralNetEnsemble(NeuralNetClassifier(), n_members=10**9).fit(X, LABELS)
    with pytest.raises(ValueError, match="at most 1,000"):
        TabularClassifier(n_members=1001).fit(X, LABELS)
