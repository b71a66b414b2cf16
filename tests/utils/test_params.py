import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_set_params_only_stores(blobs):
    net = classifier().fit(*blobs)
    expected = net.predict_proba(blobs[0])
    net.set_params(module__hidden=(16,), module__lambda_=1, nonsense=2, precision="64")
    np.testing.assert_array_equal(net.predict_proba(blobs[0]), expected)
    assert clone(net).get_params() == net.get_params()
    with pytest.raises(NotFittedError):
        clone(net).predict(blobs[0])


def test_an_assigned_prefixed_attribute_counts(blobs):
    net = classifier()
    net.module__hidden = (7,)
    assert clone(net).fit(*blobs).module_[0].out_features == 7
