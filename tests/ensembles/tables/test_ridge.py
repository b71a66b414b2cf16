import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold

from netwrap._ensembles.tables.ridge import _ALPHAS, fit_ridge
from netwrap._ensembles.tables.splits import Split


@pytest.mark.parametrize("n_columns", [5, 90])
def test_it_is_a_search_over_scikit_learns_ridge(n_columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, n_columns))
    y = X[:, :2] + rng.normal(size=(60, 2))
    splits = [Split(*split) for split in KFold(3).split(X)]
    lines, final = fit_ridge(X, y, np.ones(60), splits, np.arange(60))
    grid = {"alpha": _ALPHAS}
    search = GridSearchCV(Ridge(), grid, cv=splits, scoring="neg_mean_squared_error").fit(X, y)
    np.testing.assert_allclose(final(X + 1), search.predict(X + 1), atol=1e-6)
    train = splits[0].train
    first = Ridge(**search.best_params_).fit(X[train], y[train])
    np.testing.assert_allclose(lines[0](X), first.predict(X), atol=1e-6)
