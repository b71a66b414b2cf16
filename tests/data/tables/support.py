"""Shortcuts for encoding one column."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from netwrap._data.tables.encoding import TableEncoding


def table(column, name="x"):
    """Make a table of one column, in the column's own library."""
    if isinstance(column, pl.Series):
        return column.alias(name).to_frame()
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return pa.table({name: column})
    return pd.DataFrame({name: column})


def learn(column, categorical=False, **kwargs):
    return TableEncoding.learn(table(column), ["x"] if categorical else None, **kwargs)


def encode(encoding, column):
    return np.hstack(encoding.transform(table(column), np.float64))
