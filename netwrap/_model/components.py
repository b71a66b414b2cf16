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
from netwrap._data.tables.encoding import TableEncoding
from netwrap._model.copying import copy_instance
from netwrap._model.seeds import preserved_generators
from netwrap._modules.mlp import MLP
from netwrap._tasks.general import Task
from netwrap._tasks.heads import are_heads
from netwrap._utils.errors import warn
from netwrap._utils.params import check_keywords, signature, with_prefix
from netwrap._utils.types import Params

# What a constructor can ask for, by the name of its argument. `None` where the data does not tell.
_Sizes = Mapping[str, object]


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
    settings: Params  # its `name__*` parameters, without the prefix
    optimizer: str | None
    sizes: Mapping[str, int | Infer] = field(default_factory=dict)  # where not the module's

    @property
    def asks_for_table(self) -> bool:
        """Whether the constructor requires `cardinalities`, and the user has not given them."""
        if _is_instance(self.spec) or "cardinalities" in self.settings:
            return False
        return bool(_sizes_to_fill(self.spec, {"cardinalities": None}))


def build_all(recipes: Mapping[str, Recipe], schema: Schema, task: Task) -> dict[str, Any]:
    """Make each component that is not `None`, sized for the data."""
    defaults = {"module": MLP, "criterion": task.default_criterion()}
    components = {}
    for name, recipe in recipes.items():
        spec = defaults.get(name) if recipe.spec is None else recipe.spec
        if spec is not None:
            sizes = _sizes_for(spec, recipe, schema, task)
            part = _build(name, spec, recipe.settings, sizes)
            components[name] = _uncompiled(name, part)
        elif recipe.settings:
            raise ValueError(f"{name}__{next(iter(recipe.settings))} is set, but {name} is None.")
    if not isinstance(components["module"], nn.Module):
        raise TypeError(
            "module must be a torch.nn.Module, its class or a function that returns one; got "
            f"{components['module']!r}."
        )
    return components


def table_sizes(spec: Callable[..., object], encoding: TableEncoding) -> dict[str, object]:
    """Return those of a table's sizes that a module's constructor declares."""
    sizes = {
        "in_features": encoding.in_features,
        "cardinalities": encoding.cardinalities,
        "plain_features": encoding.plain_features,
    }
    return {name: sizes[name] for name in _sizes_to_fill(spec, sizes)}


def _sizes_for(spec: object, recipe: Recipe, schema: Schema, task: Task) -> _Sizes:
    """Read the sizes from the data, and put those that the recipe sets in their place."""
    encoding = schema.encoding
    of_data = {
        "in_features": schema.in_features(flattened=_unbound(spec) is MLP),
        "out_features": task.n_outputs,
        "cardinalities": encoding.cardinalities if encoding else None,
        "plain_features": encoding.text_outputs if encoding else None,
    }
    sizes = dict(of_data)
    for key, size in recipe.sizes.items():
        sizes[key] = of_data[size.value] if isinstance(size, Infer) else size
    return sizes


def _build(name: str, spec: Any, settings: Params, sizes: _Sizes) -> object:
    """Make the component `name` without touching anything the user passed."""
    is_criterion = name == "criterion"
    if is_criterion and are_heads(spec):
        return _build_heads(spec, settings, sizes)

    if isinstance(spec, str):
        if is_criterion and spec == "module" and not settings:
            return spec
        other = ", or 'module' without settings" if is_criterion else ""
        raise ValueError(f"{name} must be a class, a function or an instance{other}, got {spec!r}.")

    if _is_instance(spec):
        if settings:
            raise ValueError(
                f"{name} is an instance, so {name}__{next(iter(settings))} cannot take effect. "
                f"Pass the class instead: {name}={type(spec).__name__}."
            )
        return copy_instance(spec)

    check_keywords(name, spec, settings)
    if is_criterion and not isinstance(_unbound(spec), type | nn.Module):
        # A function is the loss itself, so it is bound to its settings and not called.
        return copy_instance(functools.partial(spec, **settings) if settings else spec)
    return _construct(spec, _arguments(name, spec, settings, sizes))


def _build_heads(specs: Mapping[str, object], settings: Params, sizes: _Sizes) -> dict[str, object]:
    """Make a criterion for each head of the module."""
    for key in settings:
        head = key.partition("__")[0]
        if head not in specs:
            raise ValueError(f"criterion__{key} names no head: write criterion__<head>__{key}.")
    return {
        head: _build("criterion", spec, with_prefix(settings, head), sizes)
        for head, spec in specs.items()
    }


def _arguments(name: str, spec: Callable[..., object], settings: Params, sizes: _Sizes) -> Params:
    """Return the settings, with the sizes that `spec` declares or that an `Infer` asks for."""
    size_by_argument = {key: key for key in _sizes_to_fill(spec, sizes) if key not in settings}
    for key, value in settings.items():
        if isinstance(value, Infer):
            size_by_argument[key] = value.value

    arguments = dict(settings)
    for key, size_name in size_by_argument.items():
        if sizes[size_name] is None:
            raise ValueError(f"{size_name} cannot be read from this data. Set {name}__{key}.")
        arguments[key] = sizes[size_name]
    return arguments


def _sizes_to_fill(spec: Callable[..., object], sizes: _Sizes) -> list[str]:
    """List the sizes that `spec` declares, but for those a `partial` or the default must fill."""
    declared = signature(spec).parameters
    bound = getattr(spec, "keywords", ())
    names = []
    for key, size in sizes.items():
        if key not in declared or key in bound:
            continue
        is_required = declared[key].default is inspect.Parameter.empty
        if size is not None or is_required:
            names.append(key)
    return names


def _construct(spec: Callable[..., object], arguments: Params) -> object:
    """Call a class or a factory. Copy the module if it may hold weights that are the user's."""

    def build() -> object:
        return spec(**copy_instance(arguments))

    built = build()
    if not isinstance(built, nn.Module) or spec is MLP:
        return built
    # A factory may return any existing module, so its result is always copied.
    if isinstance(spec, type) and not _shares_weights(built, build):
        return built
    return copy_instance(built)


def _shares_weights(built: nn.Module, build_again: Callable[[], Any]) -> bool:
    """Tell whether a class uses weights that existed before, as of a pretrained backbone."""
    addresses = _addresses(built)
    if not addresses:
        return False
    # A class that can be built only once shares nothing with a second build.
    with contextlib.suppress(Exception), preserved_generators(torch.device("cpu")):
        again = build_again()
        return not addresses.isdisjoint(_addresses(again))
    return False


def _addresses(module: nn.Module) -> set[int]:
    """Return where a module's dense weights and buffers are in memory."""
    tensors = (*module.parameters(), *module.buffers())
    dense = [x for x in tensors if not is_lazy(x) and x.layout is torch.strided]
    return {x.data_ptr() for x in dense} - {0}  # 0 is that of all empty tensors


def _uncompiled(name: str, part: object) -> object:
    """Take a module out of `torch.compile`'s private wrapper, which renames its weights."""
    if not hasattr(part, "_orig_mod"):
        return part
    warn(f"{name} is used without its torch.compile wrapper. Set compile=True.")
    return part._orig_mod


def _is_instance(spec: object) -> bool:
    """Tell a finished component from a class or a function."""
    return isinstance(spec, nn.Module) or not callable(spec)


def _unbound(spec: object) -> object:
    """Return what a `functools.partial` calls; anything else as it is."""
    return getattr(spec, "func", spec)
