"""`CheckpointEnsemble`: finding its checkpoints, and giving each its weight."""

import functools
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from netwrap._data.features import FEATURES
from netwrap._ensembles.averaging import with_mean_output, with_mean_parameters
from netwrap._ensembles.base import BaseEnsemble
from netwrap._estimators.base import BaseNet
from netwrap._history.history import infer_mode
from netwrap._model.validation import build_scorers
from netwrap._storage import file, form, plain
from netwrap._tasks.classification import Classification
from netwrap._utils.nested import map_leaves
from netwrap._utils.types import Nested, Params, State, UserData
from netwrap.callbacks._checkpoint import BEST

_PathLike: TypeAlias = str | os.PathLike[str]


def _predicts(ensemble: "CheckpointEnsemble") -> bool:
    """Tell whether the members predict. The samples of GANs have no mean."""
    return not getattr(ensemble.estimator, "_generates", False)


class CheckpointEnsemble(BaseEnsemble):
    """Predict with the weighted mean of saved epochs, folds or runs.

    A classifier's probabilities are averaged, a regressor's predictions, and each head of a
    `NeuralNet`'s output. `fit` reads the files and trains nothing. `save` writes the members and
    their weights to one file, which needs the checkpoints no more.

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
        estimator: BaseNet,
        checkpoints: _PathLike | Iterable[_PathLike],
        *,
        weights: str | ArrayLike = "uniform",
        monitor: str = "valid_loss",
        mode: str = "auto",
    ) -> None:
        self.estimator = estimator
        self.checkpoints = checkpoints
        self.weights = weights
        self.monitor = monitor
        self.mode = mode

    def fit(self, X: UserData = None, y: UserData = None) -> Self:
        """Load the checkpoints. The files are not needed afterwards.

        Parameters
        ----------
        X, y : ignored

        Returns
        -------
        self
        """
        self._check_estimator()
        members = _load_members(self.estimator, self.checkpoints)
        if isinstance(self.weights, str) and self.weights == "score":
            weights = _score_weights(members, self.monitor, self.mode)
        elif isinstance(self.weights, str) and self.weights == "uniform":
            weights = np.ones(len(members))
        else:
            weights = _checked_weights(self.weights, list(members))
        self._set_checkpoints(members, weights / weights.sum())
        return self

    predict = available_if(_predicts)(BaseEnsemble.predict)
    score = available_if(_predicts)(BaseEnsemble.score)

    @available_if(_predicts)
    def forward(self, X: UserData) -> Nested:
        """Return the mean of the modules' raw outputs, head by head.

        The members must have the same classes and target scale.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        tensor or nested tensors
        """
        nets, weights = self._weighted_nets()
        return with_mean_output(nets, weights, X).forward(X)

    def evaluate_members(
        self, X: UserData, y: UserData = None, sample_weight: UserData = None
    ) -> list[dict[str, str | float]]:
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
        nets = self._member_nets()
        return [
            {
                "path": str(path),
                "epoch": _epoch_of(net),
                "score": net.score(X, y, sample_weight),
                **net.evaluate(X, y, sample_weight),
            }
            for path, net in zip(self.paths_, nets, strict=True)
        ]

    def average_weights(self, X: UserData = None) -> BaseNet:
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
        nets, weights = self._weighted_nets()
        return with_mean_parameters(nets, weights, X)

    # The members

    def _template(self) -> BaseNet:
        return self.estimator

    def _check_estimator(self) -> None:
        if not isinstance(self.estimator, BaseNet):
            raise TypeError(
                f"estimator must be a netwrap estimator, got {type(self.estimator).__name__}. "
                "With a Pipeline, pass its net here and make the ensemble its last step."
            )

    def _set_checkpoints(self, members: Mapping[Path, BaseNet], weights: np.ndarray) -> None:
        """Set all fitted attributes, unless the members do not go together."""
        nets = list(members.values())
        learned = _shared_features(members)
        if is_classifier(self.estimator):
            learned["classes_"] = _all_classes(nets)
        for name in (*FEATURES, "classes_"):
            if name in learned:
                setattr(self, name, learned[name])
            elif hasattr(self, name):  # from an earlier fit
                delattr(self, name)
        self._set_members(nets)
        self.paths_ = list(members)
        self.weights_ = weights

    def _member_nets(self) -> Sequence[BaseNet]:
        if not hasattr(self, "estimators_"):
            raise NotFittedError(
                "This CheckpointEnsemble has not loaded its checkpoints yet. Call fit(), which "
                "needs no data."
            )
        return self.estimators_

    def _weighted_nets(self) -> tuple[Sequence[BaseNet], list[float]]:
        nets = self._member_nets()
        weights = self.weights_.tolist()
        counted = [net for net, weight in zip(nets, weights, strict=True) if weight]
        return counted, [weight for weight in weights if weight]

    # Predicting with members that may know different classes

    def _probabilities(self, net: BaseNet, X: UserData) -> Nested:
        probabilities = net.predict_proba(X)
        if not hasattr(self, "classes_"):  # a `NeuralNet` subclass with its own `predict_proba`
            return probabilities
        widen = functools.partial(_with_all_classes, net.classes_, self.classes_)
        return map_leaves(widen, probabilities)  # rows of unequal length come as a list

    def _labels(self, probabilities: Nested, task: Classification) -> Nested:
        if task.multilabel:
            return task.labels(probabilities)
        return map_leaves(lambda array: self.classes_[array.argmax(-1)], probabilities)

    def _mean_prediction(
        self, X: UserData, predictions: Iterable[Nested], weights: Sequence[float]
    ) -> Nested:
        if is_regressor(self.estimator):
            return super()._mean_prediction(X, predictions, weights)
        # The raw outputs are averaged, so that a subclass's `predict` works on their mean.
        nets, _ = self._weighted_nets()
        return with_mean_output(nets, weights, X).predict(X)

    # Saving and loading

    def _stored_params(self) -> Params:
        # Where a file cannot hold one of these two, as for an iterator, it holds their outcome.
        params = dict(super()._stored_params())
        outcomes = {"checkpoints": self.paths_, "weights": self.weights_.tolist()}
        for name in plain.for_file({name: params[name] for name in outcomes})["missing"]:
            params[name] = outcomes[name]
        return params

    def _file_content(self, training_state: bool, frozen: bool) -> State:
        content = super()._file_content(training_state, frozen)
        content["paths"] = [path.as_posix() for path in self.paths_]
        content["weights"] = self.weights_
        return content

    def _restore(self, content: State, path: str) -> Self:
        self._check_estimator()
        if "members" in content and "paths" not in content and "weights" not in content:
            raise form.mismatch(
                path, "it holds another kind of ensemble. Open it with netwrap.load"
            )
        nets = self._read_members(content, path)
        with file.reading(path, ValueError):
            paths = [Path(name) for name in content["paths"]]
            if len(paths) != len(nets) or len(set(paths)) != len(nets):
                raise ValueError(f"it lacks a distinct path for each of its {len(nets)} members")
            weights = _checked_weights(content["weights"], paths)
        self._set_checkpoints(dict(zip(paths, nets, strict=True)), weights)
        return self


# Finding the checkpoints


def _load_members(
    estimator: BaseNet, checkpoints: _PathLike | Iterable[_PathLike]
) -> dict[Path, BaseNet]:
    """Load a copy of `estimator` from each file, and each checkpoint only once."""
    if isinstance(checkpoints, str | os.PathLike):
        checkpoints = [checkpoints]
    paths = dict.fromkeys(path for entry in checkpoints for path in _files(entry))
    if not paths:
        raise ValueError("checkpoints is empty: name at least one file or folder.")
    members = {path: clone(estimator).load(path) for path in paths}
    # The best epoch may be there twice: as `best.pt`, and in the file of its number.
    numbered = {_fit_and_step(path, net) for path, net in members.items() if path.name != BEST}
    return {
        path: net
        for path, net in members.items()
        if path.name != BEST or _fit_and_step(path, net) not in numbered
    }


def _fit_and_step(path: Path, net: BaseNet) -> tuple[Path, int, int]:
    progress = net._fitted().progress
    return path.parent, progress.seed, progress.step


def _files(entry: _PathLike) -> list[Path]:
    """List the files that a file name, a folder or a pattern stands for."""
    name = os.path.expanduser(entry)
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    files: list[Path] = []
    for path in map(Path, matches):
        if path.is_dir():
            files.extend(sorted(path.rglob("*.pt")))
        else:
            files.append(path)
    if not files:
        raise FileNotFoundError(
            f"No checkpoint at {name!r}: it must be a file, a folder with .pt files in or below "
            "it, or a pattern that matches some."
        )
    return [Path(os.path.normpath(path)) for path in files]


# Their weights


def _checked_weights(weights: ArrayLike, paths: Sequence[Path]) -> np.ndarray:
    try:
        values = np.array(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"weights must be 'uniform', 'score' or a list of numbers, got {weights!r}."
        ) from error
    if values.shape != (len(paths),):
        raise ValueError(
            f"weights={weights!r} must have one number for each of the {len(paths)} checkpoints: "
            f"{[str(path) for path in paths]}."
        )
    if not np.isfinite(values).all() or values.min() < 0 or not values.any():
        raise ValueError(f"weights must be 0 or more, and not all 0; got {weights!r}.")
    return values


def _score_weights(members: Mapping[Path, BaseNet], monitor: str, mode: str) -> np.ndarray:
    """Weigh each member by its stored score, or by the inverse of its stored loss."""
    scores = np.array([_stored_score(path, net, monitor) for path, net in members.items()])
    if mode not in ("auto", "min", "max"):
        raise ValueError(f"mode must be 'auto', 'min' or 'max', got {mode!r}.")
    if mode == "auto":
        mode = _inferred_mode(monitor, next(iter(members.values())))
    if mode == "max" and scores.min() >= 0:
        return scores if scores.any() else np.ones(len(scores))
    losses = scores if mode == "min" else -scores  # scikit-learn's neg_* scores are minus a loss
    if losses.min() < 0:
        raise ValueError(
            f"The stored {monitor!r} values {scores.tolist()} give no weights, as some are "
            "negative. Monitor another score, or list the weights."
        )
    if not losses.all():  # the members without any loss share all the weight
        return (losses == 0).astype(np.float64)
    return losses.min() / losses


def _inferred_mode(monitor: str, net: BaseNet) -> str:
    from sklearn.metrics import get_scorer_names  # slow to import

    scorer_names = [*build_scorers(net.scoring), *get_scorer_names()]
    mode = infer_mode(monitor, [f"valid_{name}" for name in scorer_names])
    if mode is None:
        raise ValueError(f"Is a higher {monitor!r} better? Say so with mode='max' or mode='min'.")
    return mode


def _epoch_of(net: BaseNet) -> int:
    """Return the epoch that the weights are from: the last, unless a better one was restored."""
    return int(net._fitted().progress.restored_epoch or net.n_iter_)


def _stored_score(path: Path, net: BaseNet, monitor: str) -> float:
    row = net.history_[_epoch_of(net) - 1] if net.history_ else {}
    if not isinstance(row.get(monitor), int | float):
        raise ValueError(
            f"weights='score' needs {monitor!r}, but the epoch stored in {path} has only "
            f"{[name for name, value in row.items() if value is not None]}. Set monitor to one of "
            "these, or train with validation."
        )
    return float(row[monitor])


# Their features and classes


def _shared_features(members: Mapping[Path, BaseNet]) -> State:
    """Return the fitted attributes that describe `X`, which must agree between the members."""
    shared: State = {}
    for path, net in members.items():
        for name in net._fitted().features.known:
            value = getattr(net, name)
            shared.setdefault(name, value)
            if not np.array_equal(shared[name], value):
                raise ValueError(
                    f"The checkpoints were fitted on different features: {path} has "
                    f"{name}={value}, and an earlier one {shared[name]}."
                )
    return shared


def _all_classes(nets: Sequence[BaseNet]) -> np.ndarray:
    kinds = {_kind_of_labels(net) for net in nets}
    if len(kinds) > 1:
        raise ValueError(f"The checkpoints' targets cannot be aligned: they are {sorted(kinds)}.")
    return np.unique(np.concatenate([net.classes_ for net in nets]))


def _kind_of_labels(net: BaseNet) -> str:
    if net._task.multilabel:
        return f"{len(net.classes_)} multilabel columns"
    return "text labels" if net.classes_.dtype.kind in "OUS" else "numeric labels"


def _with_all_classes(
    classes: np.ndarray, all_classes: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Give a member's `probabilities` a column of zeros for each class that it lacks."""
    widened = np.zeros((*probabilities.shape[:-1], len(all_classes)), probabilities.dtype)
    widened[..., np.searchsorted(all_classes, classes)] = probabilities
    return widened
