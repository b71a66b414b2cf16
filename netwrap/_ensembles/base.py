"""What all ensembles share: members and weights, to predict with, save and export."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self, cast

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import nn

from netwrap._data.arguments import as_weights
from netwrap._data.columns import to_numpy
from netwrap._data.rows import unwrapped
from netwrap._data.tables.encoding import TableEncoding
from netwrap._ensembles.averaging import (
    MeanModule,
    check_can_average,
    gaussian_mixture,
    traceable_mean,
    weighted_mean,
    weighted_std,
    with_mean_output,
)
from netwrap._estimators.base import BaseNet
from netwrap._estimators.portable import (
    Portable,
    describe_net,
    params_of_fit,
    predictor_of,
    refuse_override,
    restore_net,
)
from netwrap._storage import file, form, plain
from netwrap._storage.fingerprint import fingerprint
from netwrap._tasks.classification import Classification
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import map_leaves
from netwrap._utils.types import Nested, Params, State, UserData


def _members_have(method: str) -> Callable[["BaseEnsemble"], bool]:
    return lambda ensemble: hasattr(ensemble._template(), method)


class BaseEnsemble(Portable, BaseEstimator):
    """Fitted nets, each with a weight. A subclass gives `_template`, and a `fit` that sets them."""

    estimators_: list[BaseNet]

    def predict(self, X: UserData, return_std: bool = False) -> Nested:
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
        nets, weights = self._weighted_nets()
        if is_classifier(nets[0]):
            if return_std:
                raise ValueError("Labels have no standard deviation. Use predict_proba.")
            return self._labels(self.predict_proba(X), nets[0]._task)
        check_can_average(nets[0])
        if not return_std:
            return self._mean_prediction(X, (net.predict(X) for net in nets), weights)
        if nets[0]._fitted().task.knows_spread:
            return gaussian_mixture([net.predict(X, return_std=True) for net in nets], weights)
        self._check_spread()
        predictions = [net.predict(X) for net in nets]
        return self._mean_prediction(X, predictions, weights), weighted_std(predictions, weights)

    @available_if(_members_have("predict_proba"))
    def predict_proba(self, X: UserData) -> Nested:
        """Predict the mean of the members' class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns follow ``classes_``.
        """
        nets, weights = self._weighted_nets()
        return weighted_mean((self._probabilities(net, X) for net in nets), weights)

    @available_if(_members_have("predict_quantiles"))
    def predict_quantiles(self, X: UserData) -> np.ndarray:
        """Predict the mean of the members' quantiles.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles)
        """
        nets, weights = self._weighted_nets()
        return weighted_mean((net.predict_quantiles(X) for net in nets), weights)

    def score(self, X: UserData, y: UserData = None, sample_weight: UserData = None) -> float:
        """Score the ensemble as a member would be: by accuracy, R² or minus the loss.

        The loss is that of the mean output; with ``criterion="module"``, the members' mean loss.

        Parameters
        ----------
        X, y, sample_weight
            As for a net's ``fit``; classifiers and regressors need ``y``.

        Returns
        -------
        float
        """
        nets, weights = self._weighted_nets()
        task = nets[0]._fitted().task
        if not is_classifier(nets[0]) and not is_regressor(nets[0]):
            if task.is_in_module:  # a module computes its loss only for its own output
                scores = [net.score(X, y, sample_weight) for net in nets]
                return float(np.average(scores, weights=weights))
            return float(with_mean_output(nets, weights, X).score(X, y, sample_weight))
        if y is None:
            raise ValueError("The ensemble's score needs y, also beside a dataset.")
        if isinstance(task, PositionLabels):
            return _accuracy_by_position(task, X, task.read(y), self.predict(X), sample_weight)
        # A member's `score`, which a subclass may override, on the ensemble's predictions.
        scorer = copy.copy(nets[0])
        scorer.predict = self.predict
        return float(scorer.score(X, y, sample_weight))

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns of ``X``."""
        if "feature_names_in_" in vars(self):
            return cast(np.ndarray, vars(self)["feature_names_in_"])
        return self._feature_names()

    @feature_names_in_.setter
    def feature_names_in_(self, names: np.ndarray) -> None:
        self.__dict__["feature_names_in_"] = names  # SHAP sets it to `None`, on a copy

    # What the ensembles do differently

    def _feature_names(self) -> np.ndarray:
        return self._first_net().feature_names_in_

    def _template(self) -> BaseNet:
        """Return the net that the members are copies of. It is not changed."""
        raise NotImplementedError

    def _weighted_nets(self) -> tuple[Sequence[BaseNet], list[float]]:
        """Return the members whose weight is above 0, and their weights, of any sum."""
        nets = self._member_nets()
        return nets, [1.0] * len(nets)

    def _probabilities(self, net: BaseNet, X: UserData) -> Nested:
        """Return a member's probabilities, with a column for each of the ensemble's classes."""
        return net.predict_proba(X)

    def _labels(self, probabilities: Nested, task: Classification) -> Nested:
        return task.labels(probabilities)

    def _mean_prediction(
        self, X: UserData, predictions: Iterable[Nested], weights: Sequence[float]
    ) -> Nested:
        """Combine the members' `predictions` for `X`, which may be computed only on demand."""
        return weighted_mean(predictions, weights)

    def _check_spread(self) -> None:
        """Refuse `return_std` where the members are known to be too much alike."""

    # The members

    def _member_nets(self) -> Sequence[BaseNet]:
        if not hasattr(self, "estimators_"):
            check_is_fitted(self, "estimators_")  # raises; too slow to call for each prediction
        return self.estimators_

    def _first_net(self) -> BaseNet:
        nets, _ = self._weighted_nets()
        return nets[0]

    def _set_members(self, nets: list[BaseNet], oof_prediction: Nested = None) -> None:
        self.estimators_ = nets
        self.__dict__.pop("feature_names_in_", None)
        if oof_prediction is not None:
            self.oof_prediction_ = oof_prediction
        elif hasattr(self, "oof_prediction_"):
            del self.oof_prediction_

    # Saving and loading

    def _stored_params(self) -> Params:
        return self.get_params(deep=False)

    def _file_content(self, training_state: bool, frozen: bool) -> State:
        # A built-in recipe is stored whole with each member, as a later release may have another.
        estimator = self._stored_params().get("estimator")
        shared = {} if estimator is None else plain.for_file(estimator.get_params())["params"]
        members = []
        for net in self._member_nets():
            member = describe_net(net, training_state, frozen)
            member["params"] = _params_beyond(shared, net, training_state)
            members.append(member)
        # The count shows whether a member is lost. The parameter may have been set since the fit.
        content: State = {"members": members, "n_members": len(members)}
        if hasattr(self, "oof_prediction_"):
            content["oof_prediction"] = _in_builtin_container(self.oof_prediction_)
        return content

    def _restore(self, content: State, path: str) -> Self:
        self._set_members(self._read_members(content, path), content.get("oof_prediction"))
        return self

    def _read_members(self, content: State, path: str) -> list[BaseNet]:
        """Build the nets that a file holds, without changing the ensemble."""
        if "members" not in content:
            raise form.mismatch(path, "it holds a single net. Open it with netwrap.load")
        template = self._template()
        with file.reading(path, ValueError):
            states = _member_states(content)
            member_params = [_decoded_params(state) for state in states]
            kind = states[0]["task"]["kind"]
            wanted_kind = template._new_task(template.get_params()).kind
        # Checked here, since the parameters of one kind would be unknown to the other.
        if {kind, wanted_kind} == {"classification", "regression"}:
            raise form.mismatch(path, f"it holds a {kind} model, unlike {type(self).__name__}")
        nets = []
        for state, params in zip(states, member_params, strict=True):
            net = clone(template).set_params(**params)
            restore_net(net, state, path)
            nets.append(net)
        return nets

    # Exporting

    def _averaged_method(self, method: str) -> str:
        """Name the members' method whose mean gives the ensemble's `method`."""
        return "predict_proba" if is_classifier(self._first_net()) else method

    def _has_member_axis(self) -> bool:
        """Tell whether each member has learned its own encoding of a raw table.

        The exported inputs then have a second axis, with an entry for each member.
        """
        return bool(self._first_net()._fitted().schema.table)

    def _check_overrides(self, method: str) -> None:
        first = self._first_net()
        averaged = self._averaged_method(method)
        refuse_override(self, method, first.get_params())
        refuse_override(self, averaged, first.get_params())
        refuse_override(first, averaged, first.get_params())

    def _export_module(self, method: str) -> nn.Module:
        nets, weights = self._weighted_nets()
        averaged = self._averaged_method(method)
        predictors = [predictor_of(net, averaged) for net in nets]
        if is_classifier(nets[0]):
            _check_same_classes(nets, self.classes_)
        gives_labels = averaged != method
        mean = MeanModule(
            predictors,
            weights,
            traceable_mean,
            has_member_axis=self._has_member_axis(),
            classification=cast(Classification, predictors[0].task) if gives_labels else None,
        )
        return mean.eval()

    def _export_inputs(self, X: UserData, one_batch: bool) -> Iterator[Nested]:
        if not self._has_member_axis():
            return self._first_net()._export_inputs(X, one_batch)
        nets, _ = self._weighted_nets()
        return iter([map_leaves(_along_member_axis, *[net.encode(X) for net in nets])])

    def _export_encodings(self) -> list[TableEncoding]:
        nets, _ = self._weighted_nets()
        return [encoding for net in nets for encoding in net._export_encodings()]

    def _export_metadata(self) -> State:
        metadata = super()._export_metadata()
        if self._has_member_axis():
            nets, _ = self._weighted_nets()
            metadata["encoding"] = [net._fitted().schema.table for net in nets]
        return metadata

    def _in_full_precision(self) -> Self:
        view = copy.copy(self)
        view.estimators_ = [net._in_full_precision() for net in self.estimators_]
        return view

    # The protocols of scikit-learn and pickle

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._template())


def _accuracy_by_position(
    task: PositionLabels,
    X: UserData,
    label_rows: Sequence[np.ndarray],
    predicted_rows: Sequence[np.ndarray],
    sample_weight: UserData,
) -> float:
    """Return the accuracy over the tokens or pixels that are neither ignored nor padding."""
    from sklearn.metrics import accuracy_score  # slow to import

    if list(map(np.shape, label_rows)) != list(map(np.shape, predicted_rows)):
        raise ValueError("y does not have the shape of the predictions for X.")
    labels = _flattened(label_rows)
    predicted = _flattened(predicted_rows)
    is_counted = task._counts(labels)
    fields = unwrapped(X)
    if task.label_mask and isinstance(fields, Mapping):
        masks = zip(fields[task.label_mask], label_rows, strict=True)
        is_counted &= np.concatenate([to_numpy(mask[: len(row)]) != 0 for mask, row in masks])
    weight = as_weights(sample_weight)
    if weight is not None:  # each position has the weight of its row
        weight = weight.repeat([row.size for row in label_rows])[is_counted]
    return float(accuracy_score(labels[is_counted], predicted[is_counted], sample_weight=weight))


def _flattened(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([row.ravel() for row in rows if row.size])  # an empty row may be float


def _check_same_classes(nets: Sequence[BaseNet], classes: np.ndarray) -> None:
    if not all(np.array_equal(net.classes_, classes) for net in nets):
        raise ValueError("The members have different classes. Fit each with all in `classes`.")


def _along_member_axis(*tensors: torch.Tensor) -> torch.Tensor:
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len(shapes) > 1:
        raise ValueError(
            f"The members encode the table in different shapes, {shapes}, so they cannot share "
            "one input. Export estimators_ one by one."
        )
    return torch.stack(tensors, 1)


def _params_beyond(shared: Params, net: BaseNet, training_state: bool) -> State:
    """Encode those of a member's parameters that differ from the encoded `shared` ones."""
    params = dict(params_of_fit(net))
    valid_split = params.pop("valid_split")
    encoded = plain.for_file(params)["params"]
    if training_state:  # a fold is as long as the training data, so it needs a higher limit
        encoded |= plain.for_file({"valid_split": valid_split}, math.inf)["params"]
    return {
        name: value
        for name, value in encoded.items()
        if fingerprint(value) != fingerprint(shared.get(name, ()))
    }


def _in_builtin_container(prediction: Nested) -> Nested:
    """Replace a named tuple or a user's mapping, whose class a file cannot hold."""
    if isinstance(prediction, tuple):
        return tuple(prediction)
    if isinstance(prediction, Mapping):
        return dict(prediction)
    return prediction


def _member_states(content: State) -> list[State]:
    """Split an ensemble's file into what each member's own file would hold."""
    members = list(content["members"])
    if len(members) != content["n_members"]:
        raise ValueError(f"it holds {len(members)} of {content['n_members']} members")
    version = content["netwrap_format"]
    n_bytes = content["n_bytes"] // len(members)  # bounds the size of each network
    return [{"netwrap_format": version, **member, "n_bytes": n_bytes} for member in members]


def _decoded_params(member: State) -> Params:
    params = {name: plain.decode(value) for name, value in member["params"].items()}
    params.pop("device", None)  # a file demands no device
    return params
