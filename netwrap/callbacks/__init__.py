"""Callbacks: pass instances in an estimator's ``callbacks``."""

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.exports import export as _export
from netwrap.callbacks._annealing import SignalAnnealing
from netwrap.callbacks._augment import Augment
from netwrap.callbacks._averaging import WeightAveraging
from netwrap.callbacks._checkpoint import Checkpoint
from netwrap.callbacks._freezing import Freeze
from netwrap.callbacks._loggers import TensorBoard, WandB
from netwrap.callbacks._measuring import BatchHistory, PhaseTimer
from netwrap.callbacks._metric import Metric
from netwrap.callbacks._mixup import Mixup
from netwrap.callbacks._mlflow import MLflow
from netwrap.callbacks._pruning import OptunaPruning
from netwrap.callbacks._pseudo_label import PseudoLabel
from netwrap.callbacks._scheduling import LRScheduler
from netwrap.callbacks._stopping import EarlyStopping

__all__ = [
    "Augment",
    "BatchHistory",
    "Callback",
    "Checkpoint",
    "Context",
    "EarlyStopping",
    "Freeze",
    "LRScheduler",
    "MLflow",
    "Metric",
    "Mixup",
    "OptunaPruning",
    "PhaseTimer",
    "PseudoLabel",
    "SignalAnnealing",
    "TensorBoard",
    "WandB",
    "WeightAveraging",
]

_export(globals())
