"""A tuple as `X`, against scikit-learn's functions on the same data in `Rows`."""

import numpy as np
import pytest
from sklearn import model_selection as plain
from sklearn.linear_model import LogisticRegression

from netwrap import Rows
from netwrap.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from tests.packs.test_packs import TwoInputs, X, Y, classifier, pytestmark  # noqa: F401

INPUTS = (X, np.arange(70) % 4)


def test_a_tuple_of_inputs_is_split_by_rows():
    net = classifier(TwoInputs, max_epochs=1)
    expected = plain.cross_val_score(net, Rows(INPUTS), Y, cv=3)
    np.testing.assert_allclose(cross_val_score(net, INPUTS, Y, cv=3), expected)
    search = GridSearchCV(net, {}, cv=3).fit(INPUTS, Y)
    assert search.best_score_ == pytest.approx(expected.mean())
    assert search.predict(INPUTS).tolist() == net.fit(INPUTS, Y).predict(INPUTS).tolist()
    expected = plain.cross_val_predict(net, Rows(INPUTS), Y, cv=3)
    assert cross_val_predict(net, INPUTS, Y, cv=3).tolist() == expected.tolist()


def test_a_tuple_of_rows_stays_one():
    expected = plain.cross_val_score(LogisticRegression(), tuple(X), Y, cv=3)
    np.testing.assert_allclose(cross_val_score(LogisticRegression(), tuple(X), Y, cv=3), expected)
