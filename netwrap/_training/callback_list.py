"""From the parameters `callbacks` and `callbacks__*` to a fit's own copies."""

from collections.abc import Mapping
from typing import Any

from netwrap._model.copying import copy_callback
from netwrap._model.model import Model
from netwrap._training.callback import Callback
from netwrap._utils.errors import did_you_mean, warn
from netwrap._utils.params import keywords, named_parameters, with_prefix


def build_callbacks(params: Mapping[str, Any], model: Model | None = None) -> dict[str, Callback]:
    """Copy the callbacks. Those that `model` already runs go on with their state."""
    before = _named_callbacks(model.config.params["callbacks"]) if model else {}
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
        running = model.callbacks.get(name) if model and before.get(name) is spec else None
        built[name] = (running or copy_callback(spec)).set_params(**copy_callback(own))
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
        for method in sorted({*dir(type(callback))} - {*dir(Callback)}):
            if method.startswith("on_"):
                hint = did_you_mean(method, (hook for hook in vars(Callback) if hook[:3] == "on_"))
                warn(f"{method} is not a hook, so no fit calls it.{hint}")
            elif method == "initialize":  # skorch's
                warn("netwrap never calls a callback's initialize. Use on_train_begin instead.")
        if name is None:
            count = sum(type(other) is type(callback) for other in named.values())
            name = type(callback).__name__
            name += f"_{count + 1}" if name in named else ""
        if name in named or "__" in name:
            raise ValueError(f"The callback name {name!r} is used twice, or contains '__'.")
        named[name] = callback
    return named
