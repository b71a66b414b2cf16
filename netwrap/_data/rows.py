"""Dicts, tuples and datasets that scikit-learn can split."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from netwrap._utils.nested import map_leaves


class Rows:
    """Makes a dict, a tuple or a dataset splittable by scikit-learn's cross-validation.

    Parameters
    ----------
    data : dict, tuple or Dataset
        The fields of a dict or tuple must have the same number of rows.

    Attributes
    ----------
    shape : tuple
        ``(n_rows,)``.

    Examples
    --------
    >>> import numpy as np
    >>> rows = Rows({"a": np.arange(5), "b": np.arange(5) * 10})
    >>> rows[[0, 3]].data
    {'a': array([0, 3]), 'b': array([ 0, 30])}
    """

    def __init__(self, data: Any) -> None:
        if isinstance(data, IterableDataset | DataLoader):
            raise TypeError(f"A {type(data).__name__} has no rows to index; pass a Dataset.")
        self.data: Any = data.data if isinstance(data, Rows) else data
        len(self)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        counts: list[int] = []
        map_fields(lambda x: counts.append(x.shape[0] if sp.issparse(x) else len(x)), self.data)
        return same_count(counts, "The fields of X")

    def __getitem__(self, key: Any) -> Any:
        key = key[0] if isinstance(key, tuple) else key
        if isinstance(key, int | np.integer):
            return map_fields(lambda x: getattr(x, "iloc", x)[key], self.data)
        rows = np.arange(len(self))[key]
        return Rows(select_fields(self.data, rows))

    def __repr__(self) -> str:
        return f"Rows({len(self)} rows of a {type(self.data).__name__})"


def splittable(data: Any) -> Any:
    """Wrap in `Rows` a dict or a dataset of Hugging Face's, which scikit-learn would misread."""
    is_dict = isinstance(data, Mapping) and not sp.issparse(data)
    return Rows(data) if is_dict or (is_dataset(data) and not isinstance(data, Dataset)) else data


def is_dataset(data: Any) -> bool:
    """Tell whether `data` is one of torch's datasets, or fetches items as those do."""
    return isinstance(data, Dataset) or hasattr(type(data), "__getitems__")


def is_record(data: Any) -> bool:
    """Tell whether `data` holds fields. A list, or a tuple of numbers or tuples, holds rows."""
    return (isinstance(data, Mapping) and not sp.issparse(data)) or (
        isinstance(data, tuple)
        and any(getattr(x, "shape", ()) or isinstance(x, Mapping) or is_lazy(x) for x in data)
    )


def several_inputs_hint(X: Any) -> str:
    """Return a sentence for an error if `X` is a list of equally long arrays, and else nothing."""
    if not isinstance(X, list) or not X:
        return ""
    first_axis = getattr(X[0], "shape", ())[:1]
    if not first_axis or any(getattr(entry, "shape", ())[:1] != first_axis for entry in X):
        return ""
    return (
        f" A list holds rows. If its {len(X)} entries are the module's inputs, with "
        f"{first_axis[0]} rows each, pass tuple(X) or a dict."
    )


def is_lazy(value: Any) -> bool:
    """Tell whether `value` is a query for a frame, as a polars `LazyFrame` is."""
    return callable(getattr(type(value), "collect", None))


def map_fields(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each array-like of the user's `data`."""
    return map_leaves(function, data, is_leaf=lambda node: not is_record(node))


def select_fields(data: Any, rows: np.ndarray) -> Any:
    """Pick rows of each array-like of the user's `data`."""
    return map_fields(lambda field: None if field is None else _select(field, rows), data)


def _select(field: Any, rows: np.ndarray) -> Any:
    """Pick rows of one array-like by position, keeping its type."""
    if is_dataset(field):
        return Subset(field, rows.tolist())
    if isinstance(field, list | tuple):
        return [field[row] for row in rows]
    if sp.issparse(field):
        return field.tocsr()[rows]
    if isinstance(field, torch.Tensor) and field.layout != torch.strided:
        return field.to_sparse_coo().index_select(0, torch.as_tensor(rows, device=field.device))
    if hasattr(field, "iloc"):
        return field.iloc[rows]
    if hasattr(field, "column_names"):  # Arrow
        return field.take(rows)
    return field[rows] if hasattr(field, "shape") else np.asarray(field)[rows]


def same_count(counts: list[int], what: str) -> int:
    """Return the row count that all of `counts` agree on."""
    if not counts or min(counts) != max(counts):
        raise ValueError(f"{what} have inconsistent numbers of samples: {counts}.")
    return counts[0]
