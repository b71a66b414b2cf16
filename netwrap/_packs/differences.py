"""What the modules of one pack may differ in: dropout rates, and the width of their input.

The pack runs one member's code for all. It is kept from seeing what differs, so code that would
depend on it raises an error.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netwrap._packs.fits import Unpackable
from netwrap._packs.functions import name_of

_BLIND_TO_WIDTH = ("dim", "ndim", "len", "dtype", "device", "is_floating_point")
_MAY_DO_NOTHING = ("to", "float", "double", "type_as", "contiguous", "flatten")


def is_number(value: object) -> bool:
    """Tell whether an attribute with this value may differ among members."""
    return isinstance(value, Real) and not isinstance(value, bool)


class Each:
    """A number that differs among members. Dropout takes it; comparisons work where all agree."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values

    def _compare(self, test: Callable[..., bool], *others: object) -> bool:
        if not all(map(is_number, others)):
            self._refuse()
        answers = {bool(test(value, *others)) for value in self.values}
        return answers.pop() if len(answers) == 1 else self._refuse()

    def _refuse(self, *args: object) -> NoReturn:
        raise Unpackable("the module uses a setting in which the members differ")

    __bool__ = partialmethod(_compare, operator.truth)
    __eq__ = partialmethod(_compare, operator.eq)
    __lt__, __le__ = partialmethod(_compare, operator.lt), partialmethod(_compare, operator.le)
    __gt__, __ge__ = partialmethod(_compare, operator.gt), partialmethod(_compare, operator.ge)
    __repr__ = __getattr__ = _refuse
    __class__ = property(_refuse)  # `isinstance` reads it


@contextlib.contextmanager
def for_all(module: nn.Module, members: Sequence[nn.Module]) -> Iterator[None]:
    """Let the numbers that `module` holds stand for those of `members`."""
    swaps = []
    for part, *others in zip(module.modules(), *(each.modules() for each in members), strict=True):
        for name, own in vars(part).items():
            values = [vars(other)[name] for other in others] if is_number(own) else []
            if any(repr(value) != repr(own) for value in values):
                swaps.append((vars(part), name, own, Each(values)))
    for attributes, name, _, each in swaps:
        attributes[name] = each
    try:
        yield
        if any(attributes[name] is not each for attributes, name, _, each in swaps):
            raise Unpackable("the module changes its attributes while it runs")
    finally:
        for attributes, name, own, _ in swaps:
            attributes[name] = own


def check_padding(padded: Sequence[Tensor], func: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Refuse a call whose result may show the zeros that `padded` tensors end in."""
    given = ((x if type(x) in (list, tuple) else [x]) for x in (*args, *kwargs.values()))
    ids, name = set(map(id, padded)), name_of(func)
    uses = [id(x) in ids for x in itertools.chain(*given)]
    if any(uses) and not (
        (func is F.linear and len(args) > 1 and uses[:2] == [True, True])
        or (name == "size" and args[1:] == (0,))
        or name in _BLIND_TO_WIDTH
        or (name in _MAY_DO_NOTHING and result is args[0])
    ):
        raise Unpackable(f"{name} is applied to inputs whose widths differ")


def pad_weights(rows: Tensor, shapes: Sequence[torch.Size], width: int) -> Tensor:
    """Stack matrices of `shapes`, which lie at the start of `rows`, with `width` columns each."""
    padded = rows.new_zeros(len(rows), shapes[0][0], width)
    for flat, wide in _runs(rows, padded, shapes):
        wide.copy_(flat)
    return padded


def unpad_weights(padded: Tensor, shapes: Sequence[torch.Size], rows: Tensor) -> None:
    """Undo `pad_weights`, into `rows`."""
    for flat, wide in _runs(rows, padded, shapes):
        flat.copy_(wide)


def _runs(rows: Tensor, padded: Tensor, shapes: Sequence[torch.Size]) -> Iterator[list[Tensor]]:
    """Yield both views of the matrices of neighbours with one shape."""
    b = 0
    for shape, run in itertools.groupby(shapes):
        a, b = b, b + len(list(run))
        yield [rows[a:b, : shape.numel()].unflatten(1, shape), padded[a:b, :, : shape[1]]]
