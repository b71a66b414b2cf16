"""One call of `fit`: from parameters and data to a trainer that is ready to run."""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.batches import Batching, cut
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Arrays, Reader, Stream
from netwrap._data.schema import Schema
from netwrap._data.source import Source, as_weights, check_aligned
from netwrap._data.split import hold_out
from netwrap._estimators import building
from netwrap._estimators.checks import check_params, read_inputs
from netwrap._estimators.watching import own_callbacks
from netwrap._exceptions import NonFiniteLossError
from netwrap._inference import ActivationMeter, call
from netwrap._params import with_prefix
from netwrap._tasks.general import Task
from netwrap._training import seeds
from netwrap._training.loop import Trainer
from netwrap._training.model import Model
from netwrap._training.runtime import Runtime
from netwrap._training.step import Stepper
from netwrap._training.validation import Validation, build_scorers
from netwrap._workers import ALONE, Workers

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MIN_EPOCHS = 20  # for max_epochs="auto"
_PROBE_ROWS = 8


@dataclass(frozen=True)
class FitCall:
    """The arguments of `fit`, `partial_fit` or `initialize`."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    sample_weight_val: Any = None
    groups: Any = None
    classes: Any = None
    partial: bool = False
    trains: bool = True


def configure(net: Any) -> tuple[dict[str, Any], Runtime, Reader]:
    """Check the parameters, and settle those that need no data."""
    params = net.get_params()
    check_params(net, params, [*building.declared_components(net), *building.optimizer_names(net)])
    params = net._settle(params)
    runtime = Runtime.resolve(params["device"], params["precision"], params["module"])
    loader = with_prefix(params, "loader")
    return params, runtime, Reader(runtime.dtype, params["allow_nan"], loader, net._generates)


@contextlib.contextmanager
def prepared(net: Any, data: FitCall, *, continued: bool) -> Iterator[Trainer]:
    """Set `net` up for training. If that fails before the first step, `net` is as it was."""
    params, runtime, reader = configure(net)
    workers, stepper = ALONE, _stepper(params)
    if params["distributed"]:
        from netwrap._training.distributed import Group, worker_device

        runtime = dataclasses.replace(runtime, device=worker_device(runtime.device))
        workers = Group(runtime.device)
    before, model = dict(vars(net)), net._model if continued else None
    seed = (
        model.progress.seed if model else workers.from_main(seeds.draw_seed(params["random_state"]))
    )
    try:
        with seeds.preserved_generators(runtime.device), workers.active(), torch.enable_grad():
            seeds.seed_globals(seed, runtime.device)
            if model is None:
                net._forget()
            inputs, weight = read_inputs(net, reader, data.X, model), as_weights(data.sample_weight)
            task = model.task if model else net._new_task(data.classes)
            first, targets = _learn(net, task, inputs, data, weight, model is None)
            source = Source(inputs, task, data.y, weight)
            if source.y is None and targets is not None:
                source.scanned_y = task.encode(targets)
            if model is None:
                seeds.seed_globals(seed, runtime.device)
                schema = Schema.of(inputs, first.X)
                model = building.build_model(net, params, runtime, reader, schema, task, seed)
                net._attach(model)
                probe(net, model, source, first)
                building.add_optimizers(model)
                model.callbacks = building.build_callbacks(params)
            else:
                building.continue_model(net, model, params, runtime, reader)
                if not model.progress.step:  # `initialize` may have seen no rows
                    probe(net, model, source)
            model.is_main = workers.rank == 0
            net._attach(model)
            callbacks = [*model.callbacks.values(), *own_callbacks(net)]
            net._trainer = trainer = Trainer(net, model, callbacks, workers, stepper)
            trainer.continued = model is before.get("_model")
            if data.trains:
                _schedule(trainer, source, data, workers)
            yield trainer
    except BaseException:
        if model is None or not model.progress.step:
            vars(net).clear()
            vars(net).update(before)
        raise
    finally:
        vars(net).pop("_trainer", None)


def fit(net: Any, data: FitCall, *, continued: bool) -> None:
    """Train `net`."""
    with prepared(net, data, continued=continued) as trainer:
        trainer.run()
        check_result(trainer, data)


def initialize(net: Any, X: Any, y: Any) -> None:
    """Build `net` without training it."""
    if X is not None:
        with prepared(net, FitCall(X, y, trains=False), continued=False):
            return
    params, runtime, reader = configure(net)
    task, seed = net._new_task(None), seeds.draw_seed(params["random_state"])
    task.learn(None if y is None else task.read(y), None)
    with seeds.preserved_generators(runtime.device):
        seeds.seed_globals(seed, runtime.device)
        model = building.build_model(net, params, runtime, reader, Schema(None, []), task, seed)
    building.add_optimizers(model)
    model.callbacks = building.build_callbacks(params)
    net._forget()
    net._attach(model)


def check_result(trainer: Trainer, data: FitCall) -> None:
    """Refuse weights that the last step broke, and warn of a model that learned nothing."""
    net, model, source = trainer.net, trainer.model, trainer.source
    if any(
        p.detach().sum().isnan() for module in model.modules.values() for p in module.parameters()
    ):
        raise NonFiniteLossError("The last step made the weights NaN. Lower lr, or scale the data.")
    if data.partial or not net._has_default_loss() or source.all_y is None:
        return
    y = source.all_y
    y = to_numpy(y) if isinstance(y, torch.Tensor) else y
    weight = model.task.class_weights(y) if source.weight is None else to_numpy(source.weight)
    constant = model.task.constant_loss(y, weight)
    if not constant or model.history[-1]["train_loss"] < 0.99 * constant:
        return
    # The epoch's mean lags behind the final weights, so measure those before warning.
    loss = model.history[-1]["train_loss"]
    if not isinstance(source.inputs, Stream):
        loss = net._evaluate(source, {})["loss"]
    if loss >= 0.999 * constant:
        warnings.warn(
            f"The training loss ended at {loss:.4g}, no better than predicting a constant "
            f"({constant:.4g}). Scale the inputs, change lr or raise max_epochs.",
            ConvergenceWarning,
            stacklevel=4,
        )


def _stepper(params: dict[str, Any]) -> type[Stepper]:
    if params["distributed"]:
        from netwrap._training.distributed import DistributedStepper

        if params["compile"]:
            warnings.warn("compile=True has no effect in a distributed fit.", stacklevel=2)
        return DistributedStepper
    if params["compile"]:
        from netwrap._training.compiled import CompiledStepper

        return CompiledStepper
    return Stepper


def _learn(
    net: Any, task: Task, inputs: Any, data: FitCall, weight: np.ndarray | None, is_new: bool
) -> tuple[Any, Any]:
    """Show the task the targets. Return the first rows, and all targets if they are known."""
    size, y, first = net.batch_size, data.y, None
    balanced = isinstance(getattr(net, "class_weight", None), str) and not data.partial
    if y is not None:
        y = task.read(y)
        check_aligned(inputs, y, weight)
    elif not isinstance(inputs, Arrays) and (balanced or (is_new and task.needs_all_targets)):
        y, own = _scan_targets(inputs, task, size, net.max_batches_per_epoch)
        weight = own if weight is None else weight if own is None else weight * own
    if is_new:
        first = _first_rows(inputs, size, scanned=y is not None)
        sample = y if y is not None or first.y is None else task.read(first.y)
        if sample is None and data.trains and net.__sklearn_tags__().target_tags.required:
            raise ValueError(
                f"{type(net).__name__} requires y to be passed, but the target y is None."
            )
        task.learn(sample, weight if y is not None else None)
    task.weigh_classes(getattr(net, "class_weight", None), None if data.partial else y, weight)
    return first, y


def _first_rows(inputs: Any, size: int | None, scanned: bool = False) -> Batch:
    if not isinstance(inputs, Stream):
        return inputs.take(np.arange(min(len(inputs), size or _PROBE_ROWS, _PROBE_ROWS)))
    first = inputs.peek(size)
    if first is None and scanned:
        raise ValueError(
            "The stream can be read only once, and a pass for its targets has used it up. Avoid "
            "that pass: name a classifier's labels in `classes`, or set scale_target=False."
        )
    if first is None:
        raise ValueError("X has no rows: the stream is empty.")
    return first


def _scan_targets(inputs: Any, task: Task, size: int | None, limit: int | None) -> Any:
    """Read a dataset once for its targets and weights; a stream that may be endless, for one epoch."""
    batches: Iterator[Batch]
    if isinstance(inputs, Stream):
        endless = inputs.n_batches(size) is None
        batches = itertools.islice(inputs.scan(size), limit if endless else None)
    else:
        batches = map(inputs.take, cut(np.arange(len(inputs)), size or 128))
    labelled = itertools.takewhile(lambda batch: batch.y is not None, batches)
    parts = [(task.read(b.y), as_weights(b.weight, all_zero_ok=True)) for b in labelled]
    if not parts:
        return None, None
    return tuple(
        None if field[0] is None else np.concatenate(field) for field in zip(*parts, strict=True)
    )


def probe(net: Any, model: Model, source: Source, first: Batch | None = None) -> None:
    """Run a few rows, to settle what the output means, its memory, and lazy modules."""
    first = first or _first_rows(source.inputs, net.batch_size)
    rows = np.arange(first.n_rows)
    batch = source.encode(first) if isinstance(source.inputs, Stream) else source.take(rows)
    batch = model.runtime.place(batch)
    with model.runtime.autocast(), torch.enable_grad():
        # An overridden step may call the module in its own way.
        if type(model.task) is not Task or not net._overrides("compute_loss", "train_step"):
            with ActivationMeter() as meter:
                output = call(net.module_, net._module_input(batch))
            model.task.settle(output, model.loss)
            input_bytes = (source.row_size or 0) * model.runtime.dtype.itemsize
            model.schema.activation_bytes = meter.total // batch.n_rows + input_bytes
        if any(
            nn.parameter.is_lazy(p) for part in model.modules.values() for p in part.parameters()
        ):
            with torch.no_grad():
                net.valid_step(batch)


def _schedule(trainer: Trainer, source: Source, data: FitCall, workers: Workers) -> None:
    """Split the rows, and settle the number of epochs."""
    net, model = trainer.net, trainer.model
    scorers, epochs_done = build_scorers(net.scoring), len(model.history)
    trainer.arguments = vars(data)
    model.history._score_names = [f"valid_{name}" for name in scorers]
    for hook in trainer.hooks.built:  # a resumed fit gets its seed back before it is used
        hook(trainer.ctx)
    needs = ["scoring"] * bool(scorers) + ["validate_every_steps"] * bool(net.validate_every_steps)
    needs += [type(each).__name__ for each in trainer.hooks.callbacks if each.needs_validation]
    source, valid = _split(net, model, source, data, needs)
    if source.weight is not None:
        rows, weight = source.rows(), source.weight
        source = source.subset(rows[weight[rows] > 0])
        one_by_one = net.batch_size == net.accumulate_batches == 1
        if one_by_one and np.ptp(weight[source.rows()]):
            raise ValueError(
                "Weights compare the rows of a batch, so batch_size=1 cannot apply them."
            )
    has_batch_norm = any(
        isinstance(m, _BATCH_NORMS) for p in model.modules.values() for m in p.modules()
    )
    trainer.batching = Batching(
        net.batch_size, net.shuffle, net.max_batches_per_epoch, has_batch_norm
    )
    n_batches = trainer.batching.count(source)
    steps = trainer.steps_per_epoch = n_batches and math.ceil(n_batches / net.accumulate_batches)
    epochs = 1 if data.partial else net.max_epochs
    if epochs == "auto":
        epochs = max(_MIN_EPOCHS, math.ceil(net._min_steps / (steps or net._min_steps)))
    trainer.last_epoch = epochs_done + epochs
    trainer.source = _resident(source, model.runtime)
    if valid is not None:
        was_split = data.X_val is None
        valid = (
            valid.on_columns_of(trainer.source) if was_split else _resident(valid, model.runtime)
        )
        trainer.validation = Validation(model, valid, scorers, workers)


def _split(
    net: Any, model: Model, source: Source, data: FitCall, needs: list[str]
) -> tuple[Source, Source | None]:
    if data.X_val is not None:
        return source, validation_source(net, model, data.X_val, data.y_val, data.sample_weight_val)
    if data.y_val is not None or data.sample_weight_val is not None:
        raise ValueError("y_val or sample_weight_val came without X_val.")
    if net.valid_split is None and needs:
        raise ValueError(f"{needs[0]} needs validation data. Set valid_split, or pass X_val.")
    if net.valid_split is None or (net.valid_split == "auto" and not needs):
        return source, None
    rng = seeds.enter_stream(model.progress.seed, seeds.SPLIT, model.runtime.device)
    how = 0.2 if net.valid_split == "auto" else net.valid_split
    return hold_out(source, how, model.task.strata(source.all_y), data.groups, rng)


def validation_source(net: Any, model: Model, X: Any, y: Any, sample_weight: Any) -> Source:
    """Read rows to measure a fitted model on."""
    inputs = read_inputs(net, model.reader, X, model)
    if y is None and isinstance(inputs, Arrays) and net.__sklearn_tags__().target_tags.required:
        raise ValueError("These rows came without targets: pass y (or y_val beside X_val).")
    return Source(inputs, model.task, y, as_weights(sample_weight))


def _resident(source: Source, runtime: Runtime) -> Source:
    if runtime.device.type != "cuda":
        return source
    return source.resident(runtime.device, torch.cuda.mem_get_info(runtime.device)[0] // 4)
