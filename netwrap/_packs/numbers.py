"""Numbers in which the members' modules differ, such as dropout rates."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import NamedTuple, NoReturn

from torch import nn

from netwrap._packs.fits import Unpackable


def is_number(value: object) -> bool:
    """Tell whether an attribute with this value may differ among members."""
    return isinstance(value, Real) and not isinstance(value, bool)


class DifferingNumber:
    """Stands for a number that differs among members, while one member's code runs for all.

    Dropout takes it as a rate, and a comparison works where all members agree. Any other use is an
    error, so no member gets a result that rests on another's number.
    """

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values

    def _compare(self, test: Callable[..., bool], *others: object) -> bool:
        if not all(map(is_number, others)):
            self._refuse()
        answers = {bool(test(value, *others)) for value in self.values}
        if len(answers) > 1:
            self._refuse()
        return answers.pop()

    def _common_type(self) -> type:
        types = set(map(type, self.values))
        if len(types) > 1:
            self._refuse()
        return types.pop()

    def _refuse(self, *args: object) -> NoReturn:
        raise Unpackable("the module uses a setting in which the members differ")

    __bool__ = functools.partialmethod(_compare, operator.truth)
    __eq__ = functools.partialmethod(_compare, operator.eq)
    __lt__ = functools.partialmethod(_compare, operator.lt)
    __le__ = functools.partialmethod(_compare, operator.le)
    __gt__ = functools.partialmethod(_compare, operator.gt)
    __ge__ = functools.partialmethod(_compare, operator.ge)
    __repr__ = _refuse
    __getattr__ = _refuse
    # With this, torch's functions in C take it for a number, and show the call to the pack's mode.
    __torch_function__ = classmethod(lambda cls, *call: cls([])._refuse())
    __class__ = property(_common_type)  # `isinstance` reads it


class _Swap(NamedTuple):
    """An attribute of a layer that a `DifferingNumber` replaces."""

    attributes: dict[str, object]  # the layer's `__dict__`, so that no `__setattr__` sees the swap
    name: str
    original: object
    stand_in: DifferingNumber


@contextlib.contextmanager
def numbers_of_all(module: nn.Module, members: Sequence[nn.Module]) -> Iterator[None]:
    """Let the numbers that `module` holds stand for those of `members`."""
    swaps = _find_swaps(module, members)
    for swap in swaps:
        swap.attributes[swap.name] = swap.stand_in
    try:
        yield
        if any(swap.attributes[swap.name] is not swap.stand_in for swap in swaps):
            raise Unpackable("the module changes its attributes while it runs")
    finally:
        for swap in swaps:
            swap.attributes[swap.name] = swap.original


def _find_swaps(module: nn.Module, members: Sequence[nn.Module]) -> list[_Swap]:
    swaps = []
    layers_of_members = [member.modules() for member in members]
    for layer, *counterparts in zip(module.modules(), *layers_of_members, strict=True):
        for name, original in vars(layer).items():
            if not is_number(original):
                continue
            values = [vars(counterpart)[name] for counterpart in counterparts]
            # By `repr`, as 1 and 1.0 may act differently, and NaN is unequal to itself.
            if any(repr(value) != repr(original) for value in values):
                swaps.append(_Swap(vars(layer), name, original, DifferingNumber(values)))
    return swaps
