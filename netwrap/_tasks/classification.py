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

from netwrap._data.arguments import as_weights, refuse_amounts_as_labels
from netwrap._data.batch import Batch
from netwrap._data.columns import check_finite, to_numpy
from netwrap._data.sequences import IGNORED, ragged_rows
from netwrap._tasks.general import ClassWeight, Task, Trials, entropy, without_nan
from netwrap._tasks.loss import Loss, in_shape_of, main_output
from netwrap._tasks.outputs import (
    Traits,
    for_criterion,
    paired,
    safe_log,
    traits_of,
    widened,
    with_row_axis,
)
from netwrap._utils.entries import entry
from netwrap._utils.errors import warn
from netwrap._utils.types import Nested, Params, State, UserData

_ONE_LABEL = (
    "it must hold one label per row, or be a multilabel matrix of 0 and 1. A label per token or "
    "pixel needs a new fit, with a module of your own."
)

TEXT_KINDS = "OUS"  # of NumPy's types, those that hold text
_MOST_LABELS_NAMED = 10  # in a message
_MOST_CLASSES_NAMED = 20
_SMALLEST_SHARE = 1e-6  # keeps the logit of a class that never occurs finite
_SHORT_AXIS = 16  # numbers; torch vectorizes poorly along a last axis of fewer


class SeveralLabels(ValueError):
    """`y` has a label per token or pixel. A first fit starts again, with the task for those."""


class Classification(Task):
    """Binary, multiclass or multilabel targets.

    Batches carry positions in `classes`, or floats of shape `(n, classes)`: multilabel
    indicators, or soft labels.
    """

    kind = "classification"
    form = "classification"
    plain_labels = True
    skips_padding = True
    given_order: np.ndarray | None = None  # the parameter `classes`, if it is not sorted
    _is_one_hot = False  # whether the first fit's multilabel rows each had one label

    def __init__(self, output: str, classes: UserData = None, ignore_label: object = None) -> None:
        super().__init__()
        self.output = output
        self.ignore_label = ignore_label
        self.classes: Any = None  # an array, once the labels are known
        if classes is not None:
            classes = Classification.read(self, classes)
            classes = classes[self._counts(classes)]
            self.classes = np.unique(classes)
            if len(classes) == len(self.classes) and (classes != self.classes).any():
                self.given_order = classes
        self.given_classes = self.classes
        self.multilabel = False
        self.exclusive = False  # whether multilabel rows are one class each, as under a softmax
        self.one_vs_rest = False  # whether each column of the output is a sigmoid's logit
        self.n_columns: int | None = None  # of the output: 1 may serve for two classes
        self.label_dtype = "int64"  # of multilabel targets

    def to_state(self) -> State:
        return {
            **self._common_state(),
            "classes": self.classes,
            "multilabel": self.multilabel,
            "exclusive": self.exclusive,
            "label_dtype": self.label_dtype,
            "weight_of_class": self.weight_of_class,
            "ignore_label": self.ignore_label,
            "n_columns": self.n_columns,
            "one_vs_rest": self.one_vs_rest,
        }

    def from_state(self, state: State) -> None:
        self._from_common_state(state)
        self.classes = entry(state, "classes", np.ndarray | None)
        self.multilabel = entry(state, "multilabel", bool)
        self.exclusive = entry(state, "exclusive", bool)
        self.label_dtype = state["label_dtype"]
        self.weight_of_class = entry(state, "weight_of_class", np.ndarray | None)
        self.ignore_label = state["ignore_label"]
        self.n_columns = entry(state, "n_columns", int | None)
        self.one_vs_rest = entry(state, "one_vs_rest", bool)

    @property
    def needs_all_targets(self) -> bool:
        return self.classes is None

    @property
    def knows_output(self) -> bool:
        return self.n_columns is not None

    # Targets

    def read(self, y: UserData) -> Nested:
        if sp.issparse(y) and y.shape[1:] > (1,) and np.isin(y.tocsr().data, (0, 1)).all():
            return y.tocsr()  # densified batch by batch
        if isinstance(y, Dataset | DataLoader):
            raise ValueError(f"y is a {type(y).__name__}. Pass validation data as X_val=...")
        if ragged_rows(y) is not None:
            raise SeveralLabels(f"The rows of y differ in length: {_ONE_LABEL}")
        labels = to_numpy(self.in_fitted_order(y))
        if _has_missing_labels(y, labels):
            raise ValueError("Input y contains NaN or another missing label. Drop those rows.")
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
                "predict, use NeuralNetRegressor or TabularRegressor."
            )
        if labels.ndim != 1 and not (labels.ndim == 2 and np.isin(labels, (0, 1)).all()):
            raise SeveralLabels(f"y has shape {labels.shape}: {_ONE_LABEL}")
        return labels

    def learn(self, y: Nested, weight: np.ndarray | None) -> None:
        if y is None and self.classes is None:
            raise ValueError("A classifier needs its labels to be built: pass y, or set `classes`.")
        self.multilabel = y is not None and y.ndim == 2
        if self.multilabel:
            self.classes = np.arange(y.shape[1])
            self.label_dtype = y.dtype.str
            self._is_one_hot = bool((y.sum(1) == 1).all())
        elif self.classes is None:
            classes = np.unique(y)
            self.classes = classes[self._counts(classes)]
            refuse_amounts_as_labels(self.classes, len(y))
        self.out_features = len(self.classes)
        if self.out_features < 2:
            raise ValueError(
                f"y has only one class ({self.classes.tolist()}); a classifier needs at least two. "
                "If more will come, name them all in a net's `classes`."
            )

    def accept_codes(self, y: Nested) -> None:
        if self.multilabel or y.dtype.kind not in "iu" or self.ignore_label is not None:
            return
        are_labels = self.classes.dtype.kind not in TEXT_KINDS and np.isin(y, self.classes).all()
        if not are_labels and y.min() >= 0 and 0 < y.max() < len(self.classes):
            # Only classes that occur get a code, so the module may have columns to spare.
            self.classes = np.arange(y.max() + 1)

    def weigh_classes(
        self, class_weight: ClassWeight, y: Nested, weight: np.ndarray | None
    ) -> None:
        self.weight_of_class = None
        if class_weight is None:
            return
        if self.multilabel:
            raise ValueError(
                "class_weight does not apply to multilabel targets. Use sample_weight, or "
                "criterion__pos_weight; if y is one-hot, pass y.argmax(1). If it has a label per "
                "token, set class_axis."
            )
        if isinstance(class_weight, Mapping):
            weights = compute_class_weight(dict(class_weight), classes=self.classes, y=self.classes)
            if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
                raise ValueError(f"class_weight must be 0 or more, not all 0; got {class_weight}.")
            weights = as_weights(weights)
        elif y is None:
            raise ValueError(
                "class_weight='balanced' needs all labels at once, which partial_fit and a stream "
                "with given `classes` do not have. Pass a dict of weights."
            )
        else:
            is_counted = self.counted_rows(y)
            if is_counted is not None:
                weight = is_counted if weight is None else is_counted * weight
            counts = np.bincount(self.encode(y), weight, len(self.classes))
            # A class that does not occur gets the weight 0.
            weights = counts.sum() / (np.count_nonzero(counts) * np.where(counts, counts, np.inf))
        self.weight_of_class = weights

    def encode(self, y: UserData) -> Nested:
        labels = self.read(y)
        row_shape = (len(self.classes),) if self.multilabel else ()
        if labels.shape[1:] != row_shape:
            raise ValueError(
                f"y has shape {labels.shape}, unlike the y that the net was fitted on."
            )
        if self.multilabel:
            return labels.astype(np.float32)
        if self.ignore_label is not None:  # such a row is left out, or has no weight
            labels = np.where(self._counts(labels), labels, self.classes[0])
        known = np.zeros(len(labels), bool)
        if (labels.dtype.kind in TEXT_KINDS) == (self.classes.dtype.kind in TEXT_KINDS):
            positions = np.searchsorted(self.classes, labels).clip(max=len(self.classes) - 1)
            known = self.classes[positions] == labels
        if not known.all():
            unknown = np.unique(labels[~known])[:_MOST_LABELS_NAMED].tolist()
            classes = self.classes[:_MOST_CLASSES_NAMED].tolist()
            raise ValueError(
                f"y has labels not in classes_: {unknown}. "
                f"The classes are {classes}; name all of them in `classes`."
            )
        return positions.astype(np.int64, copy=False)

    @property
    def ignores_rows(self) -> bool:
        return self.ignore_label is not None and not self.multilabel

    def counted_rows(self, y: UserData) -> np.ndarray | None:
        return self._counts(self.read(y)) if self.ignores_rows else None

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        """Mark the labels that are not ignored."""
        if self.ignore_label is None or not len(labels):
            return np.ones(len(labels), bool)
        if (labels.dtype.kind in TEXT_KINDS) != isinstance(self.ignore_label, str):
            raise ValueError(
                f"The label to ignore, {self.ignore_label!r}, cannot occur among labels such as "
                f"{labels[:1].tolist()[0]!r}. ignore_index and ignore_label name a label of y, "
                "not its position in classes_."
            )
        return labels != self.ignore_label

    def decode(self, y: Nested) -> Nested:
        if self.multilabel:
            return to_numpy(y).astype(self.label_dtype)
        return self.classes[to_numpy(y)]

    def strata(self, encoded: Nested) -> np.ndarray | None:
        return encoded

    def default_criterion(self) -> type[nn.Module] | None:
        return nn.BCEWithLogitsLoss if self.is_independent else nn.CrossEntropyLoss

    def constant_loss(self, encoded: Nested, weight: np.ndarray | None) -> float | None:
        if not self.multilabel:
            return entropy(np.bincount(encoded, weight))
        weight = np.ones(encoded.shape[0]) if weight is None else weight
        shares = weight @ encoded / weight.sum()
        if self.exclusive:
            return entropy(shares)
        return float(np.mean([entropy(np.array([share, 1 - share])) for share in shares]))

    # Outputs

    def forget_output(self, params: Params) -> None:
        self.output = params["output"]
        self.n_columns = None

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        shares = self._indicators(y, self._columns(like)).mean(0)
        if self.output == "probabilities":
            return shares
        if self.one_vs_rest or len(shares) == 1:
            return shares.logit(_SMALLEST_SHARE)
        return safe_log(shares)

    def read_criterion(self, loss: Loss) -> None:
        if self.ignore_label is not None and loss.option("ignore_index") == self.ignore_label:
            # The criterion gets positions in `classes`, where that number means another label.
            loss.set_option("ignore_index", IGNORED)
        is_binary = self.multilabel or str(loss.kind).startswith("binary")
        self.one_vs_rest = is_binary and not self.exclusive

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        self.n_columns = self.all_columns(output).shape[1]
        if self.output == "auto" and loss.kind == "binary_probabilities":
            self.output = "probabilities"
        is_undecided = self.output == "auto"
        traits = Traits()
        if is_undecided or self._is_one_hot:
            traits = traits_of(map(self.all_columns, trials(False)))
        if self._is_one_hot and (traits.normalized or loss.takes_classes):
            self.exclusive = True
        self.read_criterion(loss)
        if self.is_independent and loss.takes_classes:
            raise ValueError("Multilabel targets need a criterion such as nn.BCEWithLogitsLoss.")
        if not is_undecided:
            return Traits()
        self.output = "probabilities" if traits.are_probabilities else "logits"
        return traits

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        target = batch.y
        if loss.kind is None:
            output = loss.input(with_row_axis(output) if batch.n_rows == 1 else output)
            if self.n_columns == 1:
                target = self._indicators(target, self._columns(output)).flatten()
            return loss(*paired(output, target, None), batch.weight)
        values = self._columns(output)
        if loss.takes_classes:
            values = self._logits(values)
            if loss.kind == "log_probabilities":
                if target.is_floating_point():  # soft labels, which NLL does not take
                    equivalent = nn.CrossEntropyLoss(loss.option("weight"))
                    return Loss(equivalent)(values, target, batch.weight)
                values = values.log_softmax(1)
            return loss(values, target, batch.weight)
        if self.exclusive and self.output == "logits":
            values = for_criterion(values.softmax(1), "probabilities", loss)
        else:
            values = for_criterion(values, self.output, loss)
        target = self._indicators(target, values)
        if loss.kind == "binary_margin":  # it takes -1 and 1
            target = 2 * target - 1
        return loss(in_shape_of(values, target), target, batch.weight)

    def probabilities(self, output: Nested) -> torch.Tensor:
        """Turn a batch's output into one probability per class or label."""
        return self._probabilities(without_nan(output), _softmax)

    def head(self, output: Nested, method: str) -> torch.Tensor:
        shares = self._probabilities(output, lambda logits: logits.softmax(1))
        return shares if method == "predict_proba" else self.positions(shares)

    def positions(self, shares: torch.Tensor) -> torch.Tensor:
        """Turn probabilities into positions in `classes`, or into 0 and 1 for each label."""
        if self.exclusive:
            return F.one_hot(shares.argmax(1), len(self.classes))
        return (shares > 0.5).long() if self.multilabel else shares.argmax(1)

    def _probabilities(
        self, output: Nested, softmax: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        values = widened(self._columns(output))
        if self.is_independent:
            return values.clamp(0, 1) if self.output == "probabilities" else values.sigmoid()
        return softmax(self._logits(values))

    def logits(self, output: Nested) -> torch.Tensor:
        """Turn a batch's output into one logit per class, without waiting for the device."""
        return self._logits(widened(self._columns(output)))

    def log_probabilities(self, output: Nested) -> torch.Tensor:
        """Return the logarithm of `probabilities`, without its underflow."""
        values = widened(self._columns(without_nan(output)))
        if self.is_independent:
            return safe_log(values) if self.output == "probabilities" else F.logsigmoid(values)
        return self._logits(values).log_softmax(1)

    def predictions(self, output: Nested) -> np.ndarray:
        """Turn a batch's output into labels."""
        return self.labels(to_numpy(self.probabilities(output)))

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Turn probabilities into labels."""
        if self.exclusive:
            return self.decode(probabilities.argmax(1)[:, None] == self.classes)
        return self.decode(probabilities > 0.5 if self.multilabel else probabilities.argmax(1))

    @property
    def is_independent(self) -> bool:
        """Whether each label has a probability that is independent of the others."""
        return self.multilabel and not self.exclusive

    def _columns(self, output: Nested) -> torch.Tensor:
        """Return `all_columns`, without those that `accept_codes` has found to be spare."""
        values = self.all_columns(output)
        n_classes = len(self.classes)
        return values if n_classes == self.out_features else values[:, :n_classes]

    def all_columns(self, output: Nested) -> torch.Tensor:
        """Return the output as a matrix: a column for each class, or one for two classes."""
        values = main_output(output)
        if values.ndim < 2:  # `squeeze()` drops the row axis too when there is one row
            values = values.reshape(-1, self.n_columns or 1)
        n_classes = self.out_features
        is_single = values.shape[1] == 1 and n_classes == 2 and not self.multilabel
        if values.ndim != 2 or not (values.shape[1] == n_classes or is_single):
            width = values.shape[1] if values.ndim == 2 else tuple(values.shape[1:])
            raise ValueError(
                f"The module has {width} outputs per row, but y has {n_classes} "
                f"{'labels' if self.multilabel else 'classes'}. Give it {n_classes} outputs, or "
                "let its constructor take `out_features`. If y lacks some classes, name all in "
                "`classes`. A label that is ignored has no output."
            )
        return values

    def _logits(self, values: torch.Tensor) -> torch.Tensor:
        """Return one column per class whose softmax is the class probabilities."""
        is_single = values.shape[1] == 1
        if self.output == "probabilities":
            return safe_log(torch.cat([1 - values, values], 1) if is_single else values)
        if is_single:
            return torch.cat([torch.zeros_like(values), values], 1)
        return F.logsigmoid(values) if self.one_vs_rest else values

    def _indicators(self, target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Turn targets into 0 and 1 for each column; a single one is that of the second class."""
        if not target.is_floating_point():
            target = target[:, None] == torch.arange(len(self.classes), device=target.device)
        return target[:, -values.shape[1] :].to(widened(values).dtype)


def _has_missing_labels(y: UserData, labels: np.ndarray) -> bool:
    """Find the missing labels that `y` has lost on its way to an array, or that are no floats."""
    if labels.dtype.kind in "US" and not isinstance(y, np.ndarray):  # NaN has become "nan"
        labels = np.asarray(y, object)
    elif labels.dtype.kind not in "mM":
        return bool(np.ma.is_masked(y))
    return bool((labels != labels).any())


def _as_numbers(labels: np.ndarray) -> np.ndarray:
    numbers = np.array(labels.tolist())
    if numbers.dtype.kind not in "biuf":
        kinds = sorted({type(label).__name__ for label in labels.flat})
        raise ValueError(
            f"Unknown label type: y holds {kinds}. Labels must be all text or all numbers, with "
            "none missing (NaN or None)."
        )
    return numbers


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    if logits.shape[1] < _SHORT_AXIS < len(logits):
        return logits.t().contiguous().softmax(0).t()
    return logits.softmax(1)
