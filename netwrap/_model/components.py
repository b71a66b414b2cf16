"""The one way to build a component from a class, a factory or an instance."""

import copy
import enum
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from netwrap._model.copying import copy_instance, may_share_modules
from netwrap._utils.errors import did_you_mean
from netwrap._utils.params import keywords


@dataclass(frozen=True)
class Component:
    """Declares a part of an estimator, in its class attribute ``components``.

    The part ``name`` is built in ``fit`` from the parameters ``name`` and ``name__*``, kept as
    ``name_``, moved to the device and stored by ``save``.

    Parameters
    ----------
    optimizer : str or None, default="optimizer"
        The optimizer that trains the part. Another name, such as ``"aux_optimizer"``, makes a
        further optimizer with that parameter name and prefix. With ``None`` the part is frozen
        and stays in eval mode.
    """

    optimizer: str | None = "optimizer"


class Infer(enum.Enum):
    """A size to take from the data, as in ``module__n_inputs=Infer.IN_FEATURES``.

    Attributes
    ----------
    IN_FEATURES
        The length of the last axis of ``X``.
    OUT_FEATURES
        The number of classes, labels or targets.
    """

    IN_FEATURES = "in_features"
    OUT_FEATURES = "out_features"


def build(name: str, spec: Any, settings: Mapping[str, Any], sizes: Mapping[str, Any]) -> Any:
    """Make the component `name` without touching anything the user passed."""
    if isinstance(spec, nn.Module) or not callable(spec):
        if settings:
            raise ValueError(
                f"{name} is an instance, so {name}__{next(iter(settings))} cannot take effect. "
                f"Pass the class instead: {name}={type(spec).__name__}."
            )
        return copy_instance(spec)
    check_keywords(name, spec, settings)
    arguments = {key: Infer(key) for key in _open_sizes(spec, sizes)} | copy.deepcopy(
        dict(settings)
    )
    for key, value in arguments.items():
        if isinstance(value, Infer):
            if sizes[value.value] is None:
                raise ValueError(f"{value.value} cannot be read from this data. Set {name}__{key}.")
            arguments[key] = sizes[value.value]
    built = spec(**arguments)
    return copy_instance(built) if may_share_modules(spec, built) else built


def check_keywords(prefix: str, target: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a `prefix__name` that `target` does not take."""
    if not settings:
        return
    names, takes_more = keywords(target)
    for key in settings:
        if key not in names and not takes_more:
            raise ValueError(
                f"Unknown parameter {prefix}__{key}: {getattr(target, '__name__', prefix)} takes "
                f"{', '.join(names) or 'no arguments'}."
                + did_you_mean(key, names, prefix=f"{prefix}__")
            )


def _open_sizes(spec: Any, sizes: Mapping[str, Any]) -> list[str]:
    """List the sizes that `spec` declares, but for those a `partial` or the default must fill."""
    declared = inspect.signature(spec).parameters
    return [
        key
        for key, size in sizes.items()
        if key in declared
        and key not in getattr(spec, "keywords", ())
        and (size is not None or declared[key].default is inspect.Parameter.empty)
    ]
