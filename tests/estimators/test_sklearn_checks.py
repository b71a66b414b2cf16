"""scikit-learn's own checks."""

import pytest
from sklearn.utils import estimator_checks

from netwrap import NeuralNetClassifier, NeuralNetRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DEFAULTS = [NeuralNetClassifier, NeuralNetRegressor]
_ORDER = "a matrix product sums in another order for other rows; the check allows only 1e-7"
_REPEATS = "a weight rounds otherwise than repeated rows do; the check allows only 1e-7"
# They fail by float32's own rounding, and pass in float64. docs/limits.md names them.
EXPECTED_IN_FLOAT32 = {
    "check_methods_sample_order_invariance": _ORDER,
    "check_methods_subset_invariance": _ORDER,
    "check_sample_weight_equivalence_on_dense_data": _REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": _REPEATS,
}


def failed_checks(estimator, expected=None):
    results = estimator_checks.check_estimator(
        estimator, expected_failed_checks=expected, on_fail=None, on_skip=None
    )
    assert len(results) > 50
    return {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_check_passes_in_float64(kind):
    net = kind(precision="64")
    assert failed_checks(net) == {}
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, net)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_exact_defaults_fail_only_by_rounding(kind):
    assert failed_checks(kind(), EXPECTED_IN_FLOAT32) == {}
