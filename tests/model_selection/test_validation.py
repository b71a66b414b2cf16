"""`cross_val_predict`, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as plain

from netwrap import NeuralNetRegressor
from netwrap._packs.pack import Pack
from netwrap.model_selection import cross_val_predict
from tests.packs.test_packs import Residual, X, Y, classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NAMES = pd.Series(np.array(["c", "a", "b"])[Y])
RARE = np.where(np.arange(70) == 0, 7, 10 * Y + 5)  # the first fold does not train on the label 7


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize(
    "net, y, options",
    [
        (classifier(Residual), NAMES, {}),
        (classifier(Residual), NAMES, {"method": "predict_proba"}),
        (classifier(), RARE, {"method": "predict_proba", "cv": plain.KFold(4)}),
        (classifier(class_weight={0: 3, 1: 1, 2: 1}), Y + 1, {"method": "predict_proba"}),
        (classifier(), X[:, :2] > 0, {"method": "predict_proba"}),
        (classifier(), Y, {"method": "predict_proba", "params": {"sample_weight": 1 + Y}}),
        (classifier(estimator=NeuralNetRegressor), X[:, 0], {"cv": plain.GroupKFold(3)}),
    ],
    ids=["labels", "probabilities", "rare", "class weights", "multilabel", "weights", "groups"],
)
def test_each_row_gets_scikit_learns_prediction_from_a_pack(net, y, options, monkeypatch):
    sizes, train = [], Pack.train_until_one_is_due
    monkeypatch.setattr(
        Pack,
        "train_until_one_is_due",
        lambda pack, *args: sizes.append(len(pack.members)) or train(pack, *args),
    )
    options = {"cv": 3, **options}
    if isinstance(options["cv"], plain.GroupKFold):
        options["groups"] = np.arange(70) // 9
    result, expected = (
        f(net, X, y, **options) for f in (cross_val_predict, plain.cross_val_predict)
    )
    assert sizes == [3] and result.dtype == expected.dtype
    if result.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, atol=1e-6)
    else:
        np.testing.assert_array_equal(result, expected)


def test_splits_that_are_no_partition_are_refused():
    with pytest.raises(ValueError, match="only works for partitions"):
        cross_val_predict(classifier(), X, Y, cv=plain.ShuffleSplit(3, random_state=0))
