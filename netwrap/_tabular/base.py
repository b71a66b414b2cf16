"""What the table estimators share: one encoding, the recipe, and an ensemble of folds."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import InputTags, Tags

from netwrap._data.source import as_weights
from netwrap._data.tables.encoding import TableEncoding
from netwrap._ensembles.ensemble import BaseEnsemble
from netwrap._estimators.base import BaseNet
from netwrap._modules.tabular import TabularMLP
from netwrap._storage import entries
from netwrap._storage.form import State
from netwrap._tabular.training import Course, Jury, Record
from netwrap._utils.errors import ignoring_warnings, import_extra
from netwrap._utils.filters import no_filters_left_behind


def plan(weight: np.ndarray) -> tuple[int, int]:
    """Return the batch size and the most epochs, for the weights of a member's training rows."""
    n_rows = len(weight)
    size = np.clip(3 * math.sqrt(n_rows), np.clip(n_rows / 6, 8, 128), 1024)
    # Steps are steady only if each batch has some of the heavy rows.
    size = max(size, 8 * np.mean(np.square(weight / weight.mean())))
    per_epoch = max(round(n_rows / size), 1)
    epochs, fewest_steps = np.clip(6000 / math.sqrt(n_rows), 10, 75), np.clip(n_rows, 300, 700)
    return n_rows // per_epoch, round(max(epochs, fewest_steps / per_epoch))


class BaseTabular(BaseEnsemble):
    """The members get the encoded table, so that it is read and held once."""

    folds = True

    max_epochs: int | str
    categorical_features: Any
    device: str | torch.device
    verbose: int

    _encoding: TableEncoding

    def _recipe(self) -> dict[str, Any]:
        return {
            "module": TabularMLP,
            "optimizer": torch.optim.AdamW,
            "lr": 0.02,
            "optimizer__betas": (0.9, 0.95),
            "optimizer__eps": 3e-3,  # weights with faint gradients, mostly noise, move slowly
            "optimizer__weight_decay": 0.04,
            "loader__drop_last": True,  # all steps of all members then have one shape
            "max_epochs": self.max_epochs,
            "device": self.device,
        }

    @no_filters_left_behind()
    def fit(  # type: ignore[override]
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None
    ) -> Self:
        """Learn the encoding, and train the members.

        Parameters
        ----------
        X : pandas, polars or pyarrow table, or array-like of shape (n_samples, n_features)
            Numbers, categories, text and dates, with gaps or without.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
            Rows of weight 0 are left out.
        groups : array-like of shape (n_samples,), optional
            The folds keep each group together. Pass them if rows repeat a person or a thing.

        Returns
        -------
        self
        """
        weight, X = as_weights(sample_weight), X.tocsr() if issparse(X) else X
        encoding = TableEncoding.learn(X, self.categorical_features)
        encoded = encoding.transform(X)
        if weight is not None and len(weight) == len(encoded[0]) and not weight.all():
            encoding = TableEncoding.learn(X, rows=np.flatnonzero(weight), like=encoding)
            encoded = encoding.transform(X)
        twin = copy.copy(self)  # a fit that fails leaves the estimator as it was
        twin._encoding = encoding
        given = {"sample_weight": sample_weight, "groups": groups}
        twin._fit(encoded, y, {k: v for k, v in given.items() if v is not None}, X)
        self.__dict__.update(vars(twin))
        return self

    def _train(self, nets: Iterable[BaseNet], data: Mapping[str, Any]) -> list[BaseNet]:
        members: list[Any] = list(nets)
        weight = self._row_weights(data)
        own = (weight[(net.valid_split.test_fold < 0) & (weight > 0)] for net in members)
        fewest = min(own, key=len)
        batch_size, epochs = plan(fewest if len(fewest) else np.ones(1))
        epochs = epochs if self.max_epochs == "auto" else int(self.max_epochs)
        # A member that stops early, as it should on noise, would advise on lr and scaling.
        quiet = ignoring_warnings(ConvergenceWarning)
        with self._progress(len(members) * epochs) as advance, quiet:
            jury = Jury(advance)
            for net in members:
                net.set_params(
                    module__in_features=self._encoding.in_features,
                    module__cardinalities=self._encoding.cardinalities,
                    batch_size=batch_size,
                    max_epochs=epochs,
                    callbacks=[Course(jury)],
                )
            members = super()._train(members, data)
        number, factor = jury.verdict(len(fewest))
        return [_finish(net, jury.records[net.random_state], number, factor) for net in members]

    def _row_weights(self, data: Mapping[str, Any]) -> np.ndarray:
        weight = as_weights(data.get("sample_weight"))
        return np.ones(len(data["X"][0])) if weight is None else weight

    @contextlib.contextmanager
    def _progress(self, total: int) -> Iterator[Any]:
        if not self.verbose:
            yield lambda: None
            return
        with import_extra("tqdm", "progress").tqdm(total=total, unit="epoch") as bar:
            yield bar.update
            bar.total = bar.n  # the members may stop early

    def _encoded(self, X: Any) -> Any:
        for net in self._members():
            net.device = self.device  # as for a net, another device needs no new fit
        return self._encoding.transform(X)

    @property
    def best_epoch_(self) -> int:
        """The epoch whose weights the members have."""
        return int(self._members()[0]._fitted().progress.restored_epoch)

    @property
    def n_features_in_(self) -> int:
        """The number of columns of ``X``."""
        self._members()
        return len(self._encoding.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns of ``X``."""
        self._members()
        if not all(isinstance(name, str) for name in self._encoding.columns):
            raise AttributeError("X had no column names.")
        return np.array(self._encoding.columns, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = InputTags(allow_nan=True, categorical=True, string=True)
        return tags

    def _inputs(self, X: Any, whole: bool = False) -> Iterator[Any]:
        return super()._inputs(self._encoded(X), whole)

    def _metadata(self) -> dict[str, Any]:
        names = (
            {"feature_names": self._encoding.columns} if hasattr(self, "feature_names_in_") else {}
        )
        table = {"inputs": ["numbers", "categories"], "encoding": self._encoding.state()}
        return super()._metadata() | names | table

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())  # a pickle names no private class, which could move
        return state | ({"_encoding": self._encoding.state()} if "_encoding" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_encoding" in state:
            self._encoding = TableEncoding.from_state(state["_encoding"])

    def _own_state(self) -> State:
        return {"table": self._encoding.state()}

    def _restore(self, content: State, path: str) -> Self:
        with entries.reading(path, ValueError):
            encoding = TableEncoding.from_state(content["table"])
        super()._restore(content, path)
        self._encoding = encoding
        return self


def _finish(net: BaseNet, record: Record, number: int, factor: float) -> BaseNet:
    """Give a member the weights of one candidate, with its output multiplied by `factor`."""
    with torch.no_grad():
        for own, kept in zip(net.module_.parameters(), record.weights[number], strict=True):
            own.copy_(kept)
        for own in cast(TabularMLP, net.module_).layers[-1].parameters():
            own.mul_(factor)
    net._fitted().progress.restored_epoch = record.epochs[number]
    # The jury holds every candidate's weights, and a fold is as long as the table.
    net._fitted().config = net.set_params(callbacks=None, valid_split="auto")._configure()
    return net.trim()
