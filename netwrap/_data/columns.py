"""Array-likes as columns: read in place, with rows copied only when they are taken."""

import sys
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

# An array, a CSR matrix, a tensor, or an object array of rows that await a `collate_fn`.
Column = Any

NUMPY_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}


def is_frame(value: Any) -> bool:
    """Tell whether `value` is a pandas or polars frame."""
    return _is_from(value, "pandas", "DataFrame") or _is_from(value, "polars", "DataFrame")


def as_column(value: Any, name: str, *, collated: bool = False) -> Column:
    """View `value` as numbers with rows on the first axis; `collated` rows may be anything."""
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
        return value
    if isinstance(value, torch.Tensor):
        column = _from_tensor(value.detach())
    elif sp.issparse(value):
        column = value.tocsr()
    elif is_frame(value):
        column = _from_frame(value, name)
    elif collated and (isinstance(value, list | tuple) or np.asarray(value).dtype.kind in "OUST"):
        return np.fromiter(value, dtype=object, count=len(value))
    else:
        column = _from_array_like(value, name)
    if column.ndim == 0:
        raise ValueError(f"{name} must have one entry per row, got the single value {value!r}.")
    if column.is_complex() if isinstance(column, torch.Tensor) else column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}: split it into two real parts.")
    return column


def check_finite(column: Column, name: str, dtype: torch.dtype, allow_nan: bool = False) -> None:
    """Refuse NaN and values that are infinite in `dtype`, without a temporary copy."""
    if isinstance(column, torch.Tensor):
        if not column.is_floating_point() or not column.numel():
            return
        known = column.nan_to_num(0.0, np.inf, -np.inf) if allow_nan else column
        low, high = map(float, known.aminmax())
    else:
        values = column if isinstance(column, np.ndarray) else column.data
        if values.dtype.kind != "f" or not values.size:
            return
        smaller, larger = (np.fmin, np.fmax) if allow_nan else (np.minimum, np.maximum)
        low, high = float(smaller.reduce(values, None)), float(larger.reduce(values, None))
    if low != low and not allow_nan:
        advice = "Impute or drop them, or set allow_nan=True if the module handles them itself."
        raise ValueError(f"Input {name} contains NaN. {advice if name == 'X' else 'Drop them.'}")
    if max(-low, high) > _LARGEST[dtype]:
        raise ValueError(f"Input {name} contains infinity or a value too large for {dtype}.")


def take(column: Column, rows: np.ndarray | slice, dtype: torch.dtype) -> torch.Tensor:
    """Copy rows into a dense tensor, with floats in `dtype`."""
    if isinstance(column, torch.Tensor):
        wanted = dtype if column.is_floating_point() else column.dtype
        if isinstance(rows, slice):
            return column[rows].to(wanted, copy=True)
        index = torch.from_numpy(rows).to(column.device, non_blocking=column.is_cuda)
        return column.index_select(0, index).to(wanted)
    kind = NUMPY_FLOATS[dtype] if column.dtype.kind == "f" else column.dtype.newbyteorder("=")
    if not isinstance(column, np.ndarray):
        return torch.from_numpy(column[rows].astype(kind).toarray())
    if isinstance(rows, slice):
        return torch.from_numpy(np.array(column[rows], dtype=kind, order="C"))
    # `take` is faster than indexing, but would first copy a whole strided array.
    part = column.take(rows, axis=0) if column.flags.c_contiguous else column[rows]
    return torch.from_numpy(np.ascontiguousarray(part, dtype=kind))


def to_numpy(value: Any) -> np.ndarray:
    """Convert labels, targets or weights, of any type, to a dense array."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if sp.issparse(value):
        return value.toarray()
    if is_frame(value) and value.shape[1] > 1:
        return _from_frame(value, "y")
    return np.asarray(value)


_LARGEST = {dtype: torch.finfo(dtype).max for dtype in NUMPY_FLOATS}


def _is_from(value: Any, library: str, class_name: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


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
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(x, str) for x in array.flat):
            array = array.astype(np.float64)
    except ValueError as error:
        advice = (
            "Set loader__collate_fn=netwrap.pad_sequences or netwrap.pack_sequences. If they are "
            "the items of a dataset that scikit-learn has split, wrap it in netwrap.Rows."
            if name == "X"
            else "Pad them to one length."
        )
        raise ValueError(f"The rows of {name} differ in length. {advice}") from error
    if array.dtype.kind not in "biufc":
        raise ValueError(
            f"{name} holds values that are not numbers (dtype {array.dtype}). Encode them first, "
            "with a ColumnTransformer or a loader__collate_fn."
        )
    return array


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
            f"{name} has columns that are not numeric: {listed}. Encode them with a "
            "ColumnTransformer in a Pipeline, or drop them."
        )
