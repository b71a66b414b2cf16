"""What the table estimators share: fitting, predicting, explaining, saving and exporting."""

import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import is_regressor
from sklearn.utils import InputTags, Tags
from torch import nn

from netwrap._checks.catalog import check_names
from netwrap._data.arguments import check_arguments
from netwrap._data.tables.encoding import Encoded, TableEncoding
from netwrap._ensembles.base import BaseEnsemble
from netwrap._ensembles.ensemble import fit_arguments, seeded_members
from netwrap._ensembles.folds import assign_folds
from netwrap._ensembles.tables.display import summary_html
from netwrap._ensembles.tables.explaining import Explainer, choose_background
from netwrap._ensembles.tables.findings import Findings
from netwrap._ensembles.tables.fit_data import FitData, encode_tables
from netwrap._ensembles.tables.linear_path import WithLinearPath
from netwrap._ensembles.tables.recipe import (
    LEARNING_RATE,
    NET_PARAMS,
    TimeIsUp,
    params_for_tabular_mlp,
)
from netwrap._ensembles.tables.splits import Split, splits_of_cv, splits_of_folds
from netwrap._ensembles.tables.stacked import MOST_ROWS, StackedMembers
from netwrap._ensembles.tables.training import Trained, Training
from netwrap._estimators.base import ROUTED, BaseNet
from netwrap._estimators.portable import TABLE_INPUTS
from netwrap._estimators.signatures import ComponentSpec, RandomState
from netwrap._history.history import History
from netwrap._model.components import Recipe, table_sizes
from netwrap._model.parameters import COUNT, POSITIVE
from netwrap._modules.tabular import TabularMLP
from netwrap._storage import file
from netwrap._storage.legacy import NO_FINDINGS
from netwrap._tasks.classification import Classification
from netwrap._tasks.general import Task
from netwrap._training.unknown_categories import center_unknown_categories
from netwrap._utils.errors import did_you_mean, no_filters_left_behind
from netwrap._utils.params import (
    assign_params,
    collect_params,
    named_parameters,
    stock_defaults,
    with_prefix,
)
from netwrap._utils.types import Nested, Params, State, UserData

Columns = Sequence[str | int] | np.ndarray | None

_RULES = {
    "max_epochs": COUNT.or_one_of("auto"),
    "batch_size": COUNT.or_one_of("auto"),
    "max_time": POSITIVE.or_one_of(None),
}
_TRAINING_SHARE = 0.9  # of `max_time`; the rest is for the held-out rows
_MOST_RESERVE = 0.3  # of `max_time`, that these may get on top
_FIRST_RUN_SHARE = 0.3  # of the time for training, if a run on all rows follows


class BaseTabular(BaseEnsemble):
    """What both table estimators have. Its docstring completes theirs.

    Parameters
    ----------
    module : class or function, optional
        A table module, by default `TabularMLP`. It is built with the ``module__*`` parameters.
    n_members : int, default=8
        The number of nets, and of folds, at most 1,000. The time grows with it.
    cv : splitter or iterable of (train, test), optional
        The members' rows, in place of the folds: there is a member for each split. If the splits
        never train on some rows, as ``TimeSeriesSplit``'s do not, the members train again on all.
    max_epochs : int or "auto", default="auto"
        The most epochs; training stops sooner once the held-out loss gets worse. ``"auto"`` falls
        with the number of rows.
    max_time : float, optional
        Seconds, after which ``fit`` ends with the best weights so far.
    lr : float, optional
        The peak learning rate, by default 0.02.
    batch_size : int or "auto", default="auto"
        ``"auto"`` grows with the number of rows.
    categorical_features : list of str, int or bool, optional
        The columns to treat as categories whatever their type, by name, by position or as a mask.
    text_features : list of str, int or bool, optional
        The columns of free text. By default they are found by their values.
    skip_checks : list of str or "all", optional
        The checks to turn off. Each check's error ends with its name.
    device : str or torch.device, default="auto"
        ``"auto"`` takes CUDA if it is there, and otherwise the CPU.
    random_state : int, RandomState or None, default=None
        Fixes the folds and the members. With ``None``, ``torch.manual_seed`` does.
    verbose : int, default=0
        1 counts the epochs, which needs the ``progress`` extra.
    **kwargs
        The ``module__*`` parameters.

    Attributes
    ----------
    estimators_ : list
        The members. They take what `encode` returns.
    columns_ : list of dict
        For each column its ``"name"``, the ``"kind"`` that it became, a ``"detail"`` such as the
        reason why it is ignored, and the number of ``"missing"`` values.
    history_ : History
        The members' mean losses.
    best_epoch_ : int
        The epoch whose weights the members have.
    oof_prediction_ : ndarray
        Each training row's prediction, or a classifier's probabilities, by the member that held it
        out; NaN if none did. Not set after a fit with ``X_val``.
    held_out_score_ : float
        What `score` gives for those predictions, or for those of ``X_val``.
    linear_share_ : float
        The share of a linear model in the predictions: 0, unless it has clearly helped.
    expected_value_ : float or ndarray
        The prediction to which the contributions of `explain` add.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the absolute contributions.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Set if ``X`` had text column names.
    """

    folds = True

    module: ComponentSpec
    n_members: int
    cv: object
    max_epochs: int | str
    max_time: float | None
    lr: float | None
    batch_size: int | str
    categorical_features: Columns
    text_features: Columns
    skip_checks: Sequence[str] | str | None
    device: str | torch.device
    random_state: RandomState
    verbose: int

    _extra_params: Params = {}
    _encoding: TableEncoding
    _findings: Findings

    __metadata_request__fit = ROUTED

    @no_filters_left_behind()
    def fit(
        self,
        X: UserData,
        y: UserData,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
    ) -> Self:
        """Learn the encoding, and train the members.

        After Ctrl-C the estimator keeps the best weights so far, and the interrupt goes on.

        Parameters
        ----------
        X : pandas, polars or pyarrow table, list of dicts, or array-like
            Numbers, categories, text and dates, with missing values or without.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
        sample_weight : array-like of shape (n_samples,), optional
            Rows of weight 0 are left out.
        X_val, y_val, sample_weight_val : optional
            Rows to hold out in place of the folds. All members then train on all of ``X``.
        groups : array-like of shape (n_samples,), optional
            The folds keep each group together. Pass them if rows repeat a person or a thing.

        Returns
        -------
        self
        """
        start = time.monotonic()
        self._check_parameters()
        check_arguments(X, y)
        given = fit_arguments(
            X.tocsr() if issparse(X) else X,
            y,
            sample_weight=sample_weight,
            groups=groups,
            X_val=X_val,
            y_val=y_val,
            sample_weight_val=sample_weight_val,
        )
        data, task = self._read_data(given)
        nets, splits = self._new_members(data.encoding, data.arguments, raw_X=given["X"])

        trains_again = _leaves_rows_out(splits, data.training_weight)
        first_deadline, deadline = _deadlines(start, self.max_time or math.inf)
        loss = self._loss(task)
        training = Training(
            self._for_members(data),
            data.training_weight,
            loss,
            data.targets.shape[1] if is_regressor(self) else 1,
            self.batch_size,
            self.max_epochs,
            first_deadline if trains_again else deadline,
            self.verbose,
        )
        trained = self._finished(training.run(nets, splits), data)
        held = data.held_out(trained, self._of_member)
        findings, predictions = Findings.of(held, loss)
        if trains_again and (trained.end is None or isinstance(trained.end, TimeIsUp)):
            again = replace(training, deadline=deadline).run_again(nets, trained)
            trained = again if again.end else self._finished(again, data)

        like = self._of_member(trained.members[0], _first_rows(held.inputs, 1))
        predictions = predictions.reshape(-1, *like.shape[1:]).astype(like.dtype)
        oof_prediction = predictions if X_val is None else None
        self._set_members(trained.members, oof_prediction)
        self._encoding = data.encoding
        self._findings = findings
        findings.background = choose_background(held, lambda rows: self._predict(rows)[0])
        if trained.end is not None and not isinstance(trained.end, TimeIsUp):
            raise trained.end
        return self

    def explain(self, X: UserData) -> np.ndarray:
        """Split each prediction into a contribution of each column: its Shapley value.

        A row's contributions and ``expected_value_`` add up to its prediction; for a classifier,
        to its probabilities. They are estimated against up to 64 typical training rows.

        Parameters
        ----------
        X : table, dict, list of dicts or array-like, with the columns of `fit`

        Returns
        -------
        ndarray of shape (n_samples, n_features), or (n_samples, n_features, n_outputs)
            The columns are in the order of ``columns_``. The last axis has a classifier's classes,
            or several targets.
        """
        return self._explainer().contributions(self._encoded(X))

    # Fitted attributes

    @property
    def columns_(self) -> list[dict[str, object]]:
        """What each column has become."""
        return self._fitted_encoding().describe()

    @property
    def history_(self) -> History:
        """The members' mean losses."""
        names = ("train_loss", "valid_loss", "lr")
        epochs = zip(*(net.history_ for net in self._member_nets()), strict=False)
        return History(
            {"epoch": epoch, **{x: float(np.mean([row[x] for row in rows])) for x in names}}
            for epoch, rows in enumerate(epochs, 1)
        )

    @property
    def best_epoch_(self) -> int:
        """The epoch whose weights the members have."""
        return cast(int, self._first_net()._fitted().progress.restored_epoch)

    @property
    def held_out_score_(self) -> float:
        """The accuracy or R² on the held-out rows."""
        return cast(float, self._finding("score"))

    @property
    def linear_share_(self) -> float:
        """The share of the linear model in the predictions."""
        self._member_nets()  # raises unless the estimator is fitted
        return 0.0 if self._findings.linear_path is None else self._findings.linear_path.share

    @property
    def expected_value_(self) -> np.ndarray | float:
        """The prediction to which the contributions of `explain` add."""
        return self._explainer().expected_value()[()]

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's share of the absolute contributions. It is computed on first use."""
        explainer = self._explainer()
        if self._findings.importances is None:
            self._findings.importances = explainer.importances()
        return self._findings.importances.copy()

    @property
    def classes_(self) -> np.ndarray:
        """The sorted labels."""
        return self._first_net().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns of ``X``."""
        return len(self._fitted_encoding().columns)

    def _feature_names(self) -> np.ndarray:
        columns = self._fitted_encoding().columns
        if not all(isinstance(name, str) for name in columns):
            raise AttributeError("X had no column names.")
        return np.array(columns, object)

    # Parameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, with the ``module__*`` ones that are set.

        Parameters
        ----------
        deep : bool, default=True
            Has no effect.

        Returns
        -------
        dict
        """
        return collect_params(self)

    def set_params(self, **params: object) -> Self:
        """Store parameters. They are checked in the next fit.

        Parameters
        ----------
        **params
            Values by parameter name.

        Returns
        -------
        self
        """
        assign_params(self, params)
        return self

    def _check_parameters(self) -> None:
        params = self.get_params()
        named = named_parameters(type(self))
        for name in params:
            if name not in named and not name.startswith("module__"):
                hint = did_you_mean(name, named) or f" For the module's, write 'module__{name}'."
                raise ValueError(f"Unknown parameter {name!r} for {type(self).__name__}.{hint}")
        check_names(self.skip_checks)
        for name, rule in _RULES.items():
            rule.check(name, params[name])
        if not self._module_recipe().asks_for_table:
            raise ValueError(
                "module must be a class or a function that requires `cardinalities`, which it "
                f"gets from the table, as TabularMLP does; got {self.module!r}."
            )

    def _module_recipe(self) -> Recipe:
        module = TabularMLP if self.module is None else self.module
        return Recipe(module, with_prefix(self.get_params(), "module"), "optimizer")

    def _net_params(self) -> Params:
        return {
            **NET_PARAMS,
            "module": TabularMLP if self.module is None else self.module,
            "lr": LEARNING_RATE if self.lr is None else self.lr,
            "device": self.device,
        }

    # The steps of `fit`

    def _read_data(self, given: Mapping[str, UserData]) -> tuple[FitData, Task]:
        """Return the data, and a task that knows `y`."""
        encoding, arguments = encode_tables(given, self.get_params())
        if arguments["y"] is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        net = self._template()
        task = net._new_task(net._configure().params)
        class_weight = getattr(self, "class_weight", None)
        return FitData.read(encoding, arguments, task, class_weight, self._as_matrix), task

    def _new_members(
        self, encoding: TableEncoding, data: State, raw_X: UserData
    ) -> tuple[list[BaseNet], list[Split]]:
        """Return the untrained members, and the rows of each."""
        recipe = self._module_recipe()
        settings = {**table_sizes(recipe.spec, encoding), **recipe.settings}
        params = {f"module__{name}": value for name, value in settings.items()}
        if recipe.spec is TabularMLP:
            params = dict(params_for_tabular_mlp(settings, is_regressor=is_regressor(self)))
        template = self._template().set_params(**params)
        n_rows = len(data["X"][0])
        if "X_val" in data:
            nets, _ = seeded_members(self, template, self.n_members, fewest=1)
            held_out = n_rows + np.arange(len(data["X_val"][0]))
            return nets, [Split(np.arange(n_rows), held_out)] * len(nets)
        if self.cv is None:
            nets, seed = seeded_members(self, template, self.n_members, fewest=2)
            fold = assign_folds(nets[0], data, raw_X, self.n_members, seed)
            return nets, splits_of_folds(fold, self.n_members)

        splits = splits_of_cv(self.cv, template, data, raw_X)
        if self.n_members not in (len(splits), stock_defaults(type(self))["n_members"]):
            raise ValueError(
                f"cv has {len(splits)} splits, and each gets one member. Leave out "
                f"n_members={self.n_members!r}."
            )
        return seeded_members(self, template, len(splits), fewest=1)[0], splits

    def _for_members(self, data: FitData) -> State:
        """Return the arguments of a member's `fit`."""
        return {name: value for name, value in data.arguments.items() if name != "groups"}

    def _finished(self, trained: Trained, data: FitData) -> Trained:
        """Do to the members what comes after the choice of their epoch."""
        for net in trained.members:
            center_unknown_categories(net._fitted(), Encoded(*data.arguments["X"]))
        return trained

    # What the classifier and the regressor do differently

    def _loss(self, task: Task) -> str:
        """Name the loss that the members minimize."""
        raise NotImplementedError

    def _as_matrix(self, task: Task, y: np.ndarray) -> np.ndarray:
        """Return the targets as `_of_member` would predict them, with a flat row for each."""
        raise NotImplementedError

    def _of_member(self, net: BaseNet, rows: Encoded) -> np.ndarray:
        """Return a member's probabilities or targets."""
        raise NotImplementedError

    def _of_outputs(self, nets: Sequence[BaseNet], outputs: torch.Tensor) -> np.ndarray:
        """Turn each member's raw outputs into what `_of_member` gives."""
        raise NotImplementedError

    # Predicting

    def _fitted_encoding(self) -> TableEncoding:
        self._member_nets()  # raises unless the estimator is fitted
        return self._encoding

    def _finding(self, name: str) -> Any:
        self._member_nets()
        value = getattr(self._findings, name)
        if value is None:
            raise AttributeError(
                "This model was stored by a netwrap that kept nothing for intervals, explanations "
                "or a held-out score. It predicts as it did; for those, fit it again."
            )
        return value

    def _encoded(self, X: UserData) -> Encoded:
        for net in self._member_nets():
            net.device = self.device  # as for a net, another device needs no new fit
        return self._encoding.transform(X)

    def _predict(self, rows: Encoded, with_std: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the blended mean, and if asked for the standard deviation between the members."""
        nets = self._member_nets()
        stacked = self._stacked(rows) if len(rows.numbers) <= MOST_ROWS else None
        if stacked is not None:
            each = self._of_outputs(nets, stacked.outputs(*map(torch.from_numpy, rows)))
        elif with_std:
            each = np.stack([self._of_member(net, rows) for net in nets])
        else:  # one at a time, which saves memory
            each = (sum(self._of_member(net, rows) for net in nets) / len(nets))[None]  # type: ignore[index]
        mean = each.mean(0)
        return self._blended(mean, rows), each.std(0) if with_std else mean

    def _blended(self, predictions: np.ndarray, rows: Encoded) -> np.ndarray:
        path = self._findings.linear_path
        return predictions if path is None else path.blend_arrays(predictions, *rows)

    def _stacked(self, rows: Encoded) -> StackedMembers | None:
        modules = [net._ready().components["module"] for net in self._member_nets()]
        stacked = self._findings.stacked
        if stacked is None or not stacked.is_of(modules):
            stacked = StackedMembers(modules, *map(torch.from_numpy, rows))
            self._findings.stacked = stacked
        return stacked if stacked.is_usable else None

    def _explainer(self) -> Explainer:
        def predict(net: BaseNet, rows: Encoded) -> np.ndarray:
            return self._blended(self._of_member(net, rows), rows)

        members = [functools.partial(predict, net) for net in self._member_nets()]
        return Explainer(members, self._encoding, self._finding("background"))

    # Saving and exporting

    def _file_content(self, training_state: bool, frozen: bool) -> State:
        content = super()._file_content(training_state, frozen)
        return content | {"table": self._encoding.state(), "findings": self._findings.state()}

    def _restore(self, content: State, path: str) -> Self:
        with file.reading(path, ValueError):
            encoding = TableEncoding.from_state(content["table"])
            findings = Findings.from_state(content["findings"])
        super()._restore(content, path)
        self._encoding = encoding
        self._findings = findings
        return self

    def _export_module(self, method: str) -> nn.Module:
        path = self._findings.linear_path
        if path is None:
            return super()._export_module(method)
        averaged = self._averaged_method(method)
        task = cast(Classification, self._first_net()._fitted().task)
        positions = None if averaged == method else task.positions
        return WithLinearPath(super()._export_module(averaged), path, positions).eval()

    def _export_inputs(self, X: UserData, one_batch: bool) -> Iterator[Nested]:
        return super()._export_inputs(tuple(self._encoded(X)), one_batch)

    def _export_encodings(self) -> list[TableEncoding]:
        return [self._encoding]

    def _export_metadata(self) -> State:
        metadata = super()._export_metadata()
        if hasattr(self, "feature_names_in_"):
            metadata["feature_names"] = self._encoding.columns
        metadata["inputs"] = TABLE_INPUTS
        metadata["encoding"] = self._encoding.state()
        return metadata

    def _in_full_precision(self) -> Self:
        view = super()._in_full_precision()
        view.device = "cpu"
        return view

    # The protocols of scikit-learn, notebooks and pickle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = InputTags(allow_nan=True, categorical=True, string=True)
        return tags

    def __dir__(self) -> list[str]:
        # scikit-learn's `__dir__` and its display read every attribute, and this one takes seconds.
        names = (name for name in object.__dir__(self) if name != "feature_importances_")
        return [name for name in names if hasattr(self, name)]

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        bundle: dict[str, str] = super()._repr_mimebundle_(**options)
        if "text/html" in bundle and hasattr(self, "estimators_"):
            bundle["text/html"] += summary_html(
                self._headline(), self.columns_, self.history_, self.best_epoch_
            )
        return bundle

    def _headline(self) -> str:
        parts = [f"{len(self.estimators_)} nets"]
        if self.linear_share_:
            parts[0] += f", and a linear model with a share of {self.linear_share_:.0%}"
        if self._findings.score is not None:
            rows = "Out-of-fold" if hasattr(self, "oof_prediction_") else "Validation"
            measure = "accuracy" if hasattr(self, "classes_") else "R²"
            parts.append(f"{rows} {measure}: {self._findings.score:.3f}")
        return ". ".join(parts)

    def __getstate__(self) -> State:
        state = dict(super().__getstate__())
        if "_encoding" in state:  # as plain data, so that a pickle names no private class
            state["_encoding"] = self._encoding.state()
            state["_findings"] = self._findings.state()
        return state

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if "_encoding" in state:
            self._encoding = TableEncoding.from_state(state["_encoding"])
            self._findings = Findings.from_state(state.get("_findings", NO_FINDINGS))


def _deadlines(start: float, max_time: float) -> tuple[float, float]:
    """Return when a first run must end if a second follows, and when all training must."""
    now = time.monotonic()
    # Predicting the held-out rows takes about as long as it took to get here, but for text.
    reserve = min(now - start, _MOST_RESERVE * max_time)
    last = start + _TRAINING_SHARE * max_time - reserve
    return now + _FIRST_RUN_SHARE * (last - now), last


def _first_rows(rows: Encoded, count: int) -> Encoded:
    return Encoded(*(part[:count] for part in rows))


def _leaves_rows_out(splits: Sequence[Split], weight: np.ndarray) -> bool:
    """Tell whether some rows that count are in no member's training set."""
    is_left_out = weight > 0
    for split in splits:
        is_left_out[split.train] = False
    return bool(is_left_out.any())
