"""The classifier and the regressor for raw tables."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from torch import nn

from netwrap._data.tables.encoding import Encoded
from netwrap._ensembles.tables.base import BaseTabular, Columns
from netwrap._ensembles.tables.fit_data import FitData
from netwrap._ensembles.tables.linear_path import CLASSES, LABELS
from netwrap._ensembles.tables.training import Trained
from netwrap._estimators.base import BaseNet
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._estimators.signatures import ComponentSpec, RandomState, documented
from netwrap._model.parameters import PARAMETERS, POSITIVE, one_of
from netwrap._tasks.classification import Classification
from netwrap._tasks.general import Task
from netwrap._tasks.regression import Regression
from netwrap._utils.params import store_arguments
from netwrap._utils.types import State, UserData

_CRITERIA = {"squared_error": None, "absolute_error": nn.L1Loss, "poisson": nn.PoissonNLLLoss}


@documented
class TabularClassifier(ClassifierMixin, BaseTabular):
    """A classifier for raw tables that needs no settings: binary, multiclass or multilabel.

    It is an ensemble of `TabularMLP`. Each member holds out one fold, and the loss on all folds
    decides how long they train and calibrates their probabilities.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        Weights by label, multiplied with ``sample_weight``.

    Attributes
    ----------
    classes_ : ndarray
        The sorted labels; for multilabel targets, the column numbers.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"city": ["Oslo", "Lima", None] * 20, "age": range(60)})
    >>> model = TabularClassifier(max_epochs=40, random_state=0).fit(X, X["city"] == "Lima")
    >>> model.predict([{"city": "Lima", "age": 30}, {"city": "Oslo"}]).tolist()
    [True, False]
    """

    class_weight: Mapping[Any, float] | str | None

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        class_weight: Mapping[Any, float] | str | None = None,
        n_members: int = 8,
        cv: object = None,
        max_epochs: int | str = "auto",
        max_time: float | None = None,
        lr: float | None = None,
        batch_size: int | str = "auto",
        categorical_features: Columns = None,
        text_features: Columns = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: RandomState = None,
        verbose: int = 0,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    def predict(self, X: UserData) -> np.ndarray:  # type: ignore[override]
        """Predict the likeliest labels.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            Entries of ``classes_``; for multilabel targets, 0 and 1.
        """
        return np.asarray(super().predict(X))

    def predict_proba(self, X: UserData) -> np.ndarray:
        """Predict the class probabilities: the members' mean, with any ``linear_share_``.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """
        return self._predict(self._encoded(X))[0]

    score = BaseTabular.score  # which reads `y` as `fit` does, unlike the mixin's

    def _template(self) -> NeuralNetClassifier:
        params = self._net_params()
        return NeuralNetClassifier(class_weight=self.class_weight, output="logits", **params)

    def _loss(self, task: Task) -> str:
        return LABELS if cast(Classification, task).is_independent else CLASSES

    def _as_matrix(self, task: Task, y: np.ndarray) -> np.ndarray:
        encoded = task.encode(y)
        if encoded.ndim == 1:
            encoded = encoded[:, None] == np.arange(len(cast(Classification, task).classes))
        return np.asarray(encoded, np.float32)

    def _of_member(self, net: BaseNet, rows: Encoded) -> np.ndarray:
        return np.asarray(net.predict_proba(tuple(rows)))

    def _of_outputs(self, nets: Sequence[BaseNet], outputs: torch.Tensor) -> np.ndarray:
        task = cast(Classification, nets[0]._fitted().task)  # all have the same classes
        probabilities = task.probabilities(outputs.flatten(0, 1)).numpy()
        return probabilities.reshape(*outputs.shape[:2], -1)


@documented
class TabularRegressor(RegressorMixin, BaseTabular):
    """A regressor for raw tables that needs no settings, for one target or several.

    It is an ensemble of `TabularMLP`. Each member holds out one fold. The errors on all folds
    decide how long they train, and give the intervals.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "poisson"}, default="squared_error"
        ``"absolute_error"`` predicts the median. ``"poisson"`` predicts the mean of counts or
        amounts that are never negative.

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"city": ["Oslo", "Lima", None] * 20, "age": range(60)})
    >>> y = X["age"] + 50 * (X["city"] == "Lima")
    >>> TabularRegressor(max_epochs=60, random_state=0).fit(X, y).score(X, y) > 0.9
    True
    """

    loss: str

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        loss: str = "squared_error",
        n_members: int = 8,
        cv: object = None,
        max_epochs: int | str = "auto",
        max_time: float | None = None,
        lr: float | None = None,
        batch_size: int | str = "auto",
        categorical_features: Columns = None,
        text_features: Columns = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: RandomState = None,
        verbose: int = 0,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    def predict(
        self, X: UserData, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict the targets: the members' mean, with any ``linear_share_``.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`
        return_std : bool, default=False
            Also return the standard deviation between the members. It leaves out the noise in
            ``y``; `predict_interval` does not.

        Returns
        -------
        ndarray, or a pair of them
            One entry per row, in the shape and the units of the rows of ``y``.
        """
        mean, std = self._predict(self._encoded(X), with_std=return_std)
        return (mean, std) if return_std else mean

    def predict_interval(self, X: UserData, coverage: float = 0.9) -> np.ndarray:
        """Predict conformal intervals, from the errors on the held-out rows.

        They are wider where such errors were larger, and where the members disagree.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`
        coverage : float, default=0.9
            The share of new rows, if they are like the training rows, whose target lies inside.

        Returns
        -------
        ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and the upper ends.
        """
        if not (POSITIVE.accepts(coverage) and coverage < 1):
            raise ValueError(f"coverage must be between 0 and 1, as 0.9 is; got {coverage!r}.")
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])

    def predict_quantiles(
        self, X: UserData, quantiles: Sequence[float] = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Predict conformal quantiles of the targets, as `predict_interval` does for its ends.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`
        quantiles : list of float, default=(0.05, 0.5, 0.95)
            Rising, between 0 and 1.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles) or (n_samples, n_targets, n_quantiles)
        """
        PARAMETERS["quantiles"].rule.check("quantiles", list(np.atleast_1d(quantiles)))
        intervals = self._finding("intervals")
        rows = self._encoded(X)
        mean, std = self._predict(rows, with_std=True)
        flat = (len(mean), -1)
        levels = np.atleast_1d(quantiles).tolist()
        # Where the members disagree, or must do without the linear model, the row is a strange one.
        least_errors = std.reshape(flat)
        if self._findings.linear_path is not None:
            least_errors = np.maximum(least_errors, self._findings.linear_path.least_errors(rows))
        found = intervals.quantiles(rows, mean.reshape(flat), least_errors, levels)
        return np.asarray(found.reshape(*mean.shape, -1))

    score = BaseTabular.score  # which reads `y` as `fit` does, unlike the mixin's

    def _check_parameters(self) -> None:
        super()._check_parameters()
        one_of(*_CRITERIA).check("loss", self.loss)

    def _template(self) -> NeuralNetRegressor:
        return NeuralNetRegressor(
            criterion=_CRITERIA.get(str(self.loss)),
            scale_target=self.loss != "poisson",
            **self._net_params(),
        )

    def _loss(self, task: Task) -> str:
        return self.loss

    def _as_matrix(self, task: Task, y: np.ndarray) -> np.ndarray:
        if self.loss == "poisson" and (y < 0).any():
            raise ValueError(f"loss='poisson' takes no negative targets, but y has {y.min():g}.")
        return np.asarray(y, np.float64).reshape(len(y), -1)

    # Counts cannot be centered. So they train in units of their mean, which the members then
    # multiply by.

    def _for_members(self, data: FitData) -> State:
        arguments = super()._for_members(data)
        if self.loss == "poisson":
            task = Regression(scaled=False)
            task.learn_names(arguments["y"])
            for name in arguments.keys() & {"y", "y_val"}:
                y = task.read(arguments[name])
                arguments[name] = y / _unit(data).reshape(y.shape[1:])
        return arguments

    def _finished(self, trained: Trained, data: FitData) -> Trained:
        if self.loss == "poisson":
            for net in trained.members:
                task = cast(Regression, net._fitted().task)
                task.learn_names(data.arguments["y"])
                task.scaled = True
                task.scale = _unit(data).reshape(task.row_shape)
        return super()._finished(trained, data)

    def _of_member(self, net: BaseNet, rows: Encoded) -> np.ndarray:
        return np.asarray(net.predict(tuple(rows)))

    def _of_outputs(self, nets: Sequence[BaseNet], outputs: torch.Tensor) -> np.ndarray:
        pairs = zip(nets, outputs.unbind(), strict=True)
        return np.stack([net._fitted().task.predictions(output) for net, output in pairs])


def _unit(data: FitData) -> np.ndarray:
    mean = np.average(data.targets[: data.n_rows], 0, data.training_weight)
    return np.where(mean > 0, mean, 1.0)
