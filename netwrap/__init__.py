"""Hand it a PyTorch module, get a real scikit-learn estimator."""

from netwrap import callbacks, metrics
from netwrap._components import Component, Infer
from netwrap._data.batch import Batch
from netwrap._data.rows import Rows
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.net import NeuralNet
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._exceptions import NonFiniteLossError
from netwrap._history import History
from netwrap._mlp import MLP
from netwrap._nested import to_device

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "Batch",
    "Component",
    "History",
    "Infer",
    "NeuralNet",
    "NeuralNetClassifier",
    "NeuralNetRegressor",
    "NonFiniteLossError",
    "Rows",
    "callbacks",
    "metrics",
    "pack_sequences",
    "pad_sequences",
    "to_device",
]
