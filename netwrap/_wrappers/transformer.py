"""A net as a step of a Pipeline."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from netwrap._checks.names import also_skipping
from netwrap._estimators.base import _ROUTED, BaseNet
from netwrap._model.seeds import preserved_generators
from netwrap._wrappers.layers import layer_outputs
from netwrap._wrappers.reconstruction import as_own_target, row_losses

_for_autoencoders = available_if(lambda transformer: transformer.target == "X")


class NeuralNetTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Train a net, and transform rows into the output of one of its layers.

    Parameters
    ----------
    estimator : netwrap estimator
        It is cloned and trained. A fitted one inside scikit-learn's ``FrozenEstimator`` is used
        as it is.
    layer : str or int, optional
        A name from the module's ``named_modules()``; by default the module itself. The layer must
        run once in a forward pass. Of a tuple or dict, the logits or else the first tensor are
        taken. Each row's output is flattened.
    target : {"y", "X"}, default="y"
        ``"X"`` trains an autoencoder, and ignores ``y``.
    skip_checks : list of str or "all", optional
        The checks to turn off, beside those that the estimator skips.

    Attributes
    ----------
    estimator_ : netwrap estimator
        The fitted net.
    n_features_in_, feature_names_in_
        As on the net.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNet
    >>> X, _ = load_iris(return_X_y=True)
    >>> net = NeuralNet(module__hidden=(32, 2, 32), module__activation="silu", random_state=0)
    >>> NeuralNetTransformer(net, layer="2", target="X").fit_transform(X).shape
    (150, 2)
    """

    __metadata_request__fit = _ROUTED

    skip_checks: Sequence[str] | str | None = None

    def __init__(
        self,
        estimator: Any,
        layer: str | int | None = None,
        target: str = "y",
        *,
        skip_checks: Sequence[str] | str | None = None,
    ) -> None:
        self.estimator = estimator
        self.layer = layer
        self.target = target
        self.skip_checks = skip_checks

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
    ) -> Self:
        """Train the net.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val, sample_weight_val, groups
            As for the net's ``fit``.

        Returns
        -------
        self
        """
        is_frozen = isinstance(self.estimator, FrozenEstimator)
        net = self.estimator.estimator if is_frozen else self.estimator
        if not isinstance(net, BaseNet):
            raise TypeError(
                f"estimator must be one netwrap net, got {type(net).__name__}. With a Pipeline, "
                "pass its net here and put the transformer in the net's place."
            )
        if self.target not in ("y", "X"):
            raise ValueError(f"target must be 'y' or 'X', got {self.target!r}.")
        if is_frozen:
            self._n_features_out, self.estimator_ = self._width(net, X), net
            return self
        net = also_skipping(copy.copy(net), self.skip_checks)
        if self.target == "X":
            X, y = as_own_target(net, X)
            X_val, y_val = (None, None) if X_val is None else as_own_target(net, X_val)
        lacks_y = y is None and hasattr(X, "shape") and get_tags(net).target_tags.required
        if self.layer is not None and not lacks_y:  # a wrong layer is refused before the training
            with preserved_generators(torch.device("cpu")):
                self._width(clone(net).initialize(X, y), X)
        given = {"sample_weight": sample_weight, "groups": groups, "X_val": X_val, "y_val": y_val}
        given["sample_weight_val"] = sample_weight_val
        net = clone(net).fit(X, y, **{k: v for k, v in given.items() if v is not None})
        self._n_features_out, self.estimator_ = self._width(net, X), net
        return self

    def _width(self, net: BaseNet, X: Any) -> int:
        # So few rows tell their axis from that of a sequence as long as a batch.
        with layer_outputs(copy.copy(net).set_params(predict_batch_size=3), X, self.layer) as found:
            return int(next(iter(found.chunks))[0].shape[1])

    def transform(self, X: Any) -> np.ndarray:
        """Return the layer's output, in eval mode.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
        """

        def checked(chunk: np.ndarray) -> np.ndarray:
            if chunk.shape[1] != self._n_features_out:
                raise ValueError(
                    f"The layer gives {chunk.shape[1]} numbers a row, but gave "
                    f"{self._n_features_out} in fit. Name a layer whose output has a fixed size, "
                    "such as one that pools, and fit again."
                )
            return chunk

        with layer_outputs(self._net(), X, self.layer) as found:
            return np.asarray(found.join(checked))

    @_for_autoencoders
    def score_samples(self, X: Any) -> np.ndarray:
        """Return minus each row's loss: the lower, the more unusual the row.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple or Dataset

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return -row_losses(self._net(), X)

    @_for_autoencoders
    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple or Dataset
        y : ignored

        Returns
        -------
        float
        """
        return float(self.score_samples(X).mean())

    @property
    def n_features_in_(self) -> Any:
        """The number of columns of ``X``."""
        return self._net().n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        """The names of the columns of ``X``."""
        return self._net().feature_names_in_

    def _net(self) -> Any:
        check_is_fitted(self, "estimator_")
        return self.estimator_

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.transformer_tags.preserves_dtype = inner.input_tags, []
        if self.target == "y" and not isinstance(self.estimator, FrozenEstimator):
            tags.target_tags = inner.target_tags
        return tags
