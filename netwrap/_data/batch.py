"""The unit that a step works on."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows on the device. Change one with ``dataclasses.replace``.

    Attributes
    ----------
    X : tensor, dict or tuple
        The module's input: one argument, keyword arguments or positional arguments.
    y : tensor, nested tensors or None
        The targets. A classifier's are positions in ``classes_``.
    weight : tensor of shape (n_rows,) or None
        Sample weights times class weights.
    n_rows : int
        The rows that count. It is 0 only in a distributed fit, on workers that run a batch too
        small to share just to keep in step with the main worker.
    """

    X: Any
    y: Any
    weight: torch.Tensor | None
    n_rows: int
