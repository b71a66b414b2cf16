"""Fixed names for the private classes and functions that a pickle can hold. Not for import.

A pickle names a class by its module and its name. Each object below goes by the name that it has
here, so it can move to another file or be renamed in its own. Never change or remove a name here.
"""

import importlib
from collections.abc import Callable

from netwrap._model import half
from netwrap._model.batched_muon import BatchedMuon
from netwrap._model.combined import CombinedOptimizer
from netwrap._modules.tabular import _Categories, _Numbers
from netwrap._storage import plain
from netwrap._tasks.likelihood import NegativeLogLikelihood
from netwrap._utils.accumulators import Collector, _Kept
from netwrap.callbacks._metric import _Function, _never, _Stateful
from netwrap.callbacks._monitor import Monitor


def register(objects: dict[str, Callable[..., object]]) -> None:
    """Make pickle and skops store each object as `netwrap.stored.<its key>`."""
    for name, value in objects.items():
        value.__module__ = __name__
        value.__name__ = name
        value.__qualname__ = name
        globals()[name] = value


LAYERS: dict[str, Callable[..., object]] = {
    "TableNumbers": _Numbers,
    "TableCategories": _Categories,
}
register(LAYERS)
# Like torch's layers, these need no entry in skops' list of trusted types.
plain.register({f"stored.{name}": layer for name, layer in LAYERS.items()})

# netwrap's optimizers, of which the first is a parameter of a table regressor's members.
register({"BatchedMuon": BatchedMuon, "CombinedOptimizer": CombinedOptimizer})
plain.register({"stored.BatchedMuon": BatchedMuon, "stored.CombinedOptimizer": CombinedOptimizer})

# The default criterion of a module that returns a distribution.
register({"NegativeLogLikelihood": NegativeLogLikelihood})
plain.register({"stored.NegativeLogLikelihood": NegativeLogLikelihood})

# The hooks of a module whose frozen weights stay in half precision.
register(
    {
        "cast_inputs": half.cast_inputs,
        "cast_output_like": half.cast_output_like,
        "widen_output": half.widen_output,
        "widen_for_loading": half.widen_for_loading,
    }
)

# What callbacks hold while a fit runs, and so does a net that is pickled from within a callback.
register(
    {
        "Monitor": Monitor,
        "FunctionMetric": _Function,
        "StatefulMetric": _Stateful,
        "never": _never,
        "Collector": Collector,
        "KeptTensors": _Kept,
    }
)


def __getattr__(name: str) -> object:
    # `model_selection` is slow to import, so it registers its class on first use.
    if name == "PositionScorer":
        importlib.import_module("netwrap.model_selection")
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
