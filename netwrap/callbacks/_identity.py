"""Which stored fit is the running one: by a hash of its inputs, and by what its model computes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._model.parameters import describe_parameter
from netwrap._storage.fingerprint import Known, fingerprint
from netwrap._storage.form import OTHER_ARCHITECTURE
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.params import stock_defaults

# The parameters that came after format 1. At their defaults, they are in no folder's name.
_ADDED = ("categorical_features", "quantiles", "ignore_label", "loss_weights", "class_axis")
# Of a result's largest number. Two CPUs differ only in the order of their sums; a GPU may
# multiply in TF32, which has 10 bits, and half precision has as few.
_SAME_ROUNDING = 1e-4
_OTHER_ROUNDING = 1e-2
_REPEATED = 1e-5  # between two runs in one process


def fit_keys(ctx: Context) -> list[str]:
    """Return the name of the fit's subfolder, and those that it has in formats 2 and 1.

    Before its dash, a name hashes the data and the parameters; after it, code and instances.
    """
    kind = ctx.estimator_type
    params = {k: v for k, v in ctx.params.items() if describe_parameter(kind, k).names_checkpoint}
    added = {k: repr(v) for k, v in stock_defaults(kind).items() if k in _ADDED}
    params = {k: v for k, v in params.items() if k not in added or repr(v) != added[k]}
    given = params.pop("callbacks") or ()
    given = [given] if isinstance(given, Callback) else given
    callbacks = []
    for name, entry in zip(ctx.callbacks, given, strict=True):
        callback = entry[1] if isinstance(entry, tuple) else entry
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
    instances = {name: part for name, part in params.items() if isinstance(part, nn.Module)}
    params |= {name: repr(part) for name, part in instances.items()}
    call = {**ctx.arguments, "partial": ctx.is_partial, "trains": True}
    fit = (ctx.estimator_type, sorted(params.items()), callbacks, call)
    data: Known = {}
    keys = []
    for as_before in (False, True):
        settings = fingerprint(fit, "names", data, as_before=as_before)
        code = fingerprint((fit, instances), "instructions", data, as_before=as_before)
        keys.append(f"{settings}-{code[:12]}")
    suffix = f"-{fingerprint(instances, 'format 1', data)[:12]}" if instances else ""
    return [*keys, fingerprint(fit, "format 1", data) + suffix]


def weights_of(ctx: Context) -> list[Any]:
    """List the modules' weights, for a hash."""
    return [list(module.state_dict().items()) for module in ctx.modules.values()]


def is_reproduced(ctx: Context, path: Path, then: dict[str, Any] | None) -> bool:
    """Tell whether the model in a file computes, with the present code, what it did `then`."""
    try:
        now = ctx.probe(path)
    except ValueError as error:
        if OTHER_ARCHITECTURE in str(error):
            return False
        raise
    if then is None or then["rows"] != now["rows"]:  # of format 1; or rows that no seed fixes
        return True
    # Another kind of device draws other numbers from the same seed, as may another model of GPU.
    moved = then["device"] != now["device"] or then.get("gpu") != now["gpu"]
    weights = (x for module in ctx.modules.values() for x in module.parameters())
    is_half = any(x.dtype in (torch.float16, torch.bfloat16) for x in weights)
    is_exact = then["device"] == now["device"] == "cpu" and not is_half
    changed = _differing(then, now, _SAME_ROUNDING if is_exact else _OTHER_ROUNDING)
    if any(ctx.gather(bool(changed))):  # what does not even repeat itself tells nothing
        changed -= _differing(now, ctx.probe(path, seed=int(moved)), _REPEATED)
    return not changed


def _differing(one: dict[str, Any], other: dict[str, Any], tolerance: float) -> set[str]:
    """Name the results of one probe that another does not have."""
    return {
        name
        for name, numbers in one["results"].items()
        if not _close(numbers, other["results"].get(name, []), tolerance)
    }


def _close(a: list[float], b: list[float], tolerance: float) -> bool:
    scale = np.abs(np.nan_to_num(a, posinf=0, neginf=0)).max(initial=0)
    return len(a) == len(b) and np.allclose(a, b, 0, tolerance * (scale + 1e-2), equal_nan=True)
