"""One fit: what it needs, and the record of how it ran."""

import contextlib
import math
import sys
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.sparse import issparse

from netwrap._data.rows import Rows, map_fields
from netwrap._estimators.base import BaseNet
from netwrap._model.seeds import preserved_generators
from netwrap._utils.types import UserData

_BYTES_PER_VALUE = 8  # as in float64, which is what most arrays hold


class Unpackable(Exception):
    """A pack could not give the results of plain fits. The message says why."""


@dataclass(eq=False)
class Fit:
    """`net.fit(**data)`. `fit_many` replaces `net` with a fitted copy, and fills in the rest."""

    net: BaseNet
    data: Mapping[str, UserData]
    generator_state: torch.Tensor | None = None  # what an unseeded net draws its seed from
    name: str = "a longer fit"  # in the `why` of the fits that share its run

    # The outcome
    done: bool = False
    error: Exception | None = None
    seconds: float = 0.0
    how: Literal["packed", "shared", "one by one"] = "one by one"
    pack: object = None  # one object for all fits of a pack
    why: str = ""  # the reason for `how`, as a search's `plan_` shows it
    shares_state: bool = False  # whether building the next fit's module may change this net


def params_key(params: Mapping[str, object]) -> Hashable:
    """Return something that is equal only for parameters that are the same."""
    # Objects count by identity, as they may be large or have no usable `==`.
    return tuple(
        (name, repr(value) if np.isscalar(value) else id(value)) for name, value in params.items()
    )


@contextlib.contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raise an interrupt again if an error in the cleanup after it has taken its place."""
    already_handled = sys.exception()  # by the caller, so it is not of this block
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier is not None and earlier is not already_handled:
            if isinstance(earlier, KeyboardInterrupt):
                raise earlier from None
            earlier = earlier.__context__
        raise


@contextlib.contextmanager
def seed_source(generator_state: torch.Tensor | None) -> Iterator[None]:
    """Let an unseeded net draw its seed from `generator_state`, if there is one."""
    if generator_state is None:
        yield
        return
    with preserved_generators(torch.device("cpu")):
        torch.set_rng_state(generator_state)
        yield


@contextlib.contextmanager
def timing(fits: Sequence[Fit]) -> Iterator[None]:
    """Divide the time that the block takes among `fits`."""
    start = time.perf_counter()
    try:
        yield
    finally:
        for fit in fits:
            fit.seconds += (time.perf_counter() - start) / len(fits)


def inputs_of(data: Mapping[str, UserData]) -> UserData:
    """Return `X` from the arguments of `fit`, without a `Rows` around it."""
    X = data["X"]
    return X.data if isinstance(X, Rows) else X


def held_bytes(data: Mapping[str, UserData]) -> int:
    """Estimate the memory of the inputs among the arguments of `fit`."""
    fields: list[UserData] = []
    map_fields(fields.append, inputs_of(data))
    n_values = 0
    for field in fields:
        if issparse(field):
            n_values += field.nnz
        else:
            n_values += math.prod(getattr(field, "shape", ()))
    return _BYTES_PER_VALUE * n_values
