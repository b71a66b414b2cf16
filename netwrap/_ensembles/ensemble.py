"""`NeuralNetEnsemble`, and the training of members that differ by seed or fold."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Protocol, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import indexable
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from netwrap._checks.catalog import also_skipping, refuse
from netwrap._data.arguments import check_arguments
from netwrap._data.rows import select_fields
from netwrap._ensembles.base import BaseEnsemble
from netwrap._ensembles.folds import NO_FOLD, assign_folds, in_row_order
from netwrap._estimators.base import ROUTED, BaseNet
from netwrap._estimators.signatures import RandomState
from netwrap._model.seeds import draw_seed
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from netwrap._storage import form
from netwrap._training.callback import build_callbacks
from netwrap._utils.errors import no_filters_left_behind
from netwrap._utils.types import Nested, State, UserData

MAX_MEMBERS = 1000  # all are built before the first trains
_SEED_LIMIT = 2**31  # leaves room to add a member's number within 32 bits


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

    __metadata_request__fit = ROUTED

    def __init__(
        self,
        estimator: BaseNet,
        n_members: int = 5,
        *,
        folds: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.estimator = estimator
        self.n_members = n_members
        self.folds = folds
        self.skip_checks = skip_checks
        self.random_state = random_state

    @no_filters_left_behind()
    def fit(
        self,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
        **fit_params: object,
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
        data = fit_arguments(
            X,
            y,
            sample_weight=sample_weight,
            groups=groups,
            X_val=X_val,
            y_val=y_val,
            sample_weight_val=sample_weight_val,
        )
        self._set_members(*self._fit_members(data | fit_params))
        return self

    @property
    def classes_(self) -> np.ndarray:
        """The sorted labels."""
        return self._first_net().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns of ``X``."""
        return self._first_net().n_features_in_

    def _fit_members(self, data: State) -> tuple[list[BaseNet], Nested]:
        """Return the fitted members, and their out-of-fold predictions or `None`."""
        from sklearn.model_selection import PredefinedSplit  # slow to import

        X = data["X"]
        check_arguments(X, data["y"])
        template = self._template()
        _check_parameters(self, template)
        nets, seed = seeded_members(self, template, self.n_members, fewest=2 if self.folds else 1)
        _check_fit(self, template, data)
        if not self.folds:
            return _train(nets, data), None

        data = {**data, "X": indexable(X)[0]}
        fold = assign_folds(nets[0], data, X, self.n_members, seed)
        data.pop("groups", None)  # the folds have used them
        for number, net in enumerate(nets):
            net.set_params(valid_split=PredefinedSplit(np.where(fold == number, 0, NO_FOLD)))
        members = _train(nets, data)
        return members, _predict_out_of_fold(members, data["X"], fold)

    def _template(self) -> BaseNet:
        return self.estimator

    def _check_spread(self) -> None:
        nets = self._member_nets()
        if isinstance(nets[0].module, nn.Module) and not self.folds and len(nets) > 1:
            refuse(
                also_skipping(copy.copy(nets[0]), self.skip_checks).get_params(),
                "same_start",
                "module is an instance, so all members started from the same weights, and their "
                "spread is too small. Fit with its class, or with a function that builds it.",
            )

    def _restore(self, content: State, path: str) -> Self:
        if "weights" in content:  # they would be lost, as all members count alike here
            raise form.mismatch(path, "it holds a CheckpointEnsemble. Open it with netwrap.load")
        return super()._restore(content, path)


class TrainedEnsemble(Protocol):
    """The parameters of an ensemble that trains its members."""

    skip_checks: Sequence[str] | str | None
    random_state: RandomState


def fit_arguments(X: UserData, y: UserData, **optional: UserData) -> dict[str, UserData]:
    """Collect the arguments of a net's `fit`, without those that a subclass may not take."""
    given = {name: value for name, value in optional.items() if value is not None}
    return {"X": X, "y": y, **given}


def _train(nets: Sequence[BaseNet], data: Mapping[str, UserData]) -> list[BaseNet]:
    """Return a fitted copy of each net. Small ones train as a pack."""
    members = []
    for fit in fit_many(Fit(net, data) for net in nets):
        if fit.error is not None:
            raise fit.error
        members.append(fit.net)
    return members


def seeded_members(
    ensemble: TrainedEnsemble, template: BaseNet, count: int, *, fewest: int
) -> tuple[list[BaseNet], int]:
    """Return `count` copies of a net, each with another seed, and the first of those seeds."""
    if not isinstance(count, Integral) or isinstance(count, bool) or count < fewest:
        raise ValueError(f"n_members must be an integer of {fewest} or more, got {count!r}.")
    if count > MAX_MEMBERS:
        raise ValueError(f"n_members may be at most {MAX_MEMBERS:,}, got {count}.")
    template._configure()  # refuses a wrong parameter before anything depends on it
    template = also_skipping(clone(template), ensemble.skip_checks)
    seed = _joint_seed(ensemble.random_state, template.random_state)
    nets = [copy.copy(template).set_params(random_state=seed + number) for number in range(count)]
    return nets, seed


def _joint_seed(ensemble_state: RandomState, net_state: RandomState) -> int:
    """Draw the first member's seed, so that it depends on each random state that is set."""
    seeds = [draw_seed(state) for state in (ensemble_state, net_state) if state is not None]
    if not seeds:
        seeds = [draw_seed(None)]
    return int(np.random.default_rng(seeds).integers(_SEED_LIMIT))


def _predict_out_of_fold(members: Sequence[BaseNet], X: UserData, fold: np.ndarray) -> Nested:
    predictions = []
    for number, net in enumerate(members):
        predict = net.predict_proba if is_classifier(net) else net.predict
        predictions.append(predict(select_fields(X, np.flatnonzero(fold == number))))
    return in_row_order(predictions, fold)


def _check_parameters(ensemble: NeuralNetEnsemble, template: object) -> None:
    if not isinstance(template, BaseNet) or not hasattr(template, "predict"):
        raise TypeError(
            f"estimator must be a single netwrap net that predicts, got {type(template).__name__}. "
            "With a Pipeline, pass its net here and make the ensemble its last step."
        )
    if not isinstance(ensemble.folds, bool | np.bool_):
        raise ValueError(
            f"folds must be True or False, got {ensemble.folds!r}. n_members is their number."
        )


def _check_fit(
    ensemble: NeuralNetEnsemble, template: BaseNet, data: Mapping[str, UserData]
) -> None:
    """Refuse data, and settings of the net, that do not go with the ensemble's."""
    params = template._configure().params
    if ensemble.folds:
        if isinstance(data["X"], DataLoader | IterableDataset):
            raise ValueError("A stream or DataLoader has no folds. Pass its Dataset or arrays.")
        has_X_val = data.get("X_val") is not None
        if has_X_val or params["valid_split"] not in ("auto", None):
            raise ValueError(
                "With folds=True each member validates on its own fold. Leave out "
                f"{'X_val' if has_X_val else 'valid_split'}, or set folds=False."
            )
    resumes = any(getattr(each, "resume", False) for each in build_callbacks(params).values())
    is_seeded = ensemble.random_state is not None or params["random_state"] is not None
    if (resumes or params["distributed"]) and not is_seeded:
        raise ValueError(
            "Set random_state: without it, a resumed fit or another worker of a distributed "
            "one would make other members."
        )
