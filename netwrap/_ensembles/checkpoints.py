"""A predictor made of saved checkpoints."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from netwrap._data.features import FEATURES
from netwrap._ensembles.exporting import ExportingEnsemble
from netwrap._ensembles.means import score_of, weighted_mean, with_mean_output, with_mean_parameters
from netwrap._ensembles.members import epoch_of, given_weights, load_members, score_weights
from netwrap._estimators.base import BaseNet
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._utils.nested import map_leaves


def _classifies(ensemble: Any) -> bool:
    return bool(is_classifier(ensemble.estimator))


def _predicts(ensemble: Any) -> bool:
    return not getattr(ensemble.estimator, "_generates", False)


class CheckpointEnsemble(ExportingEnsemble, BaseEstimator):
    """Predict with the weighted mean of saved epochs, folds or runs.

    A classifier's probabilities are averaged, a regressor's predictions, and each head of a
    `NeuralNet`'s output. `fit` reads the files and trains nothing.

    Parameters
    ----------
    estimator : netwrap estimator
        Describes the architecture. It need not be fitted, and is not changed.
    checkpoints : path or list of paths
        Files that ``save`` or `Checkpoint` wrote; folders, for all ``.pt`` files in and below
        them; or patterns such as ``"runs/*/best.pt"``. Each checkpoint counts once: a
        ``best.pt`` is left out if its epoch's own file is among them.
    weights : {"uniform", "score"} or array-like, default="uniform"
        ``"score"`` is in proportion to each checkpoint's stored ``monitor`` value, or to its
        inverse for a loss or a negative score. Listed weights follow ``paths_``.
    monitor : str, default="valid_loss"
        The entry of the history that ``weights="score"`` reads.
    mode : {"auto", "min", "max"}, default="auto"
        Whether a lower or a higher ``monitor`` value is better; ``"auto"`` goes by its name.

    Attributes
    ----------
    estimators_ : list
        The members: a loaded copy of ``estimator`` for each checkpoint.
    paths_ : list of pathlib.Path
        Their files: in the order given, and by name within a folder.
    weights_ : ndarray
        Their weights, which sum to 1.
    classes_ : ndarray
        The labels that any member knows. A member gives probability 0 to those it lacks.
    n_features_in_, feature_names_in_
        As on the members.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for seed in range(3):
    ...         NeuralNetClassifier(random_state=seed).fit(X, y).save(f"{folder}/{seed}.pt")
    ...     ensemble = CheckpointEnsemble(NeuralNetClassifier(), folder).fit()
    >>> ensemble.score(X, y) > 0.95
    True
    """

    def __init__(
        self,
        estimator: Any,
        checkpoints: Any,
        *,
        weights: Any = "uniform",
        monitor: str = "valid_loss",
        mode: str = "auto",
    ) -> None:
        self.estimator = estimator
        self.checkpoints = checkpoints
        self.weights = weights
        self.monitor = monitor
        self.mode = mode

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Load the checkpoints. The files are not needed afterwards.

        Parameters
        ----------
        X, y : ignored

        Returns
        -------
        self
        """
        if not isinstance(self.estimator, BaseNet):
            raise TypeError(
                f"estimator must be a netwrap estimator, got {type(self.estimator).__name__}. "
                "With a Pipeline, pass its net here and make the ensemble its last step."
            )
        members = load_members(self.estimator, self.checkpoints)
        nets, rule = list(members.values()), self.weights
        if isinstance(rule, str) and rule == "score":
            weights = score_weights(members, self.monitor, self.mode)
        elif isinstance(rule, str) and rule == "uniform":
            weights = np.ones(len(nets))
        else:
            weights = given_weights(rule, list(members))
        learned = _shared_features(members)
        if _classifies(self):
            learned["classes_"] = _all_classes(nets)
        for name in (*FEATURES, "classes_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(learned)
        self.estimators_, self.paths_, self.weights_ = nets, list(members), weights / weights.sum()
        return self

    @available_if(_predicts)
    def predict(self, X: Any) -> Any:
        """Predict the likeliest labels, the mean targets or the mean outputs.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray or nested arrays
            As from the estimator's ``predict``.
        """
        nets, weights = self._voters()
        if is_regressor(self.estimator):
            return weighted_mean((net.predict(X) for net in nets), weights)
        if not _classifies(self):
            return with_mean_output(nets, weights, X).predict(X)
        probabilities, task = self.predict_proba(X), nets[0]._task
        if task.multilabel:
            return task.labels(probabilities)
        return map_leaves(lambda shares: self.classes_[shares.argmax(-1)], probabilities)

    @available_if(_classifies)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the mean class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """

        def aligned(net: NeuralNetClassifier) -> Any:
            def widened(own: np.ndarray) -> np.ndarray:
                shares = np.zeros((*own.shape[:-1], len(self.classes_)), own.dtype)
                shares[..., np.searchsorted(self.classes_, net.classes_)] = own
                return shares

            return map_leaves(widened, net.predict_proba(X))  # ragged rows come as a list

        nets, weights = self._voters()
        return weighted_mean(map(aligned, nets), weights)

    @available_if(_predicts)
    def forward(self, X: Any) -> Any:
        """Return the mean of the modules' raw outputs, head by head.

        The members must have the same classes and target scale.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        tensor or nested tensors
        """
        return with_mean_output(*self._voters(), X).forward(X)

    @available_if(_predicts)
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the ensemble as its estimator would: by accuracy, R² or minus the loss.

        Parameters
        ----------
        X, y, sample_weight
            As for the estimator's ``fit``; classifiers and regressors need ``y``.

        Returns
        -------
        float
        """
        return score_of(self.predict, *self._voters(), X, y, sample_weight)

    def evaluate_members(
        self, X: Any, y: Any = None, sample_weight: Any = None
    ) -> list[dict[str, Any]]:
        """Measure each checkpoint by itself, as on new data.

        Parameters
        ----------
        X, y, sample_weight
            As for the estimator's ``fit``.

        Returns
        -------
        list of dict
            For each member: ``"path"``, ``"epoch"``, its ``"score"``, and what its ``evaluate``
            returns, which is ``"loss"`` and the estimator's ``scoring`` scores.
        """
        self._voters()
        return [
            {"path": str(path), "epoch": epoch_of(net), "score": net.score(X, y, sample_weight)}
            | net.evaluate(X, y, sample_weight)
            for path, net in zip(self.paths_, self.estimators_, strict=True)
        ]

    def average_weights(self, X: Any = None) -> Any:
        """Return one fitted estimator whose parameters are the members' weighted mean.

        The members must have grown from the same initial weights, and have the same classes and
        target scale. The history and the optimizer's state are the longest-trained member's.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader, optional
            Training rows on which to measure BatchNorm's statistics anew. Without them, the
            stored statistics are averaged.

        Returns
        -------
        estimator
        """
        return with_mean_parameters(*self._voters(), X)

    def _voters(self) -> tuple[list[Any], list[float]]:
        """Return the members that have any weight, and their weights."""
        if not hasattr(self, "estimators_"):
            raise NotFittedError(
                "This CheckpointEnsemble has not loaded its checkpoints yet. Call fit(), which "
                "needs no data."
            )
        voting = np.flatnonzero(self.weights_)
        return [self.estimators_[i] for i in voting], self.weights_[voting].tolist()

    def _members(self) -> list[Any]:
        return self._voters()[0]

    def _shares(self) -> list[float]:
        return self._voters()[1]

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.estimator)


def _shared_features(members: dict[Any, Any]) -> dict[str, Any]:
    shared: dict[str, Any] = {}
    for path, net in members.items():
        for name in net._fitted().features.known:
            own = getattr(net, name)
            if not np.array_equal(shared.setdefault(name, own), own):
                raise ValueError(
                    f"The checkpoints were fitted on different features: {path} has {name}={own}, "
                    f"and an earlier one {shared[name]}."
                )
    return shared


def _all_classes(nets: list[Any]) -> np.ndarray:
    kinds = {
        f"{len(net.classes_)} multilabel columns"
        if net._task.multilabel
        else ("text labels" if net.classes_.dtype.kind in "OUS" else "numeric labels")
        for net in nets
    }
    if len(kinds) > 1:
        raise ValueError(f"The checkpoints' targets cannot be aligned: they are {sorted(kinds)}.")
    return np.unique(np.concatenate([net.classes_ for net in nets]))
