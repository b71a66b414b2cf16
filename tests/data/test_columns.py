import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.support import classifier


@pytest.mark.parametrize("library", ["pandas", "nullable", "polars"])
def test_frames_with_bool_and_integer_columns(library, blobs):
    X, y = blobs
    columns = {"x": X[:, 0].astype(float), "flag": X[:, 1] > 1, "count": X[:, 2].astype(int)}
    frame = pl.DataFrame(columns) if library == "polars" else pd.DataFrame(columns)
    frame = frame.convert_dtypes() if library == "nullable" else frame
    array = np.column_stack(list(columns.values()))
    expected = classifier().fit(array, y).predict_proba(array)
    np.testing.assert_array_equal(classifier().fit(frame, y).predict_proba(frame), expected)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": [1.0, 2.0], "odd": ["1", "2"]}),
        pd.DataFrame({"x": [1.0, 2.0], "odd": pd.Categorical([1, 2])}),
        pd.DataFrame({"x": [1.0, 2.0], "odd": pd.date_range("2020", periods=2)}),
        pl.DataFrame({"x": [1.0, 2.0], "odd": ["1", "2"]}),
    ],
)
def test_a_column_that_is_not_numeric_is_named(frame):
    with pytest.raises(ValueError, match="'odd'.*ColumnTransformer"):
        classifier().fit(frame, [0, 1])
