"""scikit-learn's own checks."""

import pytest
from sklearn.utils import estimator_checks

from netwrap import NeuralNetClassifier, NeuralNetRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DEFAULTS = [NeuralNetClassifier, NeuralNetRegressor]
# They compare results to 1e-7, which is float32's own rounding. docs/limits.md names them.
ROUNDING = {
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_sample_weight_equivalence_on_dense_data",
    "check_sample_weight_equivalence_on_sparse_data",
}


def failed_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 50
    return {r["check_name"]: r["exception"] for r in results if r["status"] in ("failed", "xfail")}


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize(
    "params",
    [
        pytest.param({"max_epochs": 20, "lr": 0.01}, id="short"),
        pytest.param({}, id="defaults", marks=pytest.mark.slow),
    ],
)
def test_every_check_passes_in_float64(kind, params):
    net = kind(precision="64", **params)
    assert failed_checks(net) == {}
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, net)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEFAULTS)
def test_only_rounding_fails_in_float32(kind):
    assert failed_checks(kind()).keys() <= ROUNDING
