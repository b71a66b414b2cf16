"""From parameters to a model: its components, optimizers and callbacks."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Adam, Optimizer

from netwrap._data.inputs import Reader
from netwrap._data.schema import Schema
from netwrap._model.components import Component, build, check_keywords
from netwrap._model.model import Model, Progress
from netwrap._model.optimizers import build_optimizer, match_parameters
from netwrap._model.runtime import Runtime
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss
from netwrap._training.callback import Callback
from netwrap._utils.errors import did_you_mean, warn
from netwrap._utils.params import keywords, named_parameters, with_prefix


def declared_components(net: Any) -> dict[str, Component]:
    """Collect `components` along the class hierarchy."""
    declared: dict[str, Component] = {}
    for base in reversed(type(net).__mro__):
        declared.update(vars(base).get("components", {}))
    return declared


def optimizer_names(net: Any) -> list[str]:
    """List the optimizers that the declared components name."""
    names = (component.optimizer for component in declared_components(net).values())
    return [name for name in dict.fromkeys(names) if name is not None]


def build_model(
    net: Any,
    params: dict[str, Any],
    runtime: Runtime,
    reader: Reader,
    schema: Schema,
    task: Task,
    seed: int,
) -> Model:
    """Build the components. Optimizers follow once lazy modules have their parameters."""
    components, optimizer_of = {}, {}
    for name, component in declared_components(net).items():
        spec, settings = net._recipe(name, task)
        if spec is None and settings:
            raise ValueError(f"{name}__{next(iter(settings))} is set, but {name} is None.")
        if spec is not None:
            components[name] = _build(name, spec, settings, net._sizes(name, spec, schema, task))
            optimizer_of[name] = component.optimizer
    if not isinstance(components["module"], nn.Module):
        raise TypeError(
            "module must be a torch.nn.Module, its class or a function that returns one; got "
            f"{components['module']!r}."
        )
    runtime = dataclasses.replace(runtime, integers=_integers(params, components["module"], schema))
    loss = Loss(components.get("criterion"))
    task.read_criterion(loss)
    model = Model(
        params, runtime, reader, schema, task, Progress(seed), components, optimizer_of, loss
    )
    for name, module in model.modules.items():
        if any(p.is_floating_point() and p.dtype.itemsize < 4 for p in module.parameters()):
            warn(
                f"{name} has half-precision weights, which train badly; its copy is upcast. For "
                "half-precision speed, set precision='bf16-mixed'."
            )
        runtime.adopt(module)
    model.eval()
    return model


def _build(name: str, spec: Any, settings: dict[str, Any], sizes: dict[str, Any]) -> Any:
    """Build a component; a criterion that is a function is bound to its settings, not called."""
    is_function = callable(spec) and not isinstance(getattr(spec, "func", spec), type | nn.Module)
    if name == "criterion" and is_function:
        check_keywords(name, spec, settings)
        return functools.partial(spec, **settings) if settings else copy.deepcopy(spec)
    if isinstance(spec, str):
        raise ValueError(f"{name} must be a class, a function or an instance, got {spec!r}.")
    return _uncompiled(name, build(name, spec, settings, sizes))


def _uncompiled(name: str, part: Any) -> Any:
    """Take a module out of `torch.compile`'s private wrapper, which renames its weights."""
    if not hasattr(part, "_orig_mod"):
        return part
    warn(f"{name} is used without its torch.compile wrapper. Set compile=True.")
    return part._orig_mod


def add_optimizers(model: Model) -> None:
    """Give each group of components its optimizer, and freeze those that have none."""
    for name, module in model.modules.items():
        optimizer = model.optimizer_of[name]
        if optimizer is None:
            module.requires_grad_(False)
        elif optimizer not in model.optimizers:
            model.optimizers[optimizer] = _new_optimizer(model, optimizer, model.params)


def _new_optimizer(model: Model, name: str, params: Mapping[str, Any]) -> Optimizer:
    trained = {k: m for k, m in model.modules.items() if model.optimizer_of[k] is not None}
    groups = [
        (match_parameters(trained, p), options) for p, options in params["param_groups"] or ()
    ]
    spec, modules = params.get(name, Adam), list(model.trained_by(name).values())
    return build_optimizer(name, spec, optimizer_settings(params, name), modules, groups)


def optimizer_settings(params: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return an optimizer's arguments; `lr` serves each one that has no rate of its own."""
    return ({} if params["lr"] is None else {"lr": params["lr"]}) | with_prefix(params, name)


def build_callbacks(params: Mapping[str, Any], model: Model | None = None) -> dict[str, Callback]:
    """Copy the callbacks. Those that `model` already runs go on with their state."""
    before = _named_callbacks(model.params["callbacks"]) if model else {}
    specs, settings = _named_callbacks(params["callbacks"]), with_prefix(params, "callbacks")
    for key in settings:
        name, separator, _ = key.partition("__")
        if name in specs and not separator:
            raise ValueError(f"To replace or remove {name}, set the whole list `callbacks`.")
        if name not in specs:
            raise ValueError(
                f"callbacks__{key} must be callbacks__<name>__<parameter>, with a name among "
                f"{list(specs)}.{did_you_mean(name, specs)}"
            )
    built = {}
    for name, spec in specs.items():
        own = with_prefix(settings, name)
        names, takes_more = named_parameters(type(spec)), keywords(type(spec))[1]
        for key in own:
            if key not in names and not takes_more:
                raise ValueError(
                    f"Unknown parameter callbacks__{name}__{key}: {type(spec).__name__} takes "
                    f"{list(names)}.{did_you_mean(key, names)}"
                )
        running = model.callbacks[name] if model and before.get(name) is spec else None
        built[name] = (running or copy.deepcopy(spec)).set_params(**copy.deepcopy(own))
    return built


def _named_callbacks(callbacks: Any) -> dict[str, Callback]:
    named: dict[str, Callback] = {}
    for entry in [callbacks] if isinstance(callbacks, Callback | type) else callbacks or ():
        name, callback = entry if isinstance(entry, tuple) else (None, entry)
        if not isinstance(callback, Callback):
            raise TypeError(
                "callbacks must be instances of netwrap.callbacks.Callback, or (name, instance) "
                f"pairs; got {callback!r}."
            )
        for method in vars(type(callback)):
            if method.startswith("on_") and not hasattr(Callback, method):
                hint = did_you_mean(method, (hook for hook in vars(Callback) if hook[:3] == "on_"))
                warn(f"{method} is not a hook, so no fit calls it.{hint}")
        if name is None:
            count = sum(type(other) is type(callback) for other in named.values())
            name = type(callback).__name__
            name += f"_{count + 1}" if name in named else ""
        if name in named or "__" in name:
            raise ValueError(f"The callback name {name!r} is used twice, or contains '__'.")
        named[name] = callback
    return named


def continue_model(
    net: Any, model: Model, params: dict[str, Any], runtime: Runtime, reader: Reader
) -> None:
    """Take over the changed parameters that a continued fit can, and refuse the others."""
    components, optimizers = declared_components(net), optimizer_names(net)
    fixed = {*components, *optimizers, "param_groups", "input_dtype", *net._fixed_parameters}
    changed = [
        key
        for key in {**model.params, **params}
        if not _same(model.params.get(key), params.get(key))
    ]
    refused = [key for key in changed if key in fixed or key.partition("__")[0] in components]
    refused += ["precision"] if runtime.dtype != model.runtime.dtype else []
    for name, part in (model.components | model.optimizers).items():
        refused += [f"{name}_"] if getattr(net, f"{name}_") is not part else []
    if refused:
        raise ValueError(
            f"{', '.join(refused)} changed since the last fit, which a continued fit cannot take "
            "over. Call fit with warm_start=False to start again."
        )
    callbacks = build_callbacks(params, model)
    for name in model.optimizers:
        retune(model, name, optimizer_settings(model.params, name), params)
    model.move(dataclasses.replace(runtime, integers=model.runtime.integers))
    model.params, model.reader, model.callbacks = params, reader, callbacks
    model.progress.stopped, model.progress.restored_epoch = False, None
    model.task.read_criterion(model.loss)


def retune(model: Model, name: str, before: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Pass an optimizer the settings in `params` that differ from `before`."""
    optimizer, now = model.optimizers[name], optimizer_settings(params, name)
    changed = [key for key in {**before, **now} if not _same(before.get(key), now.get(key))]
    if not changed:
        return
    # A new optimizer checks the values, and knows the defaults of those that were unset.
    fresh = _new_optimizer(model, name, params)
    for group, wanted in zip(optimizer.param_groups, fresh.param_groups, strict=False):
        group.update({key: wanted[key] for key in changed if key in wanted})
    optimizer.defaults.update(fresh.defaults)


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray | torch.Tensor) or isinstance(b, np.ndarray | torch.Tensor):
        return type(a) is type(b) and a.shape == b.shape and bool((a == b).all())
    return bool(a == b)


def _integers(params: Mapping[str, Any], module: nn.Module, schema: Schema) -> str:
    if params["input_dtype"] != "auto":
        return str(params["input_dtype"])
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    return "index" if embeds and not schema.has_floats else "fields"
