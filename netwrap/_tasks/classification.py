"""Labels of any type, and outputs that are logits or probabilities."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from netwrap._data.batch import Batch
from netwrap._data.columns import check_finite, to_numpy
from netwrap._tasks.general import Task, entropy, without_nan, without_spare_axis
from netwrap._tasks.loss import Loss, in_shape_of, main_output
from netwrap._tasks.probabilities import are_probabilities
from netwrap._utils.errors import warn


class Classification(Task):
    """Binary, multiclass or multilabel targets.

    Batches carry positions in `classes`, or floats of shape `(n, classes)`: multilabel
    indicators, or soft labels.
    """

    kind = "classification"
    plain_labels = True

    def __init__(self, output: str, classes: Any = None) -> None:
        super().__init__()
        self.output = output
        self.classes: Any = None if classes is None else np.unique(self.read(classes))
        self.multilabel = False
        self.one_vs_rest = False
        self.n_columns: int | None = None
        self.label_dtype = "int64"

    @property
    def needs_all_targets(self) -> bool:
        return self.classes is None

    @property
    def knows_output(self) -> bool:
        return self.n_columns is not None

    def read(self, y: Any) -> Any:
        if sp.issparse(y) and y.shape[1:] > (1,) and np.isin(y.tocsr().data, (0, 1)).all():
            return y.tocsr()  # densified batch by batch
        if isinstance(y, Dataset | DataLoader):
            raise ValueError(f"y is a {type(y).__name__}. Pass validation data as X_val=...")
        labels = to_numpy(y)
        if labels.ndim == 2 and labels.shape[1] == 1:
            if not isinstance(y, torch.Tensor):
                warn(
                    "A column-vector y was passed when a 1d array was expected. Please change the "
                    "shape of y to (n_samples,), for example using ravel().",
                    DataConversionWarning,
                )
            labels = labels[:, 0]
        if labels.dtype.kind == "T":
            labels = labels.astype(object)
        if labels.dtype == object and not all(isinstance(label, str) for label in labels.flat):
            labels = _as_numbers(labels)
        check_finite(labels, "y", torch.float64)
        if labels.dtype.kind == "c" or (labels.dtype.kind == "f" and (labels % 1).any()):
            raise ValueError(
                "Unknown label type: continuous. A classifier takes class labels; for numbers to "
                "predict, use NeuralNetRegressor."
            )
        if labels.ndim != 1 and not (labels.ndim == 2 and np.isin(labels, (0, 1)).all()):
            raise ValueError(
                f"y has shape {labels.shape}: it must hold one label per row, or be a multilabel "
                "matrix of 0 and 1. For other targets, such as a label per token, use NeuralNet."
            )
        return labels

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        if y is None and self.classes is None:
            raise ValueError("A classifier needs its labels to be built: pass y, or set `classes`.")
        self.multilabel = y is not None and y.ndim == 2
        if self.multilabel:
            self.classes, self.label_dtype = np.arange(y.shape[1]), y.dtype.str
        elif self.classes is None:
            self.classes = np.unique(y)
        self.out_features = len(self.classes)
        if self.out_features < 2:
            raise ValueError(
                f"y has only one class ({self.classes.tolist()}); a classifier needs at least two. "
                "If more will come, name them all in `classes`."
            )

    def weigh_classes(self, class_weight: Any, y: Any, weight: np.ndarray | None) -> None:
        self.weight_of_class = None
        if class_weight is None:
            return
        if self.multilabel:
            raise ValueError(
                "class_weight does not apply to multilabel targets. Use sample_weight, or "
                "criterion__pos_weight."
            )
        if isinstance(class_weight, Mapping):
            weights = compute_class_weight(dict(class_weight), classes=self.classes, y=self.classes)
            if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
                raise ValueError(f"class_weight must be 0 or more, not all 0; got {class_weight}.")
        elif y is None:
            raise ValueError(
                "class_weight='balanced' needs all labels at once, which partial_fit and a stream "
                "with given `classes` do not have. Pass a dict of weights."
            )
        else:
            counts = np.bincount(self.encode(y), weight, len(self.classes))
            weights = counts.sum() / (np.count_nonzero(counts) * np.where(counts, counts, np.inf))
        self.weight_of_class = weights

    def encode(self, y: Any) -> Any:
        labels = self.read(y)
        if labels.shape[1:] != ((len(self.classes),) if self.multilabel else ()):
            raise ValueError(
                f"y has shape {labels.shape}, unlike the y that the net was fitted on."
            )
        if self.multilabel:
            return labels.astype(np.float32)
        known = np.zeros(len(labels), bool)
        if (labels.dtype.kind in "OUS") == (self.classes.dtype.kind in "OUS"):
            positions = np.searchsorted(self.classes, labels).clip(max=len(self.classes) - 1)
            known = self.classes[positions] == labels
        if not known.all():
            raise ValueError(
                f"y has labels not in classes_: {np.unique(labels[~known])[:10].tolist()}. "
                f"The classes are {self.classes[:20].tolist()}; name all of them in `classes`."
            )
        return positions.astype(np.int64, copy=False)

    def decode(self, y: Any) -> Any:
        return (
            to_numpy(y).astype(self.label_dtype) if self.multilabel else self.classes[to_numpy(y)]
        )

    def strata(self, encoded: Any) -> np.ndarray | None:
        return None if self.multilabel else encoded

    def default_criterion(self) -> Any:
        return nn.BCEWithLogitsLoss if self.multilabel else nn.CrossEntropyLoss

    def constant_loss(self, encoded: Any, weight: np.ndarray | None) -> float | None:
        if not self.multilabel:
            return entropy(np.bincount(encoded, weight))
        weight = np.ones(encoded.shape[0]) if weight is None else weight
        shares = weight @ encoded / weight.sum()
        return float(np.mean([entropy(np.array([share, 1 - share])) for share in shares]))

    def forget_output(self, params: Mapping[str, Any]) -> None:
        self.output, self.n_columns = params["output"], None

    def read_criterion(self, loss: Loss) -> None:
        self.one_vs_rest = self.multilabel or str(loss.kind).startswith("binary")

    def inspect_output(self, output: Any, loss: Loss, in_training: Callable[[], Any]) -> None:
        values = self._columns(output)
        self.n_columns = values.shape[1]
        if self.multilabel and loss.takes_classes:
            raise ValueError("Multilabel targets need a criterion such as nn.BCEWithLogitsLoss.")
        if self.output != "auto":
            return
        found = loss.kind == "binary_probabilities" or are_probabilities(values)
        if found and not self._trains_on_probabilities(loss, in_training):
            raise ValueError(
                "The module returns probabilities in eval mode but not in training mode. Leave out "
                "the final softmax or sigmoid: predict_proba applies it."
            )
        if not found and loss.kind == "elementwise" and (self.multilabel or self.n_columns == 1):
            raise ValueError(
                "The criterion pulls the outputs towards 0 and 1, so they are not logits. End the "
                "module in a sigmoid, or set output='probabilities'."
            )
        self.output = "probabilities" if found else "logits"

    def _trains_on_probabilities(self, loss: Loss, in_training: Callable[[], Any]) -> bool:
        return loss.kind == "binary_probabilities" or are_probabilities(
            self._columns(in_training())
        )

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        target = batch.y
        if loss.kind is None:
            output = loss.input(output)
            if self.n_columns == 1:
                target = self._indicators(target, self._columns(output)).flatten()
            return loss(without_spare_axis(output, target), target, batch.weight)
        values = self._columns(output)
        if loss.takes_classes:
            values = self._logits(values)
            if loss.kind == "log_probabilities":
                if target.is_floating_point():  # soft labels, which NLL does not take
                    same = nn.CrossEntropyLoss(loss.option("weight"))
                    return Loss(same)(values, target, batch.weight)
                values = values.log_softmax(1)
            return loss(values, target, batch.weight)
        if loss.kind in ("binary_logits", "binary_margin") and self.output == "probabilities":
            values = torch.logit(_widened(values), torch.finfo(_widened(values).dtype).eps)
        elif loss.kind == "binary_probabilities" and self.output == "logits":
            values = values.sigmoid()
        target = self._indicators(target, values)
        target = 2 * target - 1 if loss.kind == "binary_margin" else target
        return loss(in_shape_of(values, target), target, batch.weight)

    def probabilities(self, output: Any) -> torch.Tensor:
        """Turn a batch's output into one probability per class or label."""
        values = _widened(self._columns(without_nan(output)))
        if self.multilabel:
            return values.clamp(0, 1) if self.output == "probabilities" else values.sigmoid()
        return _softmax(self._logits(values))

    def logits(self, output: Any) -> torch.Tensor:
        """Turn a batch's output into one logit per class, without waiting for the device."""
        return self._logits(_widened(self._columns(output)))

    def log_probabilities(self, output: Any) -> torch.Tensor:
        """Return the logarithm of `probabilities`, without its underflow."""
        values = _widened(self._columns(without_nan(output)))
        if self.multilabel:
            return _safe_log(values) if self.output == "probabilities" else F.logsigmoid(values)
        return self._logits(values).log_softmax(1)

    def predictions(self, output: Any) -> np.ndarray:
        """Turn a batch's output into labels."""
        probabilities = to_numpy(self.probabilities(output))
        return self.decode(probabilities > 0.5 if self.multilabel else probabilities.argmax(1))

    def _columns(self, output: Any) -> torch.Tensor:
        values = main_output(output)
        if values.ndim < 2:  # `squeeze()` drops the row axis too when there is one row
            values = values.reshape(-1, self.n_columns or 1)
        n_classes = len(self.classes)
        single = values.shape[1] == 1 and n_classes == 2 and not self.multilabel
        if values.ndim != 2 or not (values.shape[1] == n_classes or single):
            width = values.shape[1] if values.ndim == 2 else tuple(values.shape[1:])
            raise ValueError(
                f"The module has {width} outputs per row, but y has {n_classes} "
                f"{'labels' if self.multilabel else 'classes'}. Give it {n_classes} outputs, or "
                "let its constructor take `out_features`."
            )
        return values

    def _logits(self, values: torch.Tensor) -> torch.Tensor:
        """Return one column per class whose softmax is the class probabilities."""
        single = values.shape[1] == 1
        if self.output == "probabilities":
            return _safe_log(torch.cat([1 - values, values], 1) if single else values)
        if single:
            return torch.cat([torch.zeros_like(values), values], 1)
        return F.logsigmoid(values) if self.one_vs_rest else values

    def _indicators(self, target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if not target.is_floating_point():
            target = target[:, None] == torch.arange(len(self.classes), device=target.device)
        return target[:, -values.shape[1] :].to(_widened(values).dtype)


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    numbers = np.array(labels.tolist())
    if numbers.dtype.kind not in "biuf":
        kinds = sorted({type(label).__name__ for label in labels.flat})
        raise ValueError(
            f"Unknown label type: y holds {kinds}. Labels must be all text or all numbers, with "
            "none missing (NaN or None)."
        )
    return numbers


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.float() if values.element_size() < 4 else values


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.shape[1] < 16 < len(logits):  # torch vectorizes poorly along a short last axis
        return logits.t().contiguous().softmax(0).t()
    return logits.softmax(1)


def _safe_log(probabilities: torch.Tensor) -> torch.Tensor:
    probabilities = _widened(probabilities)
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
