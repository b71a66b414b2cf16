"""Callbacks: pass instances in an estimator's ``callbacks``."""

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.origins import export as _export
from netwrap.callbacks._augment import Augment
from netwrap.callbacks._checkpoint import Checkpoint
from netwrap.callbacks._layer_stats import LayerStats
from netwrap.callbacks._loggers import MLflow, TensorBoard, WandB
from netwrap.callbacks._metric import BatchHistory, Metric, PhaseTimer
from netwrap.callbacks._scheduling import LRScheduler
from netwrap.callbacks._stopping import EarlyStopping, OptunaPruning
from netwrap.callbacks._training_rows import Mixup, PseudoLabel, SignalAnnealing
from netwrap.callbacks._weights import Freeze, WeightAveraging

__all__ = [
    "Augment",
    "BatchHistory",
    "Callback",
    "Checkpoint",
    "Context",
    "EarlyStopping",
    "Freeze",
    "LRScheduler",
    "LayerStats",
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
