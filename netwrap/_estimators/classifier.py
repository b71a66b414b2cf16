"""The classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias, cast

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from torch.optim import Adam

from netwrap._data.columns import to_numpy
from netwrap._data.sequences import IGNORED
from netwrap._estimators.base import BaseNet
from netwrap._estimators.signatures import (
    Callbacks,
    ComponentSpec,
    OptimizerSpec,
    RandomState,
    Scoring,
    Splitter,
    documented,
)
from netwrap._model.validation import build_scorers
from netwrap._tasks.classification import Classification
from netwrap._tasks.loss import kind_of, setting_of
from netwrap._tasks.positions import PositionLabels
from netwrap._training.state import FitCall
from netwrap._utils.params import store_arguments, with_prefix
from netwrap._utils.types import Params, UserData

# One array, or a list with one for each sequence of its own length.
Predictions: TypeAlias = np.ndarray | list[np.ndarray]


@documented
class NeuralNetClassifier(ClassifierMixin, BaseNet):
    """A scikit-learn classifier around a PyTorch module: of rows, tokens or pixels.

    The module returns one column per class; for two classes, one column will do. ``y`` has a label
    per row, is a multilabel matrix, or has a label per token or pixel: of shape ``(rows, time)``
    or ``(rows, height, width)``, or as a list of sequences.

    Parameters
    ----------
    criterion : class, instance, function or "module", optional
        By default cross-entropy; for multilabel targets, binary cross-entropy. With ``"module"``
        the module gets ``labels`` and returns its own loss.
    class_weight : dict or "balanced", optional
        Weights by label, multiplied with ``sample_weight``.
    output : {"auto", "logits", "probabilities"}, default="auto"
        What the module returns; log-probabilities count as logits. ``"auto"`` says
        probabilities if the criterion is ``BCELoss``, or if the output stays within [0, 1]
        when the module's weights are strongly perturbed.
    classes : array-like, optional
        All labels. By default they are read from ``y``, which for a dataset costs one pass. The
        module's columns stand for the sorted labels.
    ignore_label : int or str, optional
        Marks the rows, nodes, tokens or pixels that are neither trained nor scored. For tokens and
        pixels, -100 always does.
    class_axis : {"auto", 1, -1}, default="auto"
        Where the output for tokens or pixels has its classes. Where the sizes leave that open,
        ``"auto"`` tries the module on a longer input.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels; for multilabel targets, the column numbers.
    output_ : str
        ``"logits"`` or ``"probabilities"``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris()
    >>> net = NeuralNetClassifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
    >>> net.predict(iris.data[[0, 149]]).tolist()
    ['setosa', 'virginica']
    """

    _requires_y = True

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        criterion: ComponentSpec = None,
        optimizer: OptimizerSpec = Adam,
        lr: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        output: str = "auto",
        classes: UserData = None,
        ignore_label: int | str | None = None,
        class_axis: int | str = "auto",
        param_groups: Sequence[tuple[str, Params]] | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | None = 128,
        shuffle: bool = True,
        batch_groups: bool = False,
        predict_batch_size: int | str | None = "auto",
        max_batches_per_epoch: int | None = None,
        valid_split: float | str | Splitter | None = "auto",
        validate_every_steps: int | None = None,
        scoring: Scoring = None,
        callbacks: Callbacks = None,
        accumulate_batches: int = 1,
        clip_grad_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        input_dtype: str = "auto",
        categorical_features: Sequence[str | int] | np.ndarray | None = None,
        text_features: Sequence[str | int] | np.ndarray | None = None,
        allow_nan: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        compile: bool | str = "auto",
        distributed: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        verbose: int = 0,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    def partial_fit(  # type: ignore[override]
        self,
        X: UserData,
        y: UserData = None,
        classes: UserData = None,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
    ) -> Self:
        """Train for one more epoch, on these rows.

        Parameters
        ----------
        X, y
            As for `fit`.
        classes : array-like, optional
            All labels. Needed in the first call if its ``y`` lacks some.
        sample_weight, X_val, y_val, sample_weight_val, groups
            As for `fit`.

        Returns
        -------
        self
        """
        is_fitted = self._model is not None
        if (
            is_fitted
            and classes is not None
            and not np.array_equal(np.unique(classes), self.classes_)
        ):
            raise ValueError(f"classes={classes} differs from the first fit's: {self.classes_}.")
        data = FitCall(
            X, y, sample_weight, X_val, y_val, sample_weight_val, groups, classes, partial=True
        )
        with self._set_up(data, continued=True) as trainer:
            trainer.run()
        return self

    def predict(self, X: UserData) -> Predictions:
        """Predict labels.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray or list of ndarray
            Entries of ``classes_`` in the shape of ``y``; for multilabel targets, 0 and 1.
            Sequences that a ``collate_fn`` pads come back as a list, each in its own length.
        """
        return self._predictions(X)

    def predict_proba(self, X: UserData) -> Predictions:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``. Tokens and pixels have the shape of `predict`, with
            the classes as a last axis.
        """
        convert = self._task.probabilities
        shares = self._outputs(X).join(lambda output: to_numpy(convert(output)))
        return shares if isinstance(shares, list) else np.ascontiguousarray(shares)

    def predict_log_proba(self, X: UserData) -> Predictions:
        """Predict the logarithms of the class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``. Tokens and pixels have the shape of `predict`, with
            the classes as a last axis.
        """
        convert = self._task.log_probabilities
        return self._outputs(X).join(lambda output: to_numpy(convert(output)))

    def score(self, X: UserData, y: UserData = None, sample_weight: UserData = None) -> float:
        """Return the accuracy: of whole rows if they are multilabel, and of tokens or pixels.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        float
        """
        from sklearn.metrics import accuracy_score  # slow to import

        if isinstance(self._task, PositionLabels):
            return self._evaluate(X, y, sample_weight, build_scorers("accuracy"))["accuracy"]
        return self._score(X, y, sample_weight, accuracy_score)

    @property
    def classes_(self) -> np.ndarray:
        """The sorted labels."""
        return self._task.classes

    @property
    def output_(self) -> str:
        """What the module returns: ``"logits"`` or ``"probabilities"``."""
        return self._task.output

    @property
    def _task(self) -> Classification:
        return cast(Classification, self._fitted().task)

    def _new_task(self, params: Params) -> Classification:
        ignore_label = params.get("ignore_label")
        class_axis = params.get("class_axis", "auto")
        has_positions = ignore_label is not None or class_axis != "auto"  # else y will tell
        if ignore_label is None:
            ignore_label = _ignored_by_criterion(params)
        if has_positions:
            return PositionLabels(params["output"], params["classes"], ignore_label, class_axis)
        return Classification(params["output"], params["classes"], ignore_label)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _ignored_by_criterion(params: Params) -> int | None:
    """Return the `ignore_index` of one of torch's criteria, unless it is the usual one."""
    criterion = params["criterion"]
    if criterion is not None and not kind_of(criterion):
        return None
    index = setting_of(criterion, with_prefix(params, "criterion"), "ignore_index", IGNORED)
    return None if index == IGNORED else index
