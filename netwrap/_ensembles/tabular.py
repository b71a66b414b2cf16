"""The classifier and the regressor for raw tables: one encoding, and an ensemble of folds."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import InputTags, Tags

from netwrap._data.arguments import as_weights
from netwrap._data.tables.encoding import TableEncoding
from netwrap._ensembles.base import BaseEnsemble
from netwrap._ensembles.ensemble import fit_arguments, fit_members, train_nets
from netwrap._ensembles.folds import NO_FOLD
from netwrap._ensembles.tabular_recipe import (
    NET_PARAMS,
    EpochSelection,
    ScheduleWithEMA,
    budget_for,
)
from netwrap._estimators.base import ROUTED, BaseNet
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.portable import TABLE_INPUTS
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._estimators.signatures import RandomState
from netwrap._storage import file
from netwrap._utils.errors import ignoring_warnings, import_extra, no_filters_left_behind
from netwrap._utils.types import Nested, Params, State, UserData


class BaseTabular(BaseEnsemble):
    """The members get the encoded table, so that it is read and held once."""

    folds = True

    n_members: int
    max_epochs: int | str
    categorical_features: Sequence[str | int] | np.ndarray | None
    skip_checks: Sequence[str] | str | None
    device: str | torch.device
    random_state: RandomState
    verbose: int

    _encoding: TableEncoding

    __metadata_request__fit = ROUTED

    @no_filters_left_behind()
    def fit(
        self, X: UserData, y: UserData, sample_weight: UserData = None, *, groups: UserData = None
    ) -> Self:
        """Learn the encoding, and train the members.

        Parameters
        ----------
        X : pandas, polars or pyarrow table, or array-like of shape (n_samples, n_features)
            Numbers, categories, text and dates, with missing values or without.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
            Rows of weight 0 are left out.
        groups : array-like of shape (n_samples,), optional
            The folds keep each group together. Pass them if rows repeat a person or a thing.

        Returns
        -------
        self
        """
        weight = as_weights(sample_weight)
        if issparse(X):
            X = X.tocsr()
        encoding = TableEncoding.learn(X, self.categorical_features)
        encoded = encoding.transform(X)
        # Rows of weight 0 must not shape the encoding. A wrong length is refused with the folds.
        if weight is not None and len(weight) == len(encoded[0]) and not weight.all():
            encoding = TableEncoding.learn(X, rows=np.flatnonzero(weight), like=encoding)
            encoded = encoding.transform(X)
        data = fit_arguments(encoded, y, sample_weight=sample_weight, groups=groups)
        train = functools.partial(self._train, encoding)
        members, oof_prediction = fit_members(self, data, raw_X=X, train=train)
        self._set_members(members, oof_prediction)
        self._encoding = encoding
        return self

    @property
    def best_epoch_(self) -> int:
        """The epoch whose weights the members have."""
        return cast(int, self._first_net()._fitted().progress.restored_epoch)

    @property
    def classes_(self) -> np.ndarray:
        """The sorted labels."""
        return self._first_net().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns of ``X``."""
        return len(self._fitted_encoding().columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns of ``X``."""
        columns = self._fitted_encoding().columns
        if not all(isinstance(name, str) for name in columns):
            raise AttributeError("X had no column names.")
        return np.array(columns, object)

    # Training

    def _net_params(self) -> Params:
        return {**NET_PARAMS, "max_epochs": self.max_epochs, "device": self.device}

    def _row_weights(self, data: Mapping[str, UserData]) -> np.ndarray:
        """Return the weight that each row has in the loss."""
        weight = as_weights(data.get("sample_weight"))
        numbers, _ = data["X"]
        return np.ones(len(numbers)) if weight is None else weight

    def _train(
        self, encoding: TableEncoding, nets: Sequence[BaseNet], data: Mapping[str, UserData]
    ) -> list[BaseNet]:
        """Train the members by the recipe, and leave all at the epoch that their folds select."""
        weight = _smallest_training_set(nets, self._row_weights(data))
        budget = budget_for(weight if len(weight) else np.ones(1))  # `fit` refuses an empty one
        max_epochs = budget.max_epochs if self.max_epochs == "auto" else int(self.max_epochs)
        with (
            self._progress_bar(len(nets) * max_epochs) as advance,
            # A member that stops early, as it should on noise, would advise on lr and scaling.
            ignoring_warnings(ConvergenceWarning),
        ):
            selection = EpochSelection(advance)
            for net in nets:
                net.set_params(
                    module__in_features=encoding.in_features,
                    module__cardinalities=encoding.cardinalities,
                    batch_size=budget.batch_size,
                    max_epochs=max_epochs,
                    callbacks=[ScheduleWithEMA(selection)],
                )
            members = train_nets(nets, data)
        selected = selection.select(len(weight))
        for net in members:
            selection.apply(selected, net)
            _forget_training(net)
        return members

    @contextlib.contextmanager
    def _progress_bar(self, n_epochs: int) -> Iterator[Callable[[], object]]:
        """Yield the function to call after each epoch of each member."""
        if not self.verbose:
            yield lambda: None
            return
        with import_extra("tqdm", "progress").tqdm(total=n_epochs, unit="epoch") as bar:
            yield bar.update
            bar.total = bar.n  # the members may stop early

    # Predicting

    def _fitted_encoding(self) -> TableEncoding:
        self._member_nets()  # raises unless the estimator is fitted
        return self._encoding

    def _encoded(self, X: UserData) -> tuple[np.ndarray, np.ndarray]:
        for net in self._member_nets():
            net.device = self.device  # as for a net, another device needs no new fit
        return self._encoding.transform(X)

    # Saving and exporting

    def _file_content(self, training_state: bool, frozen: bool) -> State:
        content = super()._file_content(training_state, frozen)
        content["table"] = self._encoding.state()
        return content

    def _restore(self, content: State, path: str) -> Self:
        with file.reading(path, ValueError):
            encoding = TableEncoding.from_state(content["table"])
        super()._restore(content, path)
        self._encoding = encoding
        return self

    def _export_inputs(self, X: UserData, one_batch: bool) -> Iterator[Nested]:
        return super()._export_inputs(self._encoded(X), one_batch)

    def _export_metadata(self) -> State:
        metadata = super()._export_metadata()
        if hasattr(self, "feature_names_in_"):
            metadata["feature_names"] = self._encoding.columns
        metadata["inputs"] = TABLE_INPUTS
        metadata["encoding"] = self._encoding.state()
        return metadata

    # The protocols of scikit-learn and pickle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = InputTags(allow_nan=True, categorical=True, string=True)
        return tags

    def __getstate__(self) -> State:
        state = dict(super().__getstate__())
        if "_encoding" in state:  # as plain data, so that a pickle names no private class
            state["_encoding"] = self._encoding.state()
        return state

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_encoding" in state:
            self._encoding = TableEncoding.from_state(state["_encoding"])


def _smallest_training_set(nets: Sequence[BaseNet], weight: np.ndarray) -> np.ndarray:
    """Return the weights of the training rows, for the member that has the fewest."""
    is_weighted = weight > 0
    training_sets = (weight[is_weighted & (net.valid_split.test_fold == NO_FOLD)] for net in nets)
    return min(training_sets, key=len)


def _forget_training(net: BaseNet) -> None:
    """Drop what is large: the callback holds all candidates, and a fold is as long as the table."""
    net.set_params(callbacks=None, valid_split="auto")
    net._fitted().config = net._configure()
    net.trim()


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
        categorical_features: Sequence[str | int] | np.ndarray | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: RandomState = None,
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

    def predict(self, X: UserData) -> np.ndarray:  # type: ignore[override]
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

    def predict_proba(self, X: UserData) -> np.ndarray:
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

    def _row_weights(self, data: Mapping[str, UserData]) -> np.ndarray:
        weight = super()._row_weights(data)
        if self.class_weight is None or data["y"] is None:
            return weight
        net = self._template()
        task = net._new_task(net.get_params())
        y = task.read(data["y"])
        task.learn(y, weight)
        task.weigh_classes(self.class_weight, y, weight)
        return np.asarray(weight * task.class_weights(task.encode(y)))

    def _template(self) -> NeuralNetClassifier:
        params = self._net_params()
        return NeuralNetClassifier(class_weight=self.class_weight, output="logits", **params)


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
        categorical_features: Sequence[str | int] | np.ndarray | None = None,
        skip_checks: Sequence[str] | str | None = None,
        device: str | torch.device = "auto",
        random_state: RandomState = None,
        verbose: int = 0,
    ) -> None:
        self.n_members = n_members
        self.max_epochs = max_epochs
        self.categorical_features = categorical_features
        self.skip_checks = skip_checks
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def predict(
        self, X: UserData, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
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

    score = BaseTabular.score  # which reads `y` as `fit` does, unlike the mixin's

    def _template(self) -> NeuralNetRegressor:
        return NeuralNetRegressor(scale_target=True, **self._net_params())
