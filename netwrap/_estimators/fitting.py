"""One call of `fit`: from parameters and data to a trainer that is ready to run."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from netwrap._data.batches import Batching
from netwrap._data.inputs import Arrays, Reader
from netwrap._data.magnitude import warn_of_other_scale
from netwrap._data.schema import Schema
from netwrap._data.source import Source, as_weights
from netwrap._data.split import hold_out
from netwrap._estimators import building
from netwrap._estimators.checks import check_params, read_inputs
from netwrap._estimators.diagnosis import (
    check_batching,
    check_result,
    check_target_scale,
    check_weights,
)
from netwrap._estimators.probing import learn_targets, probe
from netwrap._estimators.watching import own_callbacks
from netwrap._model import seeds
from netwrap._model.model import Model
from netwrap._model.runtime import Runtime
from netwrap._model.validation import Validation, build_scorers
from netwrap._training.step import Stepper
from netwrap._training.trainer import Trainer
from netwrap._utils.errors import warn
from netwrap._utils.params import with_prefix
from netwrap._utils.workers import ALONE, Workers

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MIN_EPOCHS = 20  # for max_epochs="auto"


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
            first, targets = learn_targets(net, task, inputs, data, weight, model is None)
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
        model = building.build_model(net, params, runtime, reader, Schema(None, {}), task, seed)
    building.add_optimizers(model)
    model.callbacks = building.build_callbacks(params)
    net._forget()
    net._attach(model)


def _stepper(params: dict[str, Any]) -> type[Stepper]:
    if params["distributed"]:
        from netwrap._training.distributed import DistributedStepper

        if params["compile"]:
            warn("compile=True has no effect in a distributed fit.")
        return DistributedStepper
    if params["compile"]:
        from netwrap._training.compiled import CompiledStepper

        return CompiledStepper
    return Stepper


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
        check_weights(
            weight[source.rows()], net.batch_size and net.batch_size * net.accumulate_batches
        )
    if trainer.continued:
        check_target_scale(source)
    has_batch_norm = any(
        isinstance(m, _BATCH_NORMS) for p in model.modules.values() for m in p.modules()
    )
    trainer.batching = Batching(
        net.batch_size, net.shuffle, net.max_batches_per_epoch, has_batch_norm
    )
    check_batching(net, source, trainer.batching)
    trainer.train_on(_resident(source, model.runtime))
    steps = trainer.steps_per_epoch
    epochs = 1 if data.partial else net.max_epochs
    if epochs == "auto":
        epochs = max(_MIN_EPOCHS, math.ceil(net._min_steps / (steps or net._min_steps)))
    trainer.last_epoch = epochs_done + epochs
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
        valid = validation_source(net, model, data.X_val, data.y_val, data.sample_weight_val)
        advice = "a Pipeline does that only with transform_input=['X_val'] and metadata routing"
        warn_of_other_scale(source, valid, "X_val", advice)
        return source, valid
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
