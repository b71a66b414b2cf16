"""Which stored fit is the running one: by a hash of its inputs, and by what its model computes."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from netwrap._model.parameters import describe_parameter
from netwrap._storage import legacy
from netwrap._storage.fingerprint import Hasher, SharedData
from netwrap._storage.form import OTHER_ARCHITECTURE
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.types import State

_CODE_DIGITS = 12  # of a folder's name

# Shares of a result's largest number. Two CPUs differ only in the order of their sums; a GPU may
# multiply in TF32, which has 10 bits, and half precision has as few.
_SAME_ROUNDING = 1e-4
_OTHER_ROUNDING = 1e-2
_REPEATED = 1e-5  # between two runs in one process
_SMALLEST_SCALE = 1e-2  # a result that is about 0 is all rounding


def fit_keys(ctx: Context) -> list[str]:
    """Return the name of the fit's subfolder, then the names that earlier releases gave it.

    Before its dash, a name hashes the data and the parameters; after it, code and instances.
    """
    params, callbacks = _what_decides_the_fit(ctx)
    call = {**ctx.arguments, "partial": ctx.is_partial}
    data = SharedData()
    old_names = legacy.old_folder_names(ctx.estimator_type, params, callbacks, call, data)

    instances = {name: part for name, part in params.items() if isinstance(part, nn.Module)}
    described = params | {name: repr(part) for name, part in instances.items()}
    # Without the arguments that are `None`, so that `fit` can gain one.
    given = {name: call[name] for name in sorted(call) if call[name] is not None}
    fit = (ctx.estimator_type, sorted(described.items()), callbacks, given)
    settings = _FitHasher(data, reads_code=False).fingerprint(fit)
    code = _FitHasher(data, reads_code=True).fingerprint((fit, sorted(instances.items())))
    return [f"{settings}-{code[:_CODE_DIGITS]}", *old_names]


def _what_decides_the_fit(ctx: Context) -> tuple[State, list[tuple[str, Callback]]]:
    """Return the parameters and the named callbacks on which the fit's result depends."""
    kind = ctx.estimator_type
    params = {
        name: value
        for name, value in legacy.without_added_defaults(kind, ctx.params).items()
        if describe_parameter(kind, name).names_checkpoint and name != "callbacks"
    }
    callbacks = []
    for name, callback in zip(ctx.callbacks, _given_callbacks(ctx), strict=True):
        if callback.run_stage == "report":  # where a fit is logged or saved does not change it
            params = {k: v for k, v in params.items() if not k.startswith(f"callbacks__{name}__")}
        else:
            callbacks.append((name, callback))

    if params["random_state"] is not None:
        params["random_state"] = ctx.seed  # a RandomState moves on as it is used
    if ctx.is_continued and not ctx.history:  # the user may have set them after `initialize`
        params["first weights"] = weights_of(ctx)
    if any(callback.depends_on_max_epochs for callback in ctx.callbacks.values()):
        params["max_epochs"] = ctx.params["max_epochs"]
    return params, callbacks


def _given_callbacks(ctx: Context) -> list[Callback]:
    """List the callbacks as the user passed them. The fit runs copies, which change."""
    given = ctx.params["callbacks"] or ()
    if isinstance(given, Callback):
        return [given]
    return [entry[1] if isinstance(entry, tuple) else entry for entry in given]


class _FitHasher(Hasher):
    """A callback that gains a parameter keeps its hash, as an estimator does."""

    def attribute_parts(self, value: object, attributes: State) -> object:
        attributes = legacy.without_added_defaults(type(value), attributes)
        return super().attribute_parts(value, attributes)


def weights_of(ctx: Context) -> list[list[tuple[str, object]]]:
    """List the modules' weights, for a hash."""
    return [list(module.state_dict().items()) for module in ctx.modules.values()]


def is_reproduced(ctx: Context, path: Path, then: State | None) -> bool:
    """Tell whether the model in a file computes, with the present code, what it did `then`."""
    try:
        now = ctx.probe(path)
    except ValueError as error:
        if OTHER_ARCHITECTURE in str(error):
            return False
        raise
    if then is None or then["rows"] != now["rows"]:  # no record, or rows that no seed fixes
        return True

    weights = (weight for module in ctx.modules.values() for weight in module.parameters())
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)
    rounds_alike = then["device"] == now["device"] == "cpu" and not is_half
    changed = _differing(then, now, _SAME_ROUNDING if rounds_alike else _OTHER_ROUNDING)
    if any(ctx.gather(bool(changed))):
        # A result that does not even repeat itself tells nothing. Another kind of device, or
        # model of GPU, draws other numbers from a seed: there, neither does one that needs it.
        has_moved = then["device"] != now["device"] or then.get("gpu") != now["gpu"]
        again = ctx.probe(path, seed=1 if has_moved else 0)
        changed -= _differing(now, again, _REPEATED)
    return not changed


def _differing(one: State, other: State, tolerance: float) -> set[str]:
    """Name the results of one probe that another does not have."""
    return {
        name
        for name, numbers in one["results"].items()
        if not _are_close(numbers, other["results"].get(name, []), tolerance)
    }


def _are_close(one: list[float], other: list[float], tolerance: float) -> bool:
    if len(one) != len(other):
        return False
    scale = np.abs(np.nan_to_num(one, posinf=0, neginf=0)).max(initial=0) + _SMALLEST_SCALE
    return np.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)
