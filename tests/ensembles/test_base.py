"""What all ensembles share."""

import inspect
import pickle

import pytest
from sklearn.base import BaseEstimator

import netwrap
from netwrap._estimators.portable import Portable
from tests.support import classifier

ESTIMATORS = [
    value
    for value in vars(netwrap).values()
    if inspect.isclass(value) and issubclass(value, BaseEstimator)
]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_an_estimator_has_at_most_three_netwrap_bases(kind):
    bases = [base for base in kind.__mro__[1:] if base.__module__.startswith("netwrap")]
    assert len(bases) <= 3


@pytest.mark.parametrize("method", ["save", "load", "trim", "to_module", "encode", "export"])
def test_nets_and_ensembles_save_and_export_by_the_same_methods(method):
    kinds = set(ESTIMATORS) - {netwrap.NeuralNetTransformer}
    assert len(kinds) >= 8
    assert {getattr(kind, method) for kind in kinds} == {getattr(Portable, method)}


@pytest.mark.parametrize(
    "ensemble", [netwrap.NeuralNetEnsemble(classifier()), netwrap.TabularRegressor()]
)
def test_a_pickle_gets_the_parameters_that_it_lacks(ensemble):
    earlier = pickle.loads(pickle.dumps(ensemble))
    del earlier.skip_checks
    assert pickle.loads(pickle.dumps(earlier)).get_params()["skip_checks"] is None
