"""Array-likes as columns: read in place, with rows copied only when they are taken."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from netwrap._data.rows import is_lazy, map_fields, several_inputs_hint
from netwrap._data.targets import Labels, as_lists, objects
from netwrap._utils.nested import PerRow, map_leaves

# An array, a CSR matrix, a tensor, or an object array of rows that await a `collate_fn`.
Column = Any

_CODES = (
    "as numbers: amounts by pd.to_numeric, durations by total_seconds, and classes by a "
    "LabelEncoder. A classifier takes one column of labels as it is."
)
_COLUMNS = (
    "with a ColumnTransformer in a Pipeline, or drop them. TabularClassifier, TabularRegressor "
    "and module=TabularMLP take such columns as they are."
)
_INDEX = "__index_level_"
NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}


def is_frame(value: Any) -> bool:
    """Tell whether `value` is a pandas or polars frame."""
    return _is_from(value, "pandas", "DataFrame") or _is_from(value, "polars", "DataFrame")


def column_names(value: Any) -> list[Any]:
    """List the columns of a table of any library; other data has none."""
    if isinstance(value, np.ndarray) or len(getattr(value, "shape", ())) != 2:
        return []
    return list(getattr(value, "column_names", None) or getattr(value, "columns", ()))


def without_index(value: Any) -> Any:
    """Drop the columns in which pyarrow keeps a pandas index, also in a Parquet file."""
    if _is_arrow(value):
        index = [name for name in value.column_names if name.startswith(_INDEX)]
        return value.drop_columns(index) if index else value
    if _is_from(value, "polars", "DataFrame"):
        index = [name for name in value.columns if name.startswith(_INDEX)]
        return value.drop(index) if index else value
    return value


def as_column(value: Any, name: str, *, collated: bool = False) -> Column:
    """View `value` as numbers with rows on the first axis; `collated` rows may be anything."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value
    if name == "y" and isinstance(value, np.ndarray) and value.dtype.names:
        for field in value.dtype.names:
            as_column(value[field], name)
        return value  # a batch gets it as a dict
    if isinstance(value, torch.Tensor):
        column = _from_tensor(value.detach())
    elif sp.issparse(value):
        column = value.tocsr()
    elif is_frame(value):
        column = _from_frame(without_index(value), name)
    elif _is_arrow(value):
        column = _from_arrow(without_index(value), name)
    elif is_lazy(value):
        raise ValueError(f"{name} is a lazy {type(value).__name__}. Pass {name}.collect().")
    elif (
        collated
        and not isinstance(value, str)
        and (isinstance(value, Sequence) or np.asarray(value).dtype.kind in "OUST")
    ):
        return objects(as_lists(value))
    else:
        column = _from_array_like(value, name)
    if column.ndim == 0:
        raise ValueError(f"{name} must have one entry per row, got the single value {value!r}.")
    if column.is_complex() if isinstance(column, torch.Tensor) else column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}: split it into two real parts.")
    return column


def check_finite(column: Column, name: str, dtype: torch.dtype, allow_nan: bool = False) -> None:
    """Refuse NaN and values that are infinite in `dtype`, without a temporary copy.

    `allow_nan` also lets through the infinities that X holds, as an additive mask does.
    """
    allow_inf = allow_nan and name == "X"
    if isinstance(column, torch.Tensor):
        if not column.is_floating_point() or not column.numel():
            return
        infinite = 0.0 if allow_inf else np.inf
        known = column.nan_to_num(0.0, infinite, -infinite) if allow_nan else column
        low, high = map(float, known.aminmax())
    else:
        values = column if isinstance(column, np.ndarray) else column.data
        for field in values.dtype.names or ():
            check_finite(values[field], name, dtype, allow_nan)
        if values.dtype.kind != "f" or not values.size:
            return
        is_quick = values.itemsize > 2 and values.flags.c_contiguous and values.flags.aligned
        if is_quick and values.dtype.isnative and float(np.vdot(values, values)) < _LARGEST[dtype]:
            return  # one pass where all is well
        smaller, larger = (np.fmin, np.fmax) if allow_nan else (np.minimum, np.maximum)
        low, high = float(smaller.reduce(values, None)), float(larger.reduce(values, None))
        if allow_inf and max(-low, high) == np.inf:
            finite = np.isfinite(values) if values.itemsize > dtype.itemsize else False
            low, high = (float(f(values, where=finite, initial=0)) for f in (np.min, np.max))
    if low != low and not allow_nan:
        advice = "Impute or drop them, or set allow_nan=True if the module handles them itself."
        raise ValueError(f"Input {name} contains NaN. {advice if name == 'X' else 'Drop them.'}")
    if max(-low, high) > _LARGEST[dtype]:
        advice = " If the module expects infinity, as in a mask, set allow_nan=True."
        raise ValueError(
            f"Input {name} contains infinity or a value too large for {dtype}."
            + advice * (name == "X" and not allow_nan)
        )


def is_dense(column: Column) -> bool:
    """Tell whether `take` gives a tensor whose rows have the column's shape."""
    return isinstance(column, torch.Tensor) or column.dtype.kind not in "OV"


def take(column: Column, rows: np.ndarray | slice, dtype: torch.dtype) -> Any:
    """Copy rows into a dense tensor, with floats in `dtype`; objects into a list."""
    if isinstance(column, torch.Tensor):
        wanted = dtype if column.is_floating_point() else column.dtype
        if isinstance(rows, slice):
            return column[rows].to(wanted, copy=True)
        index = torch.from_numpy(rows).to(column.device, non_blocking=column.is_cuda)
        return column.index_select(0, index).to(wanted)
    if type(column) is Labels:
        return column.padded(rows)
    if column.dtype.names:
        return {field: take(column[field], rows, dtype) for field in column.dtype.names}
    if column.dtype.kind == "O":
        return PerRow(map_leaves(lambda x: _as_tensor(x, dtype), row) for row in column[rows])
    kind = NUMPY_FLOATS[dtype] if column.dtype.kind == "f" else column.dtype.newbyteorder("=")
    if not isinstance(column, np.ndarray):
        return torch.from_numpy(column[rows].astype(kind).toarray())
    if isinstance(rows, slice):
        return torch.from_numpy(np.array(column[rows], dtype=kind, order="C"))
    # `take` is faster than indexing, but would first copy a whole strided array.
    part = column.take(rows, axis=0) if column.flags.c_contiguous else column[rows]
    return torch.from_numpy(np.ascontiguousarray(part, dtype=kind))


def put_on(device: torch.device, column: Column, dtype: torch.dtype) -> torch.Tensor:
    """Move a dense column to `device`, with at most a block of it copied on the host."""
    kind = take(column, slice(0), dtype).dtype
    if isinstance(column, torch.Tensor):
        return column.to(device, kind)
    whole = torch.empty(column.shape, dtype=kind, device=device)
    step = max(1, _BLOCK_SIZE // max(1, column[:1].size))
    for start in range(0, len(column), step):
        whole[start : start + step].copy_(take(column, slice(start, start + step), dtype))
    return whole


def to_numpy(value: Any) -> np.ndarray:
    """Convert labels, targets or weights, of any type, to a dense array."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if sp.issparse(value):
        return value.toarray()
    if is_frame(value) and value.shape[1] > 1:
        return _from_frame(value, "y")
    return _stacked(np.asarray(value))


def on_host(columns: Any) -> Any:
    """Turn the tensors among targets or weights into arrays, as scikit-learn takes them."""
    return map_fields(lambda x: to_numpy(x) if isinstance(x, torch.Tensor) else x, columns)


_BLOCK_SIZE = 2**20  # numbers
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in NUMPY_FLOATS}


def _as_tensor(value: Any, dtype: torch.dtype) -> Any:
    is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    value = torch.tensor(value) if is_numbers else value
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)


def _is_from(value: Any, library: str, class_name: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


def _is_arrow(value: Any) -> bool:
    return _is_from(value, "pyarrow", "Table") or _is_from(value, "pyarrow", "RecordBatch")


def _from_tensor(tensor: torch.Tensor) -> Column:
    if tensor.layout != torch.strided:
        entries = tensor.cpu().to_sparse_coo().coalesce()
        return sp.csr_array((entries.values().numpy(), entries.indices().numpy()), tensor.shape)
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def _from_array_like(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if _is_from(value, "pandas", "Series") and value.dtype != object:
        return _from_frame(value.to_frame(), name)[:, 0]
    try:
        array = _stacked(np.asarray(value))
        if array.dtype == object and not any(isinstance(x, str) for x in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        has_items = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
        is_array = isinstance(value, Sequence) or hasattr(value, "__array__")
        if name == "X" and has_items and not is_array:
            raise type(error)(
                f"X is a {type(value).__name__}, which is no array. Derive a dataset from torch's "
                "Dataset. Derive a source of batches from IterableDataset, and pass "
                "DataLoader(source, batch_size=None)."
            ) from error
        if isinstance(error, TypeError):
            raise
        advice = (
            "Set loader__collate_fn=netwrap.pad_sequences or netwrap.pack_sequences. If they are "
            "the items of a dataset that scikit-learn has split, wrap it in netwrap.Rows."
            if name == "X"
            else "Pad them to one length; or use NeuralNetClassifier, for a label per token."
        )
        hint = several_inputs_hint(value) if name == "X" else ""
        if hint:  # their lengths are equal, so padding would not help
            raise ValueError(
                f"The rows of X differ in shape.{hint} If they are rows, give them one shape, as "
                "in a loader__collate_fn of your own."
            ) from error
        raise ValueError(f"The rows of {name} differ in length. {advice}") from error
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name} holds values that are not numbers (dtype {array.dtype}). Encode them first, "
            + ("with a ColumnTransformer or a loader__collate_fn." if name == "X" else _CODES)
        )
    return array


def _stacked(array: np.ndarray) -> np.ndarray:
    """Join a column whose entries are arrays of one shape."""
    if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):
        with contextlib.suppress(ValueError):
            return np.array(array.tolist())
    return array


def _from_arrow(table: Any, name: str) -> np.ndarray:
    types = sys.modules["pyarrow"].types
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
    _refuse(name, {f.name: f.type for f in table.schema if not any(t(f.type) for t in tests)})
    return _from_array_like(table, name)


def _from_frame(frame: Any, name: str) -> np.ndarray:
    if _is_from(frame, "polars", "DataFrame"):
        polars = sys.modules["polars"]
        types = frame.schema.items()
        _refuse(name, {k: t for k, t in types if not (t.is_numeric() or t == polars.Boolean)})
        exact = all(t.is_integer() or t == polars.Float32 for _, t in types)
        return (frame if exact else frame.cast(polars.Float64)).to_numpy()
    frame = frame.infer_objects()
    types = list(frame.dtypes.items())
    _refuse(name, {key: t for key, t in types if t.kind not in "biuf"})
    if all(isinstance(t, np.dtype) and t == types[0][1] for _, t in types):
        return frame.to_numpy()
    if all(t.kind != "f" for _, t in types) and not frame.isna().any(axis=None):
        return frame.to_numpy(np.int64)
    narrow = all(isinstance(t, np.dtype) and np.can_cast(t, np.float32) for _, t in types)
    return frame.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)


def _refuse(name: str, columns: dict[Any, Any]) -> None:
    if columns:
        listed = ", ".join(f"{key!r} ({dtype})" for key, dtype in list(columns.items())[:10])
        raise ValueError(
            f"{name} has columns that are not numeric: {listed}. Encode them "
            + (_COLUMNS if name == "X" else _CODES)
        )
