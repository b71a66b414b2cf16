"""Nets that differ by seed or fold."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from netwrap._checks.names import also_skipping, refuse
from netwrap._data.arguments import check_arguments
from netwrap._data.rows import select_fields
from netwrap._ensembles.exporting import ExportingEnsemble
from netwrap._ensembles.folds import assign_folds, in_row_order
from netwrap._ensembles.means import check_has_mean, score_of, weighted_mean
from netwrap._ensembles.storing import StoringEnsemble
from netwrap._estimators.base import _ROUTED, BaseNet
from netwrap._model.seeds import draw_seed
from netwrap._packs.fits import Fit
from netwrap._packs.many import fit_many
from netwrap._tasks.distributions import Gaussian
from netwrap._training.callback import build_callbacks
from netwrap._utils.filters import no_filters_left_behind
from netwrap._utils.nested import map_leaves


def _members_have(method: str) -> Any:
    return available_if(lambda ensemble: hasattr(ensemble._template(), method))


MAX_MEMBERS = 1000  # all are built before the first trains


class BaseEnsemble(StoringEnsemble, ExportingEnsemble, BaseEstimator):
    """An ensemble without its parameters. A subclass gives `_template` and these three."""

    n_members: int
    folds: bool
    random_state: Any
    skip_checks: Sequence[str] | str | None = None

    estimators_: list[Any]

    __metadata_request__fit = _ROUTED

    def _template(self) -> Any:
        """Return the net that the members are copies of. It is not changed."""
        raise NotImplementedError

    def _train(self, nets: Iterable[BaseNet], data: Mapping[str, Any]) -> list[BaseNet]:
        """Return a fitted copy of each net."""
        members = []
        for fit in fit_many(Fit(net, data) for net in nets):
            if fit.error is not None:
                raise fit.error
            members.append(fit.net)
        return members

    @no_filters_left_behind()
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train the members.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val, sample_weight_val, groups
            As for a net's ``fit``. Folds keep each group together, and leave no use for ``X_val``.
        **fit_params
            Further arguments, for a subclass of a net whose ``fit`` takes them.

        Returns
        -------
        self
        """
        given = {"sample_weight": sample_weight, "groups": groups, "X_val": X_val, "y_val": y_val}
        given["sample_weight_val"] = sample_weight_val
        return self._fit(X, y, {k: v for k, v in given.items() if v is not None} | fit_params, X)

    def _fit(self, X: Any, y: Any, fit_params: Mapping[str, Any], raw_X: Any) -> Self:
        """Train the members on `X`, which is `raw_X` or its encoding."""
        from sklearn.model_selection import PredefinedSplit  # slow to import

        check_arguments(X, y)
        net = self._template()
        self._check(net, X, fit_params.get("X_val"))
        net = also_skipping(clone(net), self.skip_checks)
        X = indexable(X)[0] if self.folds else X
        data = {"X": X, "y": y, **fit_params}
        states = [each for each in (self.random_state, net.random_state) if each is not None]
        seed = int(np.random.default_rng([*map(draw_seed, states or [None])]).integers(2**31))
        nets = [copy.copy(net).set_params(random_state=seed + i) for i in range(self.n_members)]
        if not self.folds:
            self.estimators_ = self._train(nets, data)
            self.__dict__.pop("oof_prediction_", None)
            return self
        fold = assign_folds(net, data, raw_X, self.n_members, seed)
        data.pop("groups", None)  # the folds have used them
        for number, each in enumerate(nets):
            each.set_params(valid_split=PredefinedSplit(np.where(fold == number, 0, -1)))
        members, method = self._train(nets, data), "predict" + "_proba" * is_classifier(net)
        held = (select_fields(X, np.flatnonzero(fold == i)) for i in range(self.n_members))
        parts = [getattr(each, method)(rows) for each, rows in zip(members, held, strict=True)]
        self.estimators_, self.oof_prediction_ = members, in_row_order(parts, fold)
        return self

    def _check(self, net: BaseNet, X: Any, X_val: Any) -> None:
        if not isinstance(net, BaseNet) or not hasattr(net, "predict"):
            raise TypeError(
                f"estimator must be a single netwrap net that predicts, got {type(net).__name__}. "
                "With a Pipeline, pass its net here and make the ensemble its last step."
            )
        if not isinstance(self.folds, bool | np.bool_):
            raise ValueError(
                f"folds must be True or False, got {self.folds!r}. n_members is their number."
            )
        count, fewest = self.n_members, 2 if self.folds else 1
        if not isinstance(count, Integral) or isinstance(count, bool) or count < fewest:
            raise ValueError(f"n_members must be an integer of {fewest} or more, got {count!r}.")
        if int(count) > MAX_MEMBERS:
            raise ValueError(f"n_members may be at most {MAX_MEMBERS:,}, got {count}.")
        params = net._configure().params
        if self.folds and isinstance(X, DataLoader | IterableDataset):
            raise ValueError("A stream or DataLoader has no folds. Pass its Dataset or arrays.")
        if self.folds and (X_val is not None or params["valid_split"] not in ("auto", None)):
            raise ValueError(
                "With folds=True each member validates on its own fold. Leave out "
                f"{'valid_split' if X_val is None else 'X_val'}, or set folds=False."
            )
        resumes = any(getattr(each, "resume", False) for each in build_callbacks(params).values())
        is_seeded = self.random_state is not None or params["random_state"] is not None
        if (resumes or params["distributed"]) and not is_seeded:
            raise ValueError(
                "Set random_state: without it, a resumed fit or another worker of a distributed "
                "one would make other members."
            )

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the likeliest labels, or the mean of the members' predictions.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        return_std : bool, default=False
            Also return the standard deviation between the members. If each predicts a Gaussian,
            it is that of their mixture, which includes the noise. Not for classifiers.

        Returns
        -------
        ndarray or nested arrays, or a pair of them
            As from a member's ``predict``.
        """
        nets = self._members()
        if is_classifier(nets[0]):
            if return_std:
                raise ValueError("Labels have no standard deviation. Use predict_proba.")
            return nets[0]._task.labels(self.predict_proba(X))
        check_has_mean(nets[0])
        if not return_std:
            return self._mean("predict", X)
        if isinstance(nets[0]._fitted().task, Gaussian):
            means, stds = np.stack([net.predict(X, return_std=True) for net in nets], 1)
            return means.mean(0), np.sqrt(means.var(0) + np.square(stds).mean(0))
        if isinstance(nets[0].module, nn.Module) and not self.folds and len(nets) > 1:
            refuse(
                also_skipping(copy.copy(nets[0]), self.skip_checks).get_params(),
                "same_start",
                "module is an instance, so all members started from the same weights, and their "
                "spread is too small. Fit with its class, or with a function that builds it.",
            )
        each = [net.predict(X) for net in nets]
        std = map_leaves(lambda *same: None if same[0] is None else np.std(same, 0), *each)
        return weighted_mean(each, [1] * len(nets)), std

    @_members_have("predict_proba")
    def predict_proba(self, X: Any) -> Any:
        """Predict the mean of the members' class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """
        return self._mean("predict_proba", X)

    @_members_have("predict_quantiles")
    def predict_quantiles(self, X: Any) -> Any:
        """Predict the mean of the members' quantiles.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles)
        """
        return self._mean("predict_quantiles", X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the ensemble as a member would be: by accuracy, R² or minus the loss.

        The loss is that of the mean output; with ``criterion="module"``, the members' mean loss.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`; classifiers and regressors need ``y``.

        Returns
        -------
        float
        """
        nets = self._members()
        return score_of(self.predict, nets, [1] * len(nets), X, y, sample_weight)

    @property
    def classes_(self) -> Any:
        """The sorted labels."""
        return self._members()[0].classes_

    @property
    def n_features_in_(self) -> Any:
        """The number of columns of ``X``."""
        return self._members()[0].n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        """The names of the columns of ``X``."""
        return self._members()[0].feature_names_in_

    def _members(self) -> list[Any]:
        check_is_fitted(self, "estimators_")
        return self.estimators_

    def _mean(self, method: str, X: Any) -> Any:
        nets = self._members()
        return weighted_mean((getattr(net, method)(X) for net in nets), [1] * len(nets))

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._template())


class NeuralNetEnsemble(BaseEnsemble):
    """Train several copies of a net, each from its own seed, and predict with their mean.

    Three or more small members train as one batched model, with the results of separate fits.

    Parameters
    ----------
    estimator : netwrap estimator
        A classifier, a regressor or a `NeuralNet`. It is cloned. Steps that come before it go
        before the ensemble, in a Pipeline.
    n_members : int, default=5
        At most 1,000.
    folds : bool, default=False
        Divide the rows into ``n_members`` folds, stratified for a classifier. Each member
        validates on its own fold, and trains on the others. Rows in time order get folds that
        are stretches of time, and an oversampler's copies share a fold.
    skip_checks : list of str or "all", optional
        The checks to turn off, beside those that the estimator skips.
    random_state : int, RandomState or None, default=None
        Together with the estimator's own, it fixes the members' seeds and the folds.

    Attributes
    ----------
    estimators_ : list
        The fitted members.
    oof_prediction_ : ndarray or nested arrays
        With ``folds``, each row's prediction by the member that did not train on it; for a
        classifier, its probabilities. NaN for the only row or group of a class, which all train on.
    classes_, n_features_in_, feature_names_in_
        As on the members.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> ensemble = NeuralNetEnsemble(NeuralNetClassifier(), folds=True, random_state=0).fit(X, y)
    >>> float((ensemble.oof_prediction_.argmax(1) == y).mean()) > 0.9
    True
    """

    def __init__(
        self,
        estimator: Any,
        n_members: int = 5,
        *,
        folds: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_members = n_members
        self.folds = folds
        self.skip_checks = skip_checks
        self.random_state = random_state

    def _template(self) -> Any:
        return self.estimator
