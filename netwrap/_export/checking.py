"""Comparing a file with the estimator: on the example, and on inputs made from it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._export.formats import Run
from netwrap._export.predictor import plain
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._utils.nested import leaves, map_tensors

_TOLERANCE = 1e-4  # of the largest result
_LARGEST_TRIAL = 2**22  # numbers

Pair = tuple[list[torch.Tensor], list[torch.Tensor]]  # what came, and what should have


def results(module: nn.Module, X: Any) -> Any:
    """Run `module` as `predict` does. It may change its input in place."""
    with torch.no_grad():
        return plain(with_gradients_if_needed(call, module, map_tensors(torch.clone, X)))


def resized(x: torch.Tensor, sizes: dict[int, int]) -> torch.Tensor:
    """Cut or repeat a tensor along some axes."""
    for axis, size in sizes.items():
        x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def with_rows(X: Any, n_rows: int) -> Any:
    """Cut or repeat the rows of a module's input."""
    return map_tensors(lambda x: resized(x, {0: n_rows}), X)


def trials(
    run: Run, module: nn.Module, X: Any, axes: list[dict[int, tuple[float, float]]]
) -> Iterator[Pair]:
    """Run the file and the module on other numbers of rows, other values and other sizes."""
    for inputs in (with_rows(X, 1), with_rows(X, 2), map_tensors(_varied, with_rows(X, 11))):
        if expected := _if_valid(module, inputs):
            yield run(inputs), expected
    for inputs in _other_sizes(with_rows(X, 2), axes):
        if expected := _if_valid(module, inputs):
            try:
                yield run(inputs), expected
            except Exception:  # the file may refuse a size, but not answer wrongly
                continue


def paired(got: list[torch.Tensor], expected: list[np.ndarray]) -> Pair:
    """Pair a file's results with the estimator's, which cuts the padding off uneven rows."""
    if expected[0].dtype == object:
        rows = zip(got[0], expected[0], strict=True)
        got = [torch.cat([padded[: len(row)] for padded, row in rows])]
        expected = [np.concatenate(list(expected[0]))]
    return got, [torch.as_tensor(x) for x in expected]


def difference(pairs: list[Pair]) -> str | None:
    """Say how the results differ, if by more than rounding."""
    for got, expected in pairs:
        shapes = [[tuple(x.shape) for x in each] for each in (got, expected)]
        if shapes[0] != shapes[1]:
            return "in shape ({} against {})".format(*shapes)
    for position in range(len(pairs[0][0])):
        a, b = (torch.cat([pair[side][position].flatten() for pair in pairs]) for side in (0, 1))
        if not b.is_floating_point():
            if (wrong := int((a != b).sum())) > len(b) // 1000:  # rounding may break a tie
                return f"in {wrong} of {len(b)} values"
        elif b.numel():
            a, b = a.double(), b.double()
            limit = _TOLERANCE * float(b.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(a, b, rtol=0, atol=limit, equal_nan=True):
                return f"by up to {float((a - b).abs().max()):.2g}"
    return None


def _if_valid(module: nn.Module, X: Any) -> list[torch.Tensor] | None:
    """Return the module's results, unless it has none for this made-up input."""
    try:
        found = leaves(results(module, X))
    except Exception:
        return None
    return None if any(x.isnan().any() for x in found) else found


def _varied(x: torch.Tensor) -> torch.Tensor:
    """Change each float, and end every other row of whole numbers in zeros, as padding does."""
    if x.is_floating_point():
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        return torch.where(x == 0, noise, x * (0.5 + noise))
    if x.ndim > 1:
        x[::2, (x.shape[1] + 1) // 2 :] = 0
    return x


def _other_sizes(X: Any, axes: list[dict[int, tuple[float, float]]]) -> Iterator[Any]:
    """Vary the free axes; also just past their limits, which ONNX does not keep."""
    free = {id(x): each.keys() - {0} for x, each in zip(leaves(X), axes, strict=True)}
    limits = (limit for each in axes for i, limit in each.items() if i)
    beyond = {int(n) for low, high in limits for n in (low - 1, high + 1) if 0 < n < math.inf}
    for factor, size in [(0.5, 0), (2, 0), (1, 1), *((0, n) for n in beyond)] if beyond else ():
        sizes = {
            id(x): {i: int(factor * x.shape[i]) + size for i in free[id(x)]} for x in leaves(X)
        }
        if all(math.prod(each.values()) < _LARGEST_TRIAL for each in sizes.values()):
            yield map_tensors(lambda x, sizes=sizes: resized(x, sizes[id(x)]), X)  # type: ignore[misc]
