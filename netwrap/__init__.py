"""Hand it a PyTorch module, get a real scikit-learn estimator."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from netwrap import callbacks, distances, metrics
from netwrap import stored as _stored
from netwrap._data.batch import Batch
from netwrap._data.rows import Rows
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._ensembles.checkpoints import CheckpointEnsemble
from netwrap._ensembles.ensemble import NeuralNetEnsemble
from netwrap._ensembles.tables.estimators import TabularClassifier, TabularRegressor
from netwrap._estimators.base import BaseNet as _BaseNet
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.gan import NeuralNetGAN
from netwrap._estimators.net import NeuralNet
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._history.history import History
from netwrap._loading import load
from netwrap._model.components import Component, Infer
from netwrap._modules.mlp import MLP
from netwrap._modules.tabular import TabularMLP
from netwrap._storage import legacy as _legacy
from netwrap._utils.errors import NetwrapWarning, NonFiniteLossError
from netwrap._utils.nested import to_device
from netwrap._utils.origins import export as _export
from netwrap._wrappers.range_test import find_lr
from netwrap._wrappers.transformer import NeuralNetTransformer

if TYPE_CHECKING:
    from netwrap import model_selection

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "Batch",
    "CheckpointEnsemble",
    "Component",
    "History",
    "Infer",
    "NetwrapWarning",
    "NeuralNet",
    "NeuralNetClassifier",
    "NeuralNetEnsemble",
    "NeuralNetGAN",
    "NeuralNetRegressor",
    "NeuralNetTransformer",
    "NonFiniteLossError",
    "Rows",
    "TabularClassifier",
    "TabularMLP",
    "TabularRegressor",
    "callbacks",
    "distances",
    "find_lr",
    "load",
    "metrics",
    "model_selection",
    "pack_sequences",
    "pad_sequences",
    "to_device",
]

_export(globals())
_legacy.install([globals(), *map(vars, (callbacks, distances, metrics, _stored))], _BaseNet)


def __getattr__(name: str) -> object:
    if name == "model_selection":  # imported on first use, as scikit-learn's own is slow to import
        return _import_module("netwrap.model_selection")
    raise AttributeError(f"module 'netwrap' has no attribute {name!r}")
