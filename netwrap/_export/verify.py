"""Comparing a file with the estimator: on the example, and on inputs made from it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from netwrap._export.capture import FreeAxes
from netwrap._export.formats import Run
from netwrap._export.predictor import plain
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.types import Nested

_TOLERANCE = 1e-4  # of the largest result: runtimes round differently
_VALUES_PER_TIE = 1000  # one in so many labels may differ, as rounding may break a tie
_VARIED_ROWS = 11  # an odd number of rows that the trace has not seen
_LARGEST_MADE_UP_ROW = 2**22  # numbers; a graph's limits may be too large to try


class Comparison(NamedTuple):
    """The leaves of the file's output for one input, and what they should be."""

    got: list[torch.Tensor]
    expected: list[torch.Tensor]


def results(module: nn.Module, X: Nested) -> list[torch.Tensor]:
    """Run `module` as `predict` does, and list the leaves of its output."""
    with torch.no_grad():
        X = map_tensors(torch.clone, X)  # the module may work in place
        return leaves(plain(with_gradients_if_needed(call, module, X)))


def on_example(run: Run, chunks: Iterable[Nested], expected: list[np.ndarray]) -> list[Comparison]:
    """Run the file on the chunks of the example. `expected` is the estimator's, for all rows."""
    comparisons = []
    start = 0
    for chunk in chunks:
        X = plain(chunk)
        stop = start + len(leaves(X)[0])
        got = run(X)
        wanted = [output[start:stop] for output in expected]
        if wanted[0].dtype == object:  # uneven rows, whose padding the estimator has cut off
            rows = zip(got[0], wanted[0], strict=True)
            got = [torch.cat([padded[: len(row)] for padded, row in rows])]
            wanted = [np.concatenate(list(wanted[0]))]
        comparisons.append(Comparison(got, [torch.as_tensor(output) for output in wanted]))
        start = stop
    return comparisons


def on_made_up_inputs(
    run: Run, module: nn.Module, X: Nested, axes: list[FreeAxes]
) -> list[Comparison]:
    """Run the file and the module on other numbers of rows, other values and other sizes."""
    comparisons = []
    varied = map_tensors(_varied, with_rows(X, _VARIED_ROWS))
    for inputs in (with_rows(X, 1), with_rows(X, 2), varied):
        expected = _results_if_valid(module, inputs)
        if expected:
            comparisons.append(Comparison(run(inputs), expected))

    for inputs in _other_sizes(with_rows(X, 2), axes):
        expected = _results_if_valid(module, inputs)
        if not expected:
            continue
        try:
            comparisons.append(Comparison(run(inputs), expected))
        except Exception:  # the file may refuse a size, but not answer wrongly
            continue
    return comparisons


def _results_if_valid(module: nn.Module, X: Nested) -> list[torch.Tensor] | None:
    """Return the module's results, unless it has none for this made-up input."""
    try:
        found = results(module, X)
    except Exception:
        return None
    if any(output.isnan().any() for output in found):
        return None
    return found


def difference(comparisons: list[Comparison]) -> str | None:
    """Say how the results differ, if by more than rounding."""
    for comparison in comparisons:
        got_shapes = [tuple(output.shape) for output in comparison.got]
        expected_shapes = [tuple(output.shape) for output in comparison.expected]
        if got_shapes != expected_shapes:
            return f"in shape ({got_shapes} against {expected_shapes})"
    # Each output is judged over all inputs at once, so that one small row sets no tight limit.
    for position in range(len(comparisons[0].got)):
        got = torch.cat([each.got[position].flatten() for each in comparisons])
        expected = torch.cat([each.expected[position].flatten() for each in comparisons])
        how = _difference_in_values(got, expected)
        if how is not None:
            return how
    return None


def _difference_in_values(got: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not expected.is_floating_point():
        n_wrong = int((got != expected).sum())
        if n_wrong > len(expected) // _VALUES_PER_TIE:
            return f"in {n_wrong} of {len(expected)} values"
        return None
    if not expected.numel():
        return None
    got = got.double()
    expected = expected.double()
    largest = float(expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max())
    if torch.allclose(got, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True):
        return None
    return f"by up to {float((got - expected).abs().max()):.2g}"


# Making up inputs


def with_rows(X: Nested, n_rows: int) -> Nested:
    """Cut or repeat the rows of a module's input."""
    return map_tensors(lambda tensor: _resized(tensor, {0: n_rows}), X)


def _resized(tensor: torch.Tensor, sizes: dict[int, int]) -> torch.Tensor:
    """Cut or repeat a tensor along some axes."""
    for axis, size in sizes.items():
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    """Change each float, and end every other row of whole numbers in zeros, as padding does."""
    if tensor.is_floating_point():
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)
        # A factor keeps the sign and the scale, on which the module may rely.
        return torch.where(tensor == 0, noise, tensor * (0.5 + noise))
    if tensor.ndim > 1:
        middle = (tensor.shape[1] + 1) // 2
        tensor[::2, middle:] = 0
    return tensor


class _SizeChange(NamedTuple):
    """A free axis gets `factor` times its size, plus `offset`."""

    factor: float
    offset: int


def _other_sizes(X: Nested, axes: list[FreeAxes]) -> Iterator[Nested]:
    """Vary the free axes but that of the rows; also just past their limits, which ONNX drops."""
    past_limits = _sizes_past_limits(axes)
    if not past_limits:
        return
    changes = [_SizeChange(0.5, 0), _SizeChange(2, 0), _SizeChange(1, 1)]
    changes += [_SizeChange(0, size) for size in past_limits]
    for change in changes:
        changed = _with_sizes(X, axes, change)
        if changed is not None:
            yield changed


def _sizes_past_limits(axes: list[FreeAxes]) -> set[int]:
    sizes = []
    for free in axes:
        for axis, limits in free.items():
            if axis > 0:
                sizes += [limits.least - 1, limits.largest + 1]
    return {int(size) for size in sizes if 0 < size < math.inf}


def _with_sizes(X: Nested, axes: list[FreeAxes], change: _SizeChange) -> Nested:
    """Apply a change to the free axes of all tensors. Return `None` if one would be too large."""
    sizes_by_id = {}
    for tensor, free in zip(leaves(X), axes, strict=True):
        sizes = {i: int(change.factor * tensor.shape[i]) + change.offset for i in free if i > 0}
        if math.prod(sizes.values()) >= _LARGEST_MADE_UP_ROW:
            return None
        sizes_by_id[id(tensor)] = sizes
    return map_tensors(lambda tensor: _resized(tensor, sizes_by_id[id(tensor)]), X)
