"""A net as a step of a Pipeline, whose output is that of one of its layers."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import nn

from netwrap._checks.catalog import also_skipping
from netwrap._data.columns import to_numpy
from netwrap._estimators.base import ROUTED, BaseNet
from netwrap._model.inference import Outputs
from netwrap._model.seeds import preserved_generators
from netwrap._tasks.loss import main_output
from netwrap._utils.errors import did_you_mean
from netwrap._utils.types import Nested, UserData
from netwrap._wrappers.reconstruction import row_losses, with_input_as_target

# The rows on which a layer's width is found. With a full batch, a sequence as long as the batch
# could pass for the axis of the rows.
_WIDTH_ROWS = 3
_MOST_LAYERS_SHOWN = 50  # in an error

_for_autoencoders = available_if(lambda transformer: transformer.target == "X")


class NeuralNetTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Train a net, and transform rows into the output of one of its layers.

    Parameters
    ----------
    estimator : netwrap estimator
        It is cloned and trained. A fitted one inside scikit-learn's ``FrozenEstimator`` is used
        as it is.
    layer : str or int, optional
        A name from the module's ``named_modules()``; by default the module itself. Of a tuple or
        dict, the logits or else the first tensor are taken. Each row's output is flattened. A
        siamese net's encoder runs once for each input, and its outputs come side by side.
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

    __metadata_request__fit = ROUTED

    def __init__(
        self,
        estimator: BaseNet | FrozenEstimator,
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
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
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

        if not is_frozen:
            net = also_skipping(copy.copy(net), self.skip_checks)
            if self.target == "X":
                X, y = with_input_as_target(net, X)
                y_val = None
                if X_val is not None:
                    X_val, y_val = with_input_as_target(net, X_val)
            options = {
                "sample_weight": sample_weight,
                "groups": groups,
                "X_val": X_val,
                "y_val": y_val,
                "sample_weight_val": sample_weight_val,
            }
            net = self._fit_clone(net, X, y, options)
        self._n_features_out = self._width(net, X)
        self.estimator_ = net
        return self

    def _fit_clone(
        self, net: BaseNet, X: UserData, y: UserData, options: dict[str, UserData]
    ) -> BaseNet:
        # Without a `y` that it needs, the net cannot be built, and its `fit` gives the error.
        lacks_y = y is None and hasattr(X, "shape") and get_tags(net).target_tags.required
        if self.layer is not None and not lacks_y:  # a wrong layer is refused before the training
            with preserved_generators(torch.device("cpu")):
                self._width(clone(net).initialize(X, y), X)
        # A subclass's `fit` may take only some of the options.
        given = {name: value for name, value in options.items() if value is not None}
        return clone(net).fit(X, y, **given)

    def _width(self, net: BaseNet, X: UserData) -> int:
        """Return how many numbers the layer gives for a row."""
        net = copy.copy(net).set_params(predict_batch_size=_WIDTH_ROWS)
        with _layer_outputs(net, X, self.layer) as outputs:
            matrix, _ = next(iter(outputs.chunks))
        return int(matrix.shape[1])

    def transform(self, X: UserData) -> np.ndarray:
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

        with _layer_outputs(self._net(), X, self.layer) as outputs:
            return np.asarray(outputs.join(checked))

    @_for_autoencoders
    def score_samples(self, X: UserData) -> np.ndarray:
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
    def score(self, X: UserData, y: UserData = None) -> float:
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
    def n_features_in_(self) -> int:
        """The number of columns of ``X``."""
        return self._net().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns of ``X``."""
        return self._net().feature_names_in_

    def _net(self) -> BaseNet:
        check_is_fitted(self, "estimator_")
        return self.estimator_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = get_tags(self.estimator)
        tags.input_tags = inner.input_tags
        tags.transformer_tags.preserves_dtype = []  # the net's precision decides
        if self.target == "y" and not isinstance(self.estimator, FrozenEstimator):
            tags.target_tags = inner.target_tags
        return tags


# Reading one layer's output while a net predicts


@contextlib.contextmanager
def _layer_outputs(net: BaseNet, X: UserData, name: str | int | None) -> Iterator[Outputs]:
    """Give what the layer `name` returns for each chunk of `X`, as a matrix."""
    outputs = net._outputs(X)
    if name is None:
        matrices = ((_matrix(output, n, "The module"), n) for output, n in outputs.chunks)
        yield Outputs(matrices, outputs.total)
        return

    layer = _find_layer(net.module_, name)
    seen: list[torch.Tensor] = []  # the layer's outputs in the present forward pass
    thread = threading.get_ident()  # other threads may be predicting with the same module

    def begin_pass(module: nn.Module, inputs: Nested) -> None:
        if threading.get_ident() == thread:
            seen.clear()

    def keep_output(module: nn.Module, inputs: Nested, output: Nested) -> None:
        if threading.get_ident() == thread:
            seen.append(main_output(output).detach().clone())  # the next layer may work in place

    def chunks() -> Iterator[tuple[np.ndarray, int]]:
        for _, n_rows in outputs.chunks:
            # An activation that serves several layers is no encoder, though its sizes may agree.
            has_weights = any(True for _ in layer.parameters())
            is_shared_encoder = has_weights and len({output.shape for output in seen}) == 1
            if len(seen) != 1 and not is_shared_encoder:
                raise ValueError(
                    f"The layer {name!r} is called {len(seen)} times in a forward pass. Name one "
                    "that is called once, or an encoder that is called once for each input; an "
                    "nn.Identity() can mark any place in forward."
                )
            yield np.hstack([_matrix(x, n_rows, f"The layer {name!r}") for x in seen]), n_rows

    with (
        net.module_.register_forward_pre_hook(begin_pass),
        layer.register_forward_hook(keep_output),
    ):
        yield Outputs(chunks(), outputs.total)


def _find_layer(module: nn.Module, name: str | int) -> nn.Module:
    layers = dict(module.named_modules(remove_duplicate=False))
    if str(name) in layers:
        return layers[str(name)]
    names = list(layers)[1:]  # the first is the module itself
    shown = str(names[:_MOST_LAYERS_SHOWN])
    if len(names) > _MOST_LAYERS_SHOWN:
        shown += " and more: see named_modules()"
    hint = did_you_mean(str(name), names)
    raise ValueError(f"The module has no layer {name!r}.{hint} Its layers are {shown}.")


def _matrix(output: Nested, n_rows: int, who: str) -> np.ndarray:
    """Flatten each row of an output. `who` names its source in an error."""
    values = main_output(output)
    # For one row, a `squeeze()` may have dropped the row axis.
    if values.is_nested or (n_rows > 1 and values.shape[:1] != (n_rows,)):
        got = "rows of different lengths" if values.is_nested else f"shape {tuple(values.shape)}"
        raise ValueError(
            f"{who} returns {got} for {n_rows} rows. Name a layer with one entry per row on its "
            "first axis, such as one that pools; an nn.Identity() can mark any place in forward."
        )
    dtype = torch.promote_types(values.dtype, torch.float32)
    return to_numpy(values.reshape(n_rows, -1).to(dtype))
