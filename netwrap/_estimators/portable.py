"""Saving and exporting: `save`, `load`, `trim`, `to_module`, `encode` and `export`."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO, ClassVar, Protocol, Self, TypeVar, cast

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from netwrap._checks.catalog import refuse
from netwrap._data.sequences import objects
from netwrap._data.tables.encoding import TableEncoding
from netwrap._export import file as export_file
from netwrap._export.predictor import Predictor, is_container
from netwrap._export.raw import RawTable
from netwrap._model.components import build_all
from netwrap._model.config import Config
from netwrap._model.copying import copy_instance
from netwrap._model.half import cast_around_frozen, half_layers
from netwrap._model.inference import Outputs
from netwrap._model.model import Model
from netwrap._model.optimizers import match_parameters
from netwrap._model.seeds import preserved_generators
from netwrap._storage import absent, file, form, limits, plain
from netwrap._tasks.classification import Classification
from netwrap._tasks.distributions import Quantiles
from netwrap._tasks.general import Task
from netwrap._training.callback import build_callbacks
from netwrap._training.loop import Trainer
from netwrap._training.setup import build_without_rows
from netwrap._utils.errors import no_filters_left_behind
from netwrap._utils.nested import concatenate, map_leaves
from netwrap._utils.types import Nested, Params, State, UserData
from netwrap.callbacks import Freeze

TABLE_INPUTS = ["numbers", "categories"]  # the names of an encoded table's two tensors
# `load` refuses a network that is far larger than its file, unless user code builds it. So many
# bytes of frozen weights can always be left out.
_SAFE_FROZEN_BYTES = limits.SLACK / 4
_CPU = torch.device("cpu")


class Net(Protocol):
    """What saving and exporting need from a single net."""

    predict_batch_size: int | str | None
    _model: Model | None
    _trainer: Trainer | None

    def get_params(self, deep: bool = True) -> Params: ...
    def _config(self, params: Params) -> Config: ...
    def _configure(self) -> Config: ...
    def _new_task(self, params: Params) -> Task: ...
    def _check_model(self, model: Model) -> None: ...
    def _fitted(self) -> Model: ...
    def _ready(self) -> Model: ...
    def _on(self, model: Model | None) -> Self: ...
    def _outputs(self, X: UserData, dropout: bool = False) -> Outputs: ...


_NetT = TypeVar("_NetT", bound=Net)


class Portable:
    """The methods that store an estimator, or take it out of scikit-learn.

    They serve nets and ensembles alike. The private methods below are those of a net, which is its
    own only member; an ensemble overrides them, and calls the same functions for each member.
    """

    _exported: ClassVar[tuple[str, ...]] = ("predict", "predict_proba")

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        training_state: bool = True,
        frozen: bool = True,
    ) -> None:
        """Write the fitted estimator to one file, which is replaced only once the new one is whole.

        An ensemble's file holds all members. In a distributed fit, only the main worker writes.

        Parameters
        ----------
        path : str, path-like or binary file object
        training_state : bool, default=True
            Whether to store the state of the optimizers and callbacks. Adam's is twice the size
            of the trained weights. Without it, they start afresh if training goes on.
        frozen : bool, default=True
            Whether to store the frozen weights and buffers that are still as ``module`` gives
            them. Without them, `load` checks that its own module has the same ones.

        Raises
        ------
        ValueError
            If the module has state that the file cannot hold.
        OSError
            If the write fails, or ``path`` is read-only or no regular file.
        """
        if not self._first_net()._fitted().is_main:
            return
        content = self._file_content(training_state, frozen)
        content["estimator"] = plain.for_estimator(self, self._stored_params(), not frozen)
        file.write(content, path, small=not frozen)

    def load(self, path: str | os.PathLike[str] | BinaryIO) -> Self:
        """Take the fitted state from a file that `save` wrote, or for a net from a checkpoint.

        No code from the file runs, so this estimator must describe the same architecture.
        `netwrap.load` builds the estimator too.

        Parameters
        ----------
        path : str, path-like or binary file object

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the file is truncated, damaged, of a newer format, or for another architecture or
            other frozen weights. The estimator is then unchanged.
        """
        return self._restore(file.read(path), file.name_of(path))

    def trim(self) -> Self:
        """Drop the optimizers, callbacks and gradients of the fit, as for a small pickle.

        Predictions and the history stay. If training goes on, the others start afresh.

        Returns
        -------
        self
        """
        for net in self._member_nets():
            _drop_training_state(net)
        return self

    def to_module(self, method: str = "predict") -> nn.Module:
        """Return a differentiable module that computes a method, from the tensors of `encode`.

        Parameters
        ----------
        method : {"predict", "predict_proba", "predict_quantiles"}, default="predict"
            A classifier's ``"predict"`` gives positions in ``classes_``. A GAN has ``"sample"``,
            which takes the noise.

        Returns
        -------
        torch.nn.Module
            A copy in eval mode, on the CPU and without mixed precision, with the softmax or the
            target's scale inside. It takes the arguments that the net's own module takes.

        Raises
        ------
        ValueError
            If a subclass overrides the method, since the module would leave that code out.
        """
        self._check_exportable(method)
        self._check_overrides(method)
        return self._export_module(method)

    def encode(self, X: UserData) -> Nested:
        """Return what the module gets for ``X``: all rows as one batch, collated and cast.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        tensor, tuple or dict
            On the CPU: one argument, positional arguments or keyword arguments. A raw table gives
            ``(numbers, categories)``.
        """
        has_own_batches = isinstance(X, DataLoader | IterableDataset)
        batches = list(self._export_inputs(X, one_batch=not has_own_batches))
        if len(batches) == 1:
            return batches[0]
        try:
            return concatenate(batches)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"The batches of X cannot be joined ({error}). Pass a Dataset, or a DataLoader "
                "whose one batch has all rows."
            ) from error

    @no_filters_left_behind()
    def export(
        self,
        path: str | os.PathLike[str],
        X: UserData,
        method: str = "predict",
        *,
        raw: bool = False,
    ) -> None:
        """Write `to_module` to one file that takes any number of rows, and runs without netwrap.

        The file is checked against the estimator first. Its metadata has, as JSON under
        ``"netwrap"``, the method, the classes and the names of the inputs and outputs.

        Parameters
        ----------
        path : str or path-like
            Ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
            An example. One row is enough; more rows make the check stricter.
        method : str, default="predict"
            As for `to_module`.
        raw : bool, default=False
            For a table: put its encoding in the ONNX file, which then has an input for each column,
            named as the column. That takes strings where ``X`` has text, and else doubles. Free
            text is refused.

        Raises
        ------
        ValueError
            If the module cannot be exported, or the file's results differ. ``path`` is then left
            as it was.
        """
        self._check_exportable(method)
        target = export_file.destination(path)
        first = self._first_net()

        def as_in_the_file(table: UserData) -> Nested:
            return _as_a_file_gives(
                reference._expected(method, table), first._fitted().task, method
            )

        raw_table = None
        if raw:
            raw_table = RawTable(
                self._export_encodings(), self._has_member_axis(), X, as_in_the_file
            )
            raw_table.check(target.suffix)
        with preserved_generators(_CPU):  # a loader draws from them
            _dry_run_if_needed(first, X)
            reference = self._in_full_precision()
            expected = as_in_the_file(X)
            batches = list(self._export_inputs(X, one_batch=False))
        metadata = {"method": method, **self._export_metadata()}
        module = reference._export_module(method)
        export_file.export(target, module, batches, expected, metadata, raw_table)

    def _check_exportable(self, method: str) -> None:
        offered = [name for name in self._exported if hasattr(self, name)]
        if isinstance(self._first_net()._fitted().task, Quantiles):
            offered.append("predict_quantiles")
        if method not in offered:
            raise ValueError(
                f"method must be one of {offered} for this {type(self).__name__}, got {method!r}."
            )

    def _expected(self, method: str, X: UserData) -> Nested:
        """Return the results that an exported file is checked against."""
        return getattr(self, method)(X)

    # What an ensemble overrides

    def _member_nets(self) -> Sequence[Net]:
        return [self._first_net()]

    def _first_net(self) -> Net:
        """Return the member that stands for all in what they share, such as the task."""
        return cast(Net, self)

    def _stored_params(self) -> Params:
        """Return the parameters that a file describes the estimator by."""
        return params_of_fit(self._first_net())

    def _file_content(self, training_state: bool, frozen: bool) -> State:
        """Return the fitted state, as entries of a file."""
        return describe_net(self._first_net(), training_state, frozen)

    def _restore(self, content: State, path: str) -> Self:
        """Take the fitted state from a file's entries. A failure must change nothing."""
        restore_net(self._first_net(), content, path)
        return self

    def _check_overrides(self, method: str) -> None:
        """Refuse user code on the way to `method`. `export` finds it by comparing results."""
        refuse_override(self, method, self._first_net().get_params())

    def _export_module(self, method: str) -> nn.Module:
        return predictor_of(self._first_net(), method)

    def _export_inputs(self, X: UserData, one_batch: bool) -> Iterator[Nested]:
        """Yield the module's input for each batch that `predict` would run, or for all rows."""
        return _module_inputs(self._first_net(), X, one_batch)

    def _export_encodings(self) -> list[TableEncoding]:
        """Return the encoding of raw tables, if there is one."""
        table = self._first_net()._fitted().reader.table
        return [] if table is None else [table]

    def _has_member_axis(self) -> bool:
        """Tell whether each member has its own encoding, and its own slice of the inputs."""
        return False

    def _export_metadata(self) -> State:
        return _metadata(self._first_net()._fitted())

    def _in_full_precision(self) -> Self:
        """Return a view that predicts as a file does: on the CPU, without mixed precision."""
        return cast(Self, _full_precision_view(self._first_net()))


# Saving and loading one net


def describe_net(net: Net, training_state: bool, frozen: bool) -> State:
    """Return the entries that a file holds of a net, apart from its parameters."""
    model = net._fitted()
    params = net.get_params()
    if any("optimizer" in name or name == "param_groups" for name in _absent_names(params)):
        training_state = False  # it is the state of a stand-in optimizer
    if not frozen:
        state = form.describe(model, params, training_state, _frozen_by_callbacks(model))
        if state.get("frozen_bytes", 0) <= _SAFE_FROZEN_BYTES or _has_user_code(model.config):
            return state
    return form.describe(model, params, training_state, None)


def params_of_fit(net: Net) -> Params:
    """Return a net's parameters; those that made the components, as they were in the fit."""
    params = dict(net.get_params())
    fitted = net._fitted().config
    # What an earlier file lacked stays absent, although the model was built with a stand-in.
    # So the stand-ins take part in the comparison only.
    absent_owners = {_owner(name) for name in _absent_names(params)}
    comparable = {name: x for name, x in params.items() if _owner(name) not in absent_owners}
    comparable |= {name: x for name, x in fitted.params.items() if name in absent_owners}
    for name in ("precision", *net._config(comparable).refused_changes(fitted)):
        params.pop(name, None)
        if name in fitted.params:
            params[name] = fitted.params[name]
    return params


def restore_net(net: Net, content: State, path: str) -> None:
    """Build a net's model, and fill it from what `describe_net` returned."""
    state = form.checked(content, path)
    config = net._configure()
    task = form.stored_task(state, net._new_task(config.params))
    with file.reading(path):
        schema = form.read_data(state, task, config, path)
        progress = form.read_progress(state)
        n_tensors = sum(map(len, state["components"].values()))
        schema.in_features(flattened=True)  # fails here if a table's encoding is damaged

    def build_and_fill() -> Model:
        model = build_without_rows(config, copy.copy(task), schema, progress)
        net._check_model(model)
        form.restore(model, state, path)
        return model

    n_bytes = state["n_bytes"]
    if _has_user_code(config):  # only that can bring the weights that the file has left out
        n_bytes += state.get("frozen_bytes", 0)
    model = limits.within(
        n_bytes, n_tensors, build_and_fill, lambda: build_all(config.recipes, schema, task)
    )
    if model is None:
        raise form.mismatch(
            path, f"the network is far larger than the {n_bytes:,} bytes that it holds"
        )
    net._model = model


def _drop_training_state(net: Net) -> None:
    model = net._fitted()
    if net._trainer is not None:
        raise RuntimeError("A net cannot be trimmed during its fit.")
    model.optimizers = {}
    model.callbacks = {}
    for module in model.modules.values():
        module.zero_grad()


def _absent_names(params: Params) -> list[str]:
    """Name the parameters that `netwrap.load` found neither in a file nor in its arguments."""
    return [name for name, value in params.items() if absent.find(value)]


def _owner(name: str) -> str:
    """Return "optimizer" for "optimizer__lr", and for "optimizer" itself."""
    return name.partition("__")[0]


def _has_user_code(config: Config) -> bool:
    specs = {name: recipe.spec for name, recipe in config.recipes.items()}
    return bool(plain.for_file(specs)["missing"])


def _frozen_by_callbacks(model: Model) -> set[nn.Parameter]:
    """Find what `Freeze` froze, which requires gradients again after the fit."""
    callbacks = model.callbacks or build_callbacks(model.config.params)
    frozen: set[nn.Parameter] = set()
    for callback in callbacks.values():
        if not isinstance(callback, Freeze):
            continue
        patterns = [callback.patterns] if isinstance(callback.patterns, str) else callback.patterns
        for pattern in patterns:
            frozen.update(match_parameters(model.modules, pattern))
    return frozen


# Exporting one net


def refuse_override(estimator: object, method: str, params: Params) -> None:
    """Refuse a `method` that a subclass defines, unless `params` skip this check."""
    defined_in = getattr(getattr(estimator, method), "__module__", "")
    if defined_in.partition(".")[0] != "netwrap":
        refuse(
            params,
            "overridden_method",
            f"to_module would leave out {type(estimator).__name__}'s own {method}, and could give "
            "other results. Move what it changes into the module, or apply it to the output "
            "of to_module yourself.",
        )


def predictor_of(net: Net, method: str) -> Predictor:
    """Return a copy of a net's module that ends in what `method` makes of its output."""
    model = net._fitted()
    if not model.task.knows_output:
        raise ValueError(
            "The net has seen no rows, so it does not know what its module's output "
            "means. Call predict once, or pass X to initialize."
        )
    return Predictor(model, method)


class _EchoInput(nn.Module):
    """Returns its arguments, so that `encode` prepares them by the same code as `predict`."""

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
        if kwargs:
            return kwargs
        if len(args) == 1 and not is_container(args[0]):
            return args[0]
        return args


def _module_inputs(net: Net, X: UserData, one_batch: bool) -> Iterator[Nested]:
    _dry_run_if_needed(net, X)
    echo = _view_with_module(net, _EchoInput().eval())
    if one_batch:
        echo.predict_batch_size = None
    return (inputs for inputs, _ in echo._outputs(X).chunks)


def _dry_run_if_needed(net: Net, X: UserData) -> None:
    """Show rows to a module that has seen none, to find its casts and what its output means."""
    model = net._fitted()
    if not (model.schema.is_probed and model.task.knows_output):
        net._outputs(X)


def _full_precision_view(net: _NetT) -> _NetT:
    module = copy_instance(net._fitted().components["module"], to_cpu=True).cpu()
    if half_layers([module]):  # onnxruntime has few kernels for half precision
        module = copy_instance(module)  # the first copy shares the tensors on the CPU
        cast_around_frozen(module, torch.float32, keeps_half=False)
    return _view_with_module(net, module)


def _view_with_module(net: _NetT, module: nn.Module) -> _NetT:
    """Return a shallow copy of a net that runs `module`, on the CPU and without mixed precision."""
    model = net._ready().view()
    model.components["module"] = module
    model.schema = replace(model.schema, is_probed=True)
    model.runtime = replace(model.runtime, device=_CPU, mixed_dtype=None)
    return net._on(model)


def _as_a_file_gives(results: Nested, task: Task, method: str) -> Nested:
    """Turn a classifier's labels into positions in its classes, and uneven rows into one array."""
    if not isinstance(task, Classification):
        return results
    if method == "predict" and not task.multilabel:
        results = map_leaves(task.classes.searchsorted, results)
    return objects(results) if isinstance(results, list) else results


def _metadata(model: Model) -> State:
    metadata: State = {}
    feature_names = model.features.known.get("feature_names_in_")
    if feature_names is not None:
        metadata["feature_names"] = feature_names.tolist()
    if isinstance(model.task, Classification):
        classes = model.task.classes
        if classes.dtype.kind in "mM":  # `tolist` would turn dates into whole numbers
            classes = classes.astype(str)
        metadata["classes"] = classes.tolist()
    if isinstance(model.task, Quantiles):
        metadata["quantiles"] = model.task.quantiles
    if model.schema.table:
        metadata["inputs"] = TABLE_INPUTS
        metadata["encoding"] = model.schema.table
    return metadata
