"""From the parameters `callbacks` and `callbacks__*` to a fit's own copies."""

from collections.abc import Mapping
from typing import Any

from netwrap._model.copying import copy_callback
from netwrap._model.model import Model
from netwrap._training.callback import Callback
from netwrap._utils.errors import did_you_mean
from netwrap._utils.params import keywords, named_parameters, with_prefix


def build_callbacks(params: Mapping[str, Any], model: Model | None = None) -> dict[str, Callback]:
    """Copy the callbacks. Those that `model` already runs go on with their state."""
    specs = named_callbacks(params["callbacks"])
    settings = with_prefix(params, "callbacks")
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
        running = _running_copy(model, name, spec) if model else None
        built[name] = (running or copy_callback(spec)).set_params(**copy_callback(own))
    return built


def given_callbacks(params: Mapping[str, Any]) -> dict[str, tuple[Callback, dict[str, Any]]]:
    """Pair each of the user's callback objects with the parameters that it has now."""
    specs = named_callbacks(params.get("callbacks"))
    return {name: (spec, _parameters_of(spec)) for name, spec in specs.items()}


def pass_on_new_parameters(model: Model) -> None:
    """Give the fit's copies what the user has set on the callback objects since that fit."""
    for name, (spec, _) in model.config.given_callbacks.items():
        _running_copy(model, name, spec)


def _running_copy(model: Model, name: str, spec: Callback) -> Callback | None:
    """Return the model's copy of `spec`, if it has one, with the parameters that `spec` has got.

    Only those that changed are set, as the copy may count in one, or have been set itself.
    """
    original, before = model.config.given_callbacks.get(name, (None, {}))
    running: Callback | None = model.callbacks.get(name)
    if original is not spec or running is None:
        return None
    for key, value in _parameters_of(spec).items():
        if key not in before or value is not before[key]:
            running.set_params(**{key: copy_callback([value])[0]})
            before[key] = value
    return running


def _parameters_of(spec: Callback) -> dict[str, Any]:
    """Like `get_params`, for a callback that may not store every argument under its name."""
    names = [name for name in named_parameters(type(spec)) if hasattr(spec, name)]
    return {**{name: getattr(spec, name) for name in names}, **spec._extra_params}


def named_callbacks(callbacks: Any) -> dict[str, Callback]:
    named: dict[str, Callback] = {}
    for entry in [callbacks] if isinstance(callbacks, Callback | type) else callbacks or ():
        name, callback = entry if isinstance(entry, tuple) else (None, entry)
        if not isinstance(callback, Callback):
            raise TypeError(
                "callbacks must be instances of netwrap.callbacks.Callback, or (name, instance) "
                f"pairs; got {callback!r}."
            )
        if name is None:
            count = sum(type(other) is type(callback) for other in named.values())
            name = type(callback).__name__
            name += f"_{count + 1}" if name in named else ""
        if name in named or "__" in name:
            raise ValueError(f"The callback name {name!r} is used twice, or contains '__'.")
        named[name] = callback
    return named
