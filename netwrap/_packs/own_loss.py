"""The estimator, as an overridden `get_loss` or `compute_loss` sees it in a pack."""

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import NoReturn

from netwrap._estimators.base import BaseNet
from netwrap._packs.eligibility import LOSS_STEPS, Description, describe
from netwrap._packs.fits import Unpackable
from netwrap._utils.origins import is_from_netwrap

# The module holds the tensors of all members while the loss runs, and their criteria are equal.
# The stock steps find those two through the others.
_OF_THE_FIRST = ("module_", "criterion_", "_fitted", "_trainer")


class SharedNet:
    """The estimators of some members, and what their loss has read of them."""

    def __init__(self, nets: Sequence[BaseNet]) -> None:
        self.nets = nets
        self._read: dict[str, Description] = {}

    def stand_in(self, first: BaseNet) -> BaseNet:
        """Return the `self` of one loss for all. It has only the attributes on which all agree."""
        shared = self

        class StandIn:
            def __getattribute__(self, name: str) -> object:
                if name == "__class__":  # `super()` asks for it
                    return type(first)
                if name in _OF_THE_FIRST:
                    return getattr(first, name)
                if name not in vars(first) and _runs_on_stand_in(type(first), name):
                    return inspect.getattr_static(first, name).__get__(self, type(first))
                shared.require_agreement(name)
                return getattr(first, name)

            def __setattr__(self, name: str, value: object) -> NoReturn:
                raise Unpackable(f"the loss sets self.{name}")

        return StandIn()  # type: ignore[return-value]

    def require_agreement(self, name: str) -> None:
        """Refuse an attribute unless all have the value that it had when it was first read."""
        for net in self.nets:
            try:
                value = describe(getattr(net, name)) if hasattr(net, name) else None
            except Unpackable:
                raise Unpackable(f"the loss reads self.{name}, which is one fit's own") from None
            if self._read.setdefault(name, value) != value:
                raise Unpackable(f"the loss reads self.{name}, which differs among fits or epochs")

    def require_unchanged(self) -> None:
        """Refuse a change of what the loss has read, as a recorded step would miss it."""
        for name in self._read:
            self.require_agreement(name)


def _runs_on_stand_in(estimator_type: type, name: str) -> bool:
    """Tell whether this is a step of the loss, or a method or property that the user has added."""
    for owner in estimator_type.__mro__:
        if name in vars(owner):
            is_code = isinstance(vars(owner)[name], FunctionType | property | classmethod)
            is_users = not is_from_netwrap(owner) and not hasattr(BaseNet, name)
            return is_code and (is_users or name in LOSS_STEPS)
    return False
