"""The classifier and the regressor for raw tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin

from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._tabular.base import BaseTabular


class TabularClassifier(ClassifierMixin, BaseTabular):
    """A classifier for raw tables that needs no settings: binary, multiclass or multilabel.

    It is an ensemble of `TabularMLP`. Each member holds out one fold, and the loss on all folds
    decides how long they train and calibrates their probabilities.

    Parameters
    ----------
    n_members : int, default=8
        The number of nets, and of folds, at most 1,000. The time grows with it.
    max_epochs : int or "auto", default="auto"
        The most epochs; training stops sooner once the folds get worse. ``"auto"`` falls with
        the number of rows.
    categorical_features : list of str, int or bool, optional
        The columns to treat as categories whatever their type, by name, by position or as a mask.
    class_weight : dict or "balanced", optional
        Weights by label, multiplied with ``sample_weight``.
    skip_checks : list of str or "all", optional
        The checks to turn off. Each check's error ends with its name.
    device : str or torch.device, default="auto"
        ``"auto"`` takes CUDA if it is there, and otherwise the CPU.
    random_state : int, RandomState or None, default=None
        Fixes the folds and the members. With ``None``, ``torch.manual_seed`` does.
    verbose : int, default=0
        1 shows a progress bar, which needs the ``progress`` extra.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels; for multilabel targets, the column numbers.
    estimators_ : list of NeuralNetClassifier
        The members. They take what `encode` returns.
    best_epoch_ : int
        The epoch whose weights the members have.
    oof_prediction_ : ndarray of shape (n_samples, n_classes)
        Each training row's probabilities by the member that held it out; NaN for the only row or
        group of a class.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Set if ``X`` had text column names.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"city": ["Oslo", "Lima", None] * 20, "age": range(60)})
    >>> model = TabularClassifier(max_epochs=40, random_state=0).fit(X, X["city"] == "Lima")
    >>> model.predict(pd.DataFrame({"city": ["Lima", "Oslo"], "age": [30, None]})).tolist()
    [True, False]
    """

    def __init__(
        self,
        *,
        n_members: int = 8,
        max_epochs: int | str = "auto",
        categorical_features: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_members = n_members
        self.max_epochs = max_epochs
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.skip_checks = skip_checks
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: Any) -> np.ndarray:  # type: ignore[override]
        """Predict the likeliest labels.

        Parameters
        ----------
        X : table or array-like, with the columns of `fit`

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            Entries of ``classes_``; for multilabel targets, 0 and 1.
        """
        return np.asarray(super().predict(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the mean of the members' class probabilities.

        Parameters
        ----------
        X : table or array-like, with the columns of `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """
        return np.asarray(super().predict_proba(self._encoded(X)))

    score = BaseTabular.score  # which reads `y` as `fit` does, unlike the mixin's

    def _row_weights(self, data: Mapping[str, Any]) -> np.ndarray:
        weight, net = super()._row_weights(data), self._template()
        if self.class_weight is None or data["y"] is None:
            return weight
        task = net._new_task(net.get_params())
        task.learn(y := task.read(data["y"]), weight)
        task.weigh_classes(self.class_weight, y, weight)
        return np.asarray(weight * task.class_weights(task.encode(y)))

    def _template(self) -> NeuralNetClassifier:
        recipe = self._recipe()
        return NeuralNetClassifier(class_weight=self.class_weight, output="logits", **recipe)


class TabularRegressor(RegressorMixin, BaseTabular):
    """A regressor for raw tables that needs no settings, for one target or several.

    It is an ensemble of `TabularMLP`. Each member holds out one fold, and the squared error on all
    folds decides how long they train.

    Parameters
    ----------
    n_members : int, default=8
        The number of nets, and of folds, at most 1,000. The time grows with it.
    max_epochs : int or "auto", default="auto"
        The most epochs; training stops sooner once the folds get worse. ``"auto"`` falls with
        the number of rows.
    categorical_features : list of str, int or bool, optional
        The columns to treat as categories whatever their type, by name, by position or as a mask.
    skip_checks : list of str or "all", optional
        The checks to turn off. Each check's error ends with its name.
    device : str or torch.device, default="auto"
        ``"auto"`` takes CUDA if it is there, and otherwise the CPU.
    random_state : int, RandomState or None, default=None
        Fixes the folds and the members. With ``None``, ``torch.manual_seed`` does.
    verbose : int, default=0
        1 shows a progress bar, which needs the ``progress`` extra.

    Attributes
    ----------
    estimators_ : list of NeuralNetRegressor
        The members. They take what `encode` returns.
    best_epoch_ : int
        The epoch whose weights the members have.
    oof_prediction_ : ndarray
        Each training row's prediction by the member that held it out, in the shape of ``y``.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Set if ``X`` had text column names.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"city": ["Oslo", "Lima", None] * 20, "age": range(60)})
    >>> y = X["age"] + 50 * (X["city"] == "Lima")
    >>> TabularRegressor(max_epochs=60, random_state=0).fit(X, y).score(X, y) > 0.9
    True
    """

    def __init__(
        self,
        *,
        n_members: int = 8,
        max_epochs: int | str = "auto",
        categorical_features: Any = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_members = n_members
        self.max_epochs = max_epochs
        self.categorical_features = categorical_features
        self.skip_checks = skip_checks
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the mean of the members' predictions.

        Parameters
        ----------
        X : table or array-like, with the columns of `fit`
        return_std : bool, default=False
            Also return the standard deviation between the members. It leaves out the noise in
            ``y``, so it is no prediction interval.

        Returns
        -------
        ndarray, or a pair of them
            One entry per row, in the shape and the units of the rows of ``y``.
        """
        return super().predict(self._encoded(X), return_std)

    score = BaseTabular.score

    def _template(self) -> NeuralNetRegressor:
        return NeuralNetRegressor(scale_target=True, **self._recipe())
