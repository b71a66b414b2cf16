"""Two sources that are shuffled and batched as one."""

from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._data.inputs import Arrays
from netwrap._data.source import Source
from netwrap._utils.nested import leaves, map_leaves


class Joined(Source):
    """The rows of `first` and of `second`, neither of them copied.

    Row `i` of `second` is called `~i`, which stays valid when a dataset in `first` grows.
    """

    def __init__(self, first: Source, second: Source) -> None:
        vars(self).update(vars(first))
        self.first, self.second, self.loaders = first, second, {}

    def close(self) -> None:
        super().close()
        self.first.close()

    def rows(self) -> np.ndarray:
        return np.concatenate([self.first.rows(), ~self.second.rows()])

    @property
    def row_size(self) -> int | None:
        sizes = self.first.row_size, self.second.row_size
        return sizes[0] if sizes[0] == sizes[1] else None

    def take(self, rows: np.ndarray) -> Batch:
        in_first = rows >= 0
        if in_first.all():
            return self.first.take(rows)
        if not in_first.any():
            return self.second.take(~rows)
        parts = [(self.first, rows[in_first]), (self.second, ~rows[~in_first])]
        a, b = (source.take(own) for source, own in parts)
        order = np.argsort(np.argsort(~in_first, kind="stable"))  # from a's and b's to that asked
        weight = None
        if a.weight is not None or b.weight is not None:
            ones = torch.ones(len(rows), dtype=self.inputs.reader.dtype)
            w_a, w_b = (ones[: x.n_rows] if x.weight is None else x.weight for x in (a, b))
            weight = _interleave(w_a, w_b, order)
        arrays = [(s.inputs, own) for s, own in parts if isinstance(s.inputs, Arrays)]
        collate = self.inputs.reader.loader.get("collate_fn")
        if collate and len(arrays) == 2:  # sequences are padded or packed together
            items = [item for inputs, own in arrays for item in inputs.items(own)]
            X = self.inputs.reader.clean(collate([items[position] for position in order]))
        else:
            X = _interleave(a.X, b.X, order)
        return Batch(X, _interleave(a.y, b.y, order), weight, len(rows))


def _interleave(a: Any, b: Any, order: np.ndarray) -> Any:
    def join(x: Any, y: Any) -> Any:
        if x is None and y is None:
            return None
        tensors = isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)
        if not tensors or x.shape[1:] != y.shape[1:] or len(x) + len(y) != len(order):
            raise _unlike(a, b)
        return torch.cat([x, y.to(x.device)])[torch.from_numpy(order)]

    if len(leaves(a)) != len(leaves(b)):
        raise _unlike(a, b)
    try:
        return map_leaves(join, a, b)
    except (LookupError, TypeError) as error:
        raise _unlike(a, b) from error


def _unlike(a: Any, b: Any) -> ValueError:
    shapes = (map_leaves(lambda x: getattr(x, "shape", type(x).__name__), data) for data in (a, b))
    return ValueError(
        "Unlabeled rows must have the fields and shapes of the labelled ones to share a batch, "
        "but the parts are {} and {}. Pass sequences of unequal length as lists, not as "
        "datasets.".format(*shapes)
    )
