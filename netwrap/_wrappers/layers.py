"""Reading one layer's output while a net predicts."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from netwrap._data.columns import to_numpy
from netwrap._estimators.base import BaseNet
from netwrap._model.inference import Outputs
from netwrap._tasks.loss import main_output
from netwrap._utils.errors import did_you_mean


@contextlib.contextmanager
def layer_outputs(net: BaseNet, X: Any, name: str | int | None) -> Iterator[Outputs]:
    """Give what the layer `name` returns for each chunk of `X`, as a matrix."""
    outputs, thread = net._outputs(X), threading.get_ident()
    if name is None:
        yield Outputs(((_matrix(x, n, "The module"), n) for x, n in outputs.chunks), outputs.total)
        return
    layers = dict(net.module_.named_modules(remove_duplicate=False))
    if str(name) not in layers:
        names = list(layers)[1:]
        raise ValueError(
            f"The module has no layer {name!r}.{did_you_mean(str(name), names)} Its layers are "
            f"{names[:50]}{' and more: see named_modules()' * (len(names) > 50)}."
        )
    seen: list[torch.Tensor] = []

    # Other threads may be predicting with the same module.
    def begin(*_: Any) -> None:
        if threading.get_ident() == thread:
            seen.clear()

    def keep(layer: Any, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            seen.append(main_output(output).detach().clone())  # the next layer may work in place

    def chunks() -> Iterator[tuple[np.ndarray, int]]:
        for _, n_rows in outputs.chunks:
            if len(seen) != 1:
                raise ValueError(
                    f"The layer {name!r} is called {len(seen)} times in a forward pass. Name one "
                    "that is called once; an nn.Identity() can mark any place in forward."
                )
            yield _matrix(seen[0], n_rows, f"The layer {name!r}"), n_rows

    with (
        net.module_.register_forward_pre_hook(begin),
        layers[str(name)].register_forward_hook(keep),
    ):
        yield Outputs(chunks(), outputs.total)


def _matrix(output: Any, n_rows: int, who: str) -> np.ndarray:
    values = main_output(output)
    if values.is_nested or (n_rows > 1 and values.shape[:1] != (n_rows,)):
        got = "rows of different lengths" if values.is_nested else f"shape {tuple(values.shape)}"
        raise ValueError(
            f"{who} returns {got} for {n_rows} rows. Name a layer with one entry per row on its "
            "first axis, such as one that pools; an nn.Identity() can mark any place in forward."
        )
    return to_numpy(values.reshape(n_rows, -1).to(torch.promote_types(values.dtype, torch.float32)))
