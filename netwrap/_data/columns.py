"""Array-likes as columns: read in place, with rows copied only when they are taken."""

import contextlib
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
import torch

from netwrap._data.rows import is_lazy, map_fields, several_inputs_hint
from netwrap._data.sequences import Labels, as_lists, objects
from netwrap._utils.nested import PerRow, map_leaves
from netwrap._utils.types import Nested, UserData

# Numbers with rows on the first axis, or an object array of rows that await a `collate_fn`.
Column: TypeAlias = np.ndarray | torch.Tensor | sp.csr_array

NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
MOST_NAMES_SHOWN = 10  # of columns, in a message

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in NUMPY_FLOATS}
_BLOCK_SIZE = 2**20  # numbers that go to a device at once, which bounds the copy on the host
_INDEX_PREFIX = "__index_level_"

_HOW_TO_ENCODE_TARGETS = (
    "as numbers: amounts by pd.to_numeric, durations by total_seconds, and classes by a "
    "LabelEncoder. A classifier takes one column of labels as it is."
)
_HOW_TO_ENCODE_INPUTS = (
    "with a ColumnTransformer in a Pipeline, or drop them. TabularClassifier, TabularRegressor "
    "and module=TabularMLP take such columns as they are."
)


# Frames. Their libraries are optional, so none is imported: whoever has a frame has done that.


def is_frame(value: object) -> bool:
    """Tell whether `value` is a pandas or polars frame."""
    return is_from(value, "pandas", "DataFrame") or is_from(value, "polars", "DataFrame")


def is_from(value: object, library: str, class_name: str) -> bool:
    """Tell whether `value` is an instance of an optional library's class."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


def _is_arrow(value: object) -> bool:
    return is_from(value, "pyarrow", "Table") or is_from(value, "pyarrow", "RecordBatch")


def is_polars_number(dtype: Any) -> bool:
    """Tell whether a polars type holds numbers or bools."""
    return dtype.is_numeric() or dtype == sys.modules["polars"].Boolean


def is_arrow_number(dtype: object) -> bool:
    """Tell whether an Arrow type holds integers, floats or bools."""
    types = sys.modules["pyarrow"].types
    return types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype)


def column_names(value: object) -> list[Any]:
    """List the columns of a table of any library; other data has none."""
    if isinstance(value, np.ndarray) or len(getattr(value, "shape", ())) != 2:
        return []
    arrow_names = getattr(value, "column_names", None)  # Arrow's `columns` are the values
    if arrow_names:
        return list(arrow_names)
    return list(getattr(value, "columns", ()))


def without_index(value: UserData) -> UserData:
    """Drop the columns in which pyarrow keeps a pandas index, also in a Parquet file."""
    if _is_arrow(value):
        index = [name for name in value.column_names if name.startswith(_INDEX_PREFIX)]
        return value.drop_columns(index) if index else value
    if is_from(value, "polars", "DataFrame"):
        index = [name for name in value.columns if name.startswith(_INDEX_PREFIX)]
        return value.drop(index) if index else value
    return value


def lazy_frame_error(value: object, name: str) -> ValueError:
    """Make the error for a query that was passed in place of its result."""
    return ValueError(f"{name} is a lazy {type(value).__name__}. Pass {name}.collect().")


# Reading


def as_column(value: UserData, name: str, *, collated: bool = False) -> Column:
    """View `value` as numbers with rows on the first axis; `collated` rows may be anything."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value
    if name == "y" and isinstance(value, np.ndarray) and value.dtype.names:
        for field in value.dtype.names:
            as_column(value[field], name)  # only to check it
        return value  # a batch gets a structured array as a dict

    column: Column
    if isinstance(value, torch.Tensor):
        column = _from_tensor(value.detach())
    elif sp.issparse(value):
        column = value.tocsr()
    elif collated and is_frame(value) and _has_text(value):
        texts = value.to_numpy().tolist()  # a tokenizer takes a text, or a tuple of two
        return objects(row[0] if len(row) == 1 else tuple(row) for row in texts)
    elif is_frame(value):
        column = _from_frame(without_index(value), name)
    elif _is_arrow(value):
        column = _from_arrow(without_index(value), name)
    elif is_lazy(value):
        raise lazy_frame_error(value, name)
    elif collated and _holds_objects(value):
        return objects(as_lists(value))
    else:
        column = _from_array_like(value, name)

    if column.ndim == 0:
        raise ValueError(f"{name} must have one entry per row, got the single value {value!r}.")
    is_complex = (
        column.is_complex() if isinstance(column, torch.Tensor) else column.dtype.kind == "c"
    )
    if is_complex:
        raise ValueError(f"Complex data not supported in {name}: split it into two real parts.")
    return column


def to_numpy(value: UserData) -> np.ndarray:
    """Convert labels, targets or weights, of any type, to a dense array."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:  # NumPy lacks it
            value = value.float()
        return value.numpy()
    if sp.issparse(value):
        return value.toarray()
    if is_frame(value) and value.shape[1] > 1:
        return _from_frame(value, "y")
    return _stacked(np.asarray(value))


def on_host(columns: UserData) -> UserData:
    """Turn the tensors among targets or weights into arrays, as scikit-learn takes them."""
    return map_fields(lambda x: to_numpy(x) if isinstance(x, torch.Tensor) else x, columns)


def _has_text(frame: UserData) -> bool:
    return any(isinstance(cell, str) for cell in frame[:1].to_numpy().flat)


def _holds_objects(value: object) -> bool:
    """Tell whether the rows are entries of a list, texts or other objects."""
    if isinstance(value, str):
        return False
    return isinstance(value, Sequence) or np.asarray(value).dtype.kind in "OUST"


def _from_tensor(tensor: torch.Tensor) -> Column:
    if tensor.layout != torch.strided:
        entries = tensor.cpu().to_sparse_coo().coalesce()
        return sp.csr_array((entries.values().numpy(), entries.indices().numpy()), tensor.shape)
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor


def _from_array_like(value: UserData, name: str) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if is_from(value, "pandas", "Series") and value.dtype != object:
        return _from_frame(value.to_frame(), name)[:, 0]
    try:
        array = _stacked(np.asarray(value))
        # NumPy would parse text such as "1.5", which may well be a category.
        if array.dtype == object and not any(isinstance(x, str) for x in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        if name == "X" and _looks_like_dataset(value):
            raise type(error)(
                f"X is a {type(value).__name__}, which is no array. Derive a dataset from torch's "
                "Dataset. Derive a source of batches from IterableDataset, and pass "
                "DataLoader(source, batch_size=None)."
            ) from error
        if isinstance(error, TypeError):
            raise
        raise _unequal_rows_error(value, name) from error
    if array.dtype.kind not in "biufc":
        how = _HOW_TO_ENCODE_TARGETS
        if name == "X":
            how = "with a ColumnTransformer or a loader__collate_fn."
        raise ValueError(
            f"{name} holds values that are not numbers (dtype {array.dtype}). Encode them first, "
            + how
        )
    return array


def _looks_like_dataset(value: object) -> bool:
    has_items = hasattr(value, "__iter__") or hasattr(value, "__getitem__")
    is_array = isinstance(value, Sequence) or hasattr(value, "__array__")
    return has_items and not is_array


def _unequal_rows_error(value: object, name: str) -> ValueError:
    if name != "X":
        return ValueError(
            f"The rows of {name} differ in length. Pad them to one length; or use "
            "NeuralNetClassifier, for a label per token."
        )
    hint = several_inputs_hint(value)
    if hint:  # their lengths are equal, so padding would not help
        return ValueError(
            f"The rows of X differ in shape.{hint} If they are rows, give them one shape, as "
            "in a loader__collate_fn of your own."
        )
    return ValueError(
        "The rows of X differ in length. Set loader__collate_fn=netwrap.pad_sequences or "
        "netwrap.pack_sequences. If they are the items of a dataset that scikit-learn has split, "
        "wrap it in netwrap.Rows."
    )


def _stacked(array: np.ndarray) -> np.ndarray:
    """Join a column whose entries are arrays of one shape."""
    if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):
        with contextlib.suppress(ValueError):  # their shapes differ
            return np.array(array.tolist())
    return array


def _from_arrow(table: UserData, name: str) -> np.ndarray:
    is_decimal = sys.modules["pyarrow"].types.is_decimal
    not_numeric = {}
    for field in table.schema:
        if not (is_arrow_number(field.type) or is_decimal(field.type)):
            not_numeric[field.name] = field.type
    _refuse_columns(name, not_numeric)
    return _from_array_like(table, name)


def _from_frame(frame: UserData, name: str) -> np.ndarray:
    if is_from(frame, "polars", "DataFrame"):
        return _from_polars(frame, name)
    frame = frame.infer_objects()
    dtypes = frame.dtypes.tolist()
    kinds = {dtype.kind for dtype in dtypes}
    if not kinds <= set("biuf"):
        named = frame.dtypes.items()
        _refuse_columns(name, {key: dtype for key, dtype in named if dtype.kind not in "biuf"})

    # Choose the smallest type that holds all columns. pandas' nullable types are not NumPy's.
    if all(isinstance(dtype, np.dtype) and dtype == dtypes[0] for dtype in dtypes):
        return frame.to_numpy()
    if "f" not in kinds and not frame.isna().any(axis=None):
        return frame.to_numpy(np.int64)
    if all(isinstance(dtype, np.dtype) and np.can_cast(dtype, np.float32) for dtype in dtypes):
        return frame.to_numpy(np.float32, na_value=np.nan)
    return frame.to_numpy(np.float64, na_value=np.nan)


def _from_polars(frame: UserData, name: str) -> np.ndarray:
    polars = sys.modules["polars"]
    dtypes = frame.schema
    not_numeric = {key: dtype for key, dtype in dtypes.items() if not is_polars_number(dtype)}
    _refuse_columns(name, not_numeric)
    if all(dtype.is_integer() or dtype == polars.Float32 for dtype in dtypes.values()):
        return frame.to_numpy()
    return frame.cast(polars.Float64).to_numpy()


def _refuse_columns(name: str, not_numeric: Mapping[Hashable, object]) -> None:
    """Raise if there are columns that are `not_numeric`, given with their types."""
    if not not_numeric:
        return
    shown = list(not_numeric.items())[:MOST_NAMES_SHOWN]
    listed = ", ".join(f"{key!r} ({dtype})" for key, dtype in shown)
    how = _HOW_TO_ENCODE_INPUTS if name == "X" else _HOW_TO_ENCODE_TARGETS
    raise ValueError(f"{name} has columns that are not numeric: {listed}. Encode them {how}")


# Checking


def check_finite(column: Column, name: str, dtype: torch.dtype, allow_nan: bool = False) -> None:
    """Refuse NaN and values that are infinite in `dtype`, without a temporary copy.

    `allow_nan` also lets through the infinities that X holds, as an additive mask does.
    """
    allow_inf = allow_nan and name == "X"
    if isinstance(column, torch.Tensor):
        if not column.is_floating_point() or not column.numel():
            return
        if allow_nan:
            infinity = 0.0 if allow_inf else np.inf
            column = column.nan_to_num(0.0, infinity, -infinity)
        low, high = map(float, column.aminmax())
    else:
        values = column if isinstance(column, np.ndarray) else column.data
        if values.dtype.names:
            for field in values.dtype.names:
                check_finite(values[field], name, dtype, allow_nan)
        if values.dtype.kind != "f" or not values.size:
            return
        # One quick pass where all is well: any NaN or infinity shows in the sum of squares.
        is_for_blas = values.itemsize > 2 and values.dtype.isnative
        needs_no_copy = values.flags.c_contiguous and values.flags.aligned
        if is_for_blas and needs_no_copy and float(np.vdot(values, values)) < _LARGEST[dtype]:
            return
        low, high = _extremes(values, dtype, allow_nan, allow_inf)

    if low != low and not allow_nan:  # only NaN differs from itself
        advice = "Drop them."
        if name == "X":
            advice = "Impute or drop them, or set allow_nan=True if the module handles them itself."
        raise ValueError(f"Input {name} contains NaN. {advice}")
    if max(-low, high) > _LARGEST[dtype]:
        message = f"Input {name} contains infinity or a value too large for {dtype}."
        if name == "X" and not allow_nan:
            message += " If the module expects infinity, as in a mask, set allow_nan=True."
        raise ValueError(message)


def _extremes(
    values: np.ndarray, dtype: torch.dtype, skip_nan: bool, skip_inf: bool
) -> tuple[float, float]:
    """Return the least and the greatest value, as far as `dtype` may fail to hold them."""
    smaller = np.fmin if skip_nan else np.minimum
    larger = np.fmax if skip_nan else np.maximum
    low = float(smaller.reduce(values, None))
    high = float(larger.reduce(values, None))
    if not (skip_inf and max(-low, high) == np.inf):
        return low, high
    if values.itemsize <= dtype.itemsize:  # `dtype` holds every finite one
        return 0.0, 0.0
    is_finite = np.isfinite(values)
    low = float(np.min(values, where=is_finite, initial=0))
    high = float(np.max(values, where=is_finite, initial=0))
    return low, high


# Copying rows


def is_dense(column: Column) -> bool:
    """Tell whether `take` gives a tensor whose rows have the column's shape."""
    return isinstance(column, torch.Tensor) or column.dtype.kind not in "OV"


def take(column: Column, rows: np.ndarray | slice, dtype: torch.dtype) -> Nested:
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

    # torch takes only the machine's byte order.
    numpy_type = NUMPY_FLOATS[dtype] if column.dtype.kind == "f" else column.dtype.newbyteorder("=")
    if not isinstance(column, np.ndarray):  # sparse
        return torch.from_numpy(column[rows].astype(numpy_type).toarray())
    if isinstance(rows, slice):
        return torch.from_numpy(np.array(column[rows], dtype=numpy_type, order="C"))
    # `take` is faster than indexing, but would first copy a whole strided array.
    part = column.take(rows, axis=0) if column.flags.c_contiguous else column[rows]
    return torch.from_numpy(np.ascontiguousarray(part, dtype=numpy_type))


def put_on(device: torch.device, column: Column, dtype: torch.dtype) -> torch.Tensor:
    """Move a dense column to `device`, with at most a block of it copied on the host."""
    batch_dtype = take(column, slice(0), dtype).dtype
    if isinstance(column, torch.Tensor):
        return column.to(device, batch_dtype)
    moved = torch.empty(column.shape, dtype=batch_dtype, device=device)
    row_size = max(1, column[:1].size)
    block_rows = max(1, _BLOCK_SIZE // row_size)
    for start in range(0, len(column), block_rows):
        block = slice(start, start + block_rows)
        moved[block].copy_(take(column, block, dtype))
    return moved


def _as_tensor(value: object, dtype: torch.dtype) -> object:
    """Copy an array or a tensor of numbers; leave other objects as they are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)
