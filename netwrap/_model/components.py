"""The one way to build a component from a class, a factory or an instance."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from netwrap._data.schema import Schema
from netwrap._model.copying import copy_instance
from netwrap._model.seeds import preserved_generators
from netwrap._modules.mlp import MLP
from netwrap._tasks.general import Task
from netwrap._tasks.heads import are_heads
from netwrap._utils.errors import warn
from netwrap._utils.params import check_keywords, signature, with_prefix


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


@dataclass(frozen=True)
class Recipe:
    """A component as the parameters describe it."""

    spec: Any  # a class, a factory, an instance, or `None`
    settings: Mapping[str, Any]
    optimizer: str | None
    sizes: Mapping[str, int | Infer] = field(default_factory=dict)  # where not the module's

    @property
    def asks_for_table(self) -> bool:
        """Whether the constructor requires `cardinalities`, and the user has not given them."""
        is_built = callable(self.spec) and not isinstance(self.spec, nn.Module)
        is_open = is_built and "cardinalities" not in self.settings
        return is_open and bool(_open_sizes(self.spec, {"cardinalities": None}))


def build_all(recipes: Mapping[str, Recipe], schema: Schema, task: Task) -> dict[str, Any]:
    """Make each component that is not `None`, sized for the data."""
    defaults, components = {"module": MLP, "criterion": task.default_criterion()}, {}
    for name, recipe in recipes.items():
        spec = defaults.get(name) if recipe.spec is None else recipe.spec
        if spec is None and recipe.settings:
            raise ValueError(f"{name}__{next(iter(recipe.settings))} is set, but {name} is None.")
        in_features = schema.in_features(flattened=getattr(spec, "func", spec) is MLP)
        sizes: dict[str, Any] = {"in_features": in_features, "out_features": task.n_outputs}
        sizes["cardinalities"] = schema.encoding.cardinalities if schema.encoding else None
        sizes |= {k: sizes[n.value] if isinstance(n, Infer) else n for k, n in recipe.sizes.items()}
        if spec is not None:
            components[name] = _uncompiled(name, _build(name, spec, recipe.settings, sizes))
    if not isinstance(components["module"], nn.Module):
        raise TypeError(
            "module must be a torch.nn.Module, its class or a function that returns one; got "
            f"{components['module']!r}."
        )
    return components


def _build(name: str, spec: Any, settings: Mapping[str, Any], sizes: Mapping[str, Any]) -> Any:
    """Make the component `name` without touching anything the user passed."""
    if name == "criterion" and are_heads(spec):
        for key in (key for key in settings if key.partition("__")[0] not in spec):
            raise ValueError(f"criterion__{key} names no head: write criterion__<head>__{key}.")
        return {k: _build(name, x, with_prefix(settings, k), sizes) for k, x in spec.items()}
    if isinstance(spec, str) and ((name, spec) != ("criterion", "module") or settings):
        other = ", or 'module' without settings" * (name == "criterion")
        raise ValueError(f"{name} must be a class, a function or an instance{other}, got {spec!r}.")
    if isinstance(spec, nn.Module) or not callable(spec):
        if settings:
            raise ValueError(
                f"{name} is an instance, so {name}__{next(iter(settings))} cannot take effect. "
                f"Pass the class instead: {name}={type(spec).__name__}."
            )
        return copy_instance(spec)
    check_keywords(name, spec, settings)
    if name == "criterion" and not isinstance(getattr(spec, "func", spec), type | nn.Module):
        # A function is the loss itself, so it is bound to its settings and not called.
        return copy_instance(functools.partial(spec, **settings) if settings else spec)
    inferred = {key: key for key in _open_sizes(spec, sizes) if key not in settings}
    inferred |= {key: value.value for key, value in settings.items() if isinstance(value, Infer)}
    for key, size in inferred.items():
        if sizes[size] is None:
            raise ValueError(f"{size} cannot be read from this data. Set {name}__{key}.")
    wanted = {**settings, **{key: sizes[size] for key, size in inferred.items()}}
    built = spec(**copy_instance(wanted))
    if not isinstance(built, nn.Module) or spec is MLP:
        return built
    if isinstance(spec, type) and not _is_shared(built, lambda: spec(**copy_instance(wanted))):
        return built
    return copy_instance(built)


def _is_shared(built: nn.Module, build_again: Callable[[], nn.Module]) -> bool:
    """Tell whether a class reaches for weights that existed before, as of a pretrained backbone."""

    def memory(module: nn.Module) -> set[int]:
        tensors = (x for x in (*module.parameters(), *module.buffers()) if not is_lazy(x))
        return {x.data_ptr() for x in tensors if x.layout is torch.strided} - {0}

    if not memory(built):
        return False
    # A class that can be built only once shares nothing with a second build.
    with contextlib.suppress(Exception), preserved_generators(torch.device("cpu")):
        again = build_again()
        return not memory(built).isdisjoint(memory(again))
    return False


def _uncompiled(name: str, part: Any) -> Any:
    """Take a module out of `torch.compile`'s private wrapper, which renames its weights."""
    if not hasattr(part, "_orig_mod"):
        return part
    warn(f"{name} is used without its torch.compile wrapper. Set compile=True.")
    return part._orig_mod


def _open_sizes(spec: Any, sizes: Mapping[str, Any]) -> list[str]:
    """List the sizes that `spec` declares, but for those a `partial` or the default must fill."""
    declared = signature(spec).parameters
    return [
        key
        for key, size in sizes.items()
        if key in declared
        and key not in getattr(spec, "keywords", ())
        and (size is not None or declared[key].default is inspect.Parameter.empty)
    ]
