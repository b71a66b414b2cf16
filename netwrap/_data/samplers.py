"""Telling a user's samplers the epoch, by which some of them shuffle."""

from collections.abc import Mapping
from typing import Any


class SamplerEpochs:
    """Calls `set_epoch` during a fit, and undoes that afterwards.

    The samplers are the user's objects, and their attributes are part of a checkpoint's name.
    """

    def __init__(self) -> None:
        self._before: dict[int, tuple[Any, dict[str, Any]]] = {}

    def set(self, options: Mapping[str, Any], epoch: int) -> None:
        """Tell the samplers among a loader's `options` the number of the epoch."""
        samplers = [each for each in _samplers_in(options) if hasattr(each, "set_epoch")]
        # One sampler may pass the epoch on to another, so all are noted before the first call.
        for sampler in samplers:
            if hasattr(sampler, "__dict__") and id(sampler) not in self._before:
                self._before[id(sampler)] = (sampler, vars(sampler).copy())
        for sampler in samplers:
            sampler.set_epoch(epoch)

    def restore(self) -> None:
        """Give the samplers the attributes that they came with."""
        for sampler, attributes in self._before.values():
            sampler.__dict__ = attributes
        self._before.clear()


def _samplers_in(options: Mapping[str, Any]) -> list[Any]:
    """List the sampler, the batch sampler and those that they wrap, each once."""
    found: dict[int, Any] = {}
    for name in ("batch_sampler", "sampler"):
        sampler = options.get(name)
        while sampler is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return list(found.values())
