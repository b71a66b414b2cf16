import numpy as np
import pandas as pd
import pytest

from netwrap import NeuralNetRegressor, TabularMLP, TabularRegressor
from netwrap._checks.totals import check_totals

RNG = np.random.default_rng(0)
SHOPS = pd.DataFrame({"shop": RNG.choice([*"abc"], 60), "area": RNG.gamma(3, 50, 60).round(1)})
SALES = SHOPS["area"].to_numpy() * 3


@pytest.mark.parametrize("model", [TabularRegressor(n_members=2), NeuralNetRegressor(TabularMLP)])
@pytest.mark.parametrize(("area", "where"), [(SHOPS["area"].sum(), "column 'area'"), (None, "y")])
def test_a_row_of_totals_is_named(model, area, where):
    X = pd.DataFrame([*SHOPS.to_dict("records"), {"shop": "Total", "area": area}])
    y = np.append(SALES, SALES.sum())
    with pytest.raises(ValueError, match=f"Row 60 of X, the last, .* in {where}, .*'totals_row'"):
        model.set_params(max_epochs=1).fit(X, y)
    with pytest.raises(ValueError, match="Row 0 of X, the first"):
        model.fit(X[::-1], y[::-1])
    check_totals({"skip_checks": ["totals_row"]}, X, y)
    check_totals({}, X[:-1], y[:-1])


@pytest.mark.parametrize(
    "column",
    [
        np.append(SALES, 0.999 * SALES.sum()),  # an outlier
        np.append(SALES - SALES.mean(), 0),  # centered
        np.array([1, 1, 1] + [0] * 50 + [3]),  # rare counts
        np.zeros(50),
    ],
)
def test_other_large_or_fitting_values_pass(column):
    check_totals({}, column[:, None], column)


@pytest.mark.parametrize("end", [[SALES.sum().round()], [SALES.sum(), np.nan]])
def test_totals_may_be_rounded_or_have_a_note_below(end):
    column = pd.DataFrame({"sales": np.append(SALES, end)})
    for X, y in (column, None), (column.isna(), column):
        with pytest.raises(ValueError, match="Row 60 of X"):
            check_totals({}, X, y)
