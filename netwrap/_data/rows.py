"""Dicts, tuples and datasets that scikit-learn can split."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy.sparse as sp
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from netwrap._utils.nested import map_leaves
from netwrap._utils.types import Nested, UserData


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

    def __init__(self, data: UserData) -> None:
        if isinstance(data, IterableDataset | DataLoader):
            raise TypeError(f"A {type(data).__name__} has no rows to index; pass a Dataset.")
        self.data: UserData = data.data if isinstance(data, Rows) else data
        len(self)  # refuses fields of unequal length

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        counts: list[int] = []

        def count(field: UserData) -> None:
            counts.append(field.shape[0] if sp.issparse(field) else len(field))

        map_fields(count, self.data)
        return same_count(counts, "The fields of X")

    def __getitem__(self, key: UserData) -> UserData:
        if isinstance(key, tuple):  # scikit-learn writes X[rows, ...]
            key = key[0]
        if isinstance(key, int | np.integer):
            return map_fields(lambda field: _row_of(field, key), self.data)
        rows = np.arange(len(self))[key]
        return Rows(select_fields(self.data, rows))

    def __repr__(self) -> str:
        return f"Rows({len(self)} rows of a {type(self.data).__name__})"


def splittable(data: UserData) -> UserData:
    """Wrap in `Rows` a dict or a dataset of Hugging Face's, which scikit-learn would misread."""
    is_dict = isinstance(data, Mapping) and not sp.issparse(data)
    is_foreign_dataset = is_dataset(data) and not isinstance(data, Dataset)
    return Rows(data) if is_dict or is_foreign_dataset else data


def unwrapped(data: UserData) -> UserData:
    """Return what `Rows` holds; of a `TensorDataset`, its tensors."""
    if isinstance(data, Rows):
        data = data.data
    return data.tensors if type(data) is TensorDataset else data


def is_dataset(data: object) -> bool:
    """Tell whether `data` is one of torch's datasets, or fetches items as those do."""
    return isinstance(data, Dataset) or hasattr(type(data), "__getitems__")


def is_record(data: object) -> bool:
    """Tell whether `data` holds fields. A list, or a tuple of numbers or tuples, holds rows."""
    if isinstance(data, Mapping):
        return not sp.issparse(data)  # SciPy's DOK matrix is a dict
    if isinstance(data, tuple):
        return any(getattr(x, "shape", ()) or isinstance(x, Mapping) or is_lazy(x) for x in data)
    return False


def several_inputs_hint(X: object) -> str:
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


def is_lazy(value: object) -> bool:
    """Tell whether `value` is a query for a frame, as a polars `LazyFrame` is."""
    return callable(getattr(type(value), "collect", None))


def map_fields(function: Callable[[UserData], object], data: UserData) -> Nested:
    """Apply `function` to each array-like of the user's `data`."""
    return map_leaves(function, data, is_leaf=lambda node: not is_record(node))


def select_fields(data: UserData, rows: np.ndarray) -> UserData:
    """Pick rows of each array-like of the user's `data`."""
    return map_fields(lambda field: None if field is None else _select(field, rows), data)


def _row_of(field: UserData, row: int | np.integer) -> object:
    return field.iloc[row] if hasattr(field, "iloc") else field[row]


def _select(field: UserData, rows: np.ndarray) -> UserData:
    """Pick rows of one array-like by position, keeping its type."""
    if is_dataset(field):
        return Subset(field, rows.tolist())
    if isinstance(field, list | tuple):
        return [field[row] for row in rows]
    if sp.issparse(field):
        return field.tocsr()[rows]
    if isinstance(field, torch.Tensor) and field.layout != torch.strided:
        return field.to_sparse_coo().index_select(0, torch.as_tensor(rows, device=field.device))
    if hasattr(field, "iloc"):  # pandas
        return field.iloc[rows]
    if hasattr(field, "column_names"):  # Arrow
        return field.take(rows)
    if hasattr(field, "shape"):
        return field[rows]
    return np.asarray(field)[rows]


def same_count(counts: list[int], what: str) -> int:
    """Return the row count that all of `counts` agree on."""
    if not counts or min(counts) != max(counts):
        raise ValueError(f"{what} have inconsistent numbers of samples: {counts}.")
    return counts[0]
