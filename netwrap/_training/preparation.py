"""One call of `fit`: from a config and data to a trainer that is ready to run."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.casts import warn_of_merged_integers
from netwrap._data.magnitude import warn_of_other_scale, warn_of_other_targets
from netwrap._data.schema import Schema
from netwrap._data.source import Source
from netwrap._data.split import hold_out
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.inference import with_gradients_if_needed
from netwrap._model.model import Model
from netwrap._model.modes import EvalMode
from netwrap._model.parts import Progress, reader_for
from netwrap._model.position_scores import validation_for
from netwrap._model.runtime import Runtime
from netwrap._model.trials import preserved_attributes
from netwrap._model.validation import build_scorers
from netwrap._tasks.general import Task
from netwrap._training import diagnosis
from netwrap._training.building import explaining_items, new_model
from netwrap._training.callback import Callback
from netwrap._training.callback_list import build_callbacks
from netwrap._training.leaks import warn_of_leaks
from netwrap._training.own_loss import (
    check_masked_labels,
    check_own_loss,
    check_scaled_targets,
    check_weighted_loss,
    compare_with_module_loss,
    suggesting_module_loss,
)
from netwrap._training.own_module import check_own_module
from netwrap._training.state import FitCall, FitState, Host
from netwrap._training.step import Stepper
from netwrap._training.tables import encoded_for_training
from netwrap._training.targets import learn_from_training_rows, learn_targets
from netwrap._training.trainer import Trainer
from netwrap._utils.errors import warn
from netwrap._utils.workers import ALONE

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MIN_EPOCHS = 20  # for max_epochs="auto"


@contextlib.contextmanager
def opened(
    config: Config, task: Task, data: FitCall, host: Host, earlier: Model | None
) -> Iterator[tuple[Trainer, Batch | None]]:
    """Read the data, and build a model or continue an `earlier` one, under the fit's seed.

    No step has run yet: the trainer goes to `prepare` next, with the first rows.
    """
    runtime, workers = Runtime.resolve(config), ALONE
    if config.distributed:
        from netwrap._training.distributed import Group, worker_device

        runtime = dataclasses.replace(runtime, device=worker_device(runtime.device))
        workers = Group(runtime.device)
    seed = earlier.progress.seed if earlier else seeds.draw_seed(config.random_state)
    seed = seed if earlier else workers.from_main(seed)
    with seeds.preserved_generators(runtime.device), workers.active(), torch.enable_grad():
        seeds.seed_globals(seed, runtime.device)
        if earlier is None:
            model, source, first = new_model(config, runtime, task, data, seed)
        else:
            reader = reader_for(config, runtime, task, earlier.reader.table)
            model, inputs = earlier, earlier.read(data.X, reader)
            source, first = learn_targets(config, model.task, inputs, data, is_new=False)
            callbacks = build_callbacks(config.params, model)
            model.continue_with(config, runtime)
            model.callbacks = callbacks
        model.is_main = workers.rank == 0
        fit = FitState(model, host, data, workers)
        fit.source, fit.continued = source, earlier is not None
        fit.whole, fit.first = source, first
        try:
            yield Trainer(fit), first
        finally:
            for rows in (fit.source, fit.validation.source) if fit.validation else (fit.source,):
                rows.close()


def prepare(trainer: Trainer, first: Batch | None, more_callbacks: Sequence[Callback]) -> None:
    """Try the steps on a few rows, complete the model, and split the rows."""
    fit, model = trainer.fit, trainer.fit.model
    if not (model.progress.step and model.schema.is_probed):
        in_eval_mode = EvalMode(model.modules.values(), model.lock)
        with in_eval_mode, explaining_items(fit.source.inputs, model.config):
            _probe(fit, first)
    if not fit.continued:
        model.add_optimizers()
        model.callbacks = build_callbacks(model.config.params)
    trainer.attach([*model.callbacks.values(), *more_callbacks], _stepper(model.config))
    if fit.data.trains:
        _schedule(trainer)


def build_without_rows(config: Config, task: Task, schema: Schema, progress: Progress) -> Model:
    """Build a model and its callbacks from what is already known of the data."""
    runtime, seed = Runtime.resolve(config), progress.seed
    with seeds.preserved_generators(runtime.device):
        seeds.seed_globals(seed, runtime.device)
        model = Model.build(config, runtime, task, schema, seed)
    model.callbacks = build_callbacks(config.params)
    return model


def _probe(fit: FitState, first: Batch | None) -> None:
    model, steps = fit.model, fit.host.steps
    step = steps.compute_loss if model.config.overrides("compute_loss") else None
    step = step if model.task.kind == "general" else None
    with preserved_attributes(steps), suggesting_module_loss(model):
        batch, output = model.inspect(fit.source, first, step, steps.get_loss)
    if first is not None:
        warn_of_merged_integers(fit.source.inputs, first.X, model.runtime.casts)
    with model.runtime.autocast():
        check_own_module(model, output, batch)
        check_own_loss(steps, model, output, batch)
        check_weighted_loss(model, output, batch)
        check_scaled_targets(steps, model, output, batch)
        compare_with_module_loss(model, output, batch)
        check_masked_labels(model, batch)
        parameters = (p for part in model.modules.values() for p in part.parameters())
        if any(map(nn.parameter.is_lazy, parameters)):
            with torch.no_grad():
                with_gradients_if_needed(steps.valid_step, batch)
        if check := getattr(model.components.get("distance"), "_check_critic", None):
            check(model.components["critic"], batch.y)


def _stepper(config: Config) -> type[Stepper]:
    if config.compile:
        try:
            from netwrap._training.compiled import CompiledStepper, CompiledWorkerStepper

            return CompiledWorkerStepper if config.distributed else CompiledStepper
        except (ImportError, AttributeError) as error:  # it rests on private parts of torch
            warn(f"compile=True has no effect with this version of torch: {error}.")
    if config.distributed:
        from netwrap._training.distributed import DistributedStepper

        return DistributedStepper
    with contextlib.suppress(ImportError, AttributeError):
        from netwrap._training.compiled import ReplayingStepper

        return ReplayingStepper
    return Stepper


def _schedule(trainer: Trainer) -> None:
    """Split the rows, and resolve the number of epochs."""
    fit, model, config = trainer.fit, trainer.fit.model, trainer.fit.model.config
    scorers, epochs_done = build_scorers(config.scoring), len(model.history)
    model.history._score_names = [f"valid_{name}" for name in scorers]
    for hook in trainer.hooks.fit_setup:  # a resumed fit gets its seed back before it is used
        hook()
    needs = ["scoring"] * bool(scorers)
    needs += ["validate_every_steps"] * bool(config.validate_every_steps)
    needs += [type(each).__name__ for each in trainer.hooks.callbacks if each.needs_validation]
    source, valid = _split(model, fit.source, fit.data, needs)
    learn_from_training_rows(fit, source, valid, resumed=len(model.history) > epochs_done)
    if source.weight is not None:
        rows, weight = source.rows(), source.weight
        source = source.subset(rows[weight[rows] > 0])
        diagnosis.check_weights(weight[source.rows()], config)
    if fit.continued:
        diagnosis.check_target_scale(source)
    elif model.reader.table and len(source.rows()) < source.n_all():
        source = encoded_for_training(model, source)
        valid = valid if fit.data.X_val is None else _split(model, source, fit.data, needs)[1]
    layers = (layer for module in model.modules.values() for layer in module.modules())
    has_norm = any(isinstance(layer, _BATCH_NORMS) for layer in layers)
    fit.batching = Batching(
        config.batch_size, config.shuffle, config.max_batches_per_epoch, has_norm
    )
    diagnosis.check_batching(source, fit.batching, config)
    fit.own_rows = _resident(source, model.runtime)
    fit.train_on(fit.own_rows)
    epochs = 1 if fit.data.partial else config.max_epochs
    if isinstance(epochs, str):
        steps = fit.steps_per_epoch or config.min_steps
        epochs = max(_MIN_EPOCHS, math.ceil(config.min_steps / steps))
    fit.last_epoch = epochs_done + epochs
    if valid is not None:
        was_split = fit.data.X_val is None
        valid = valid.on_columns_of(fit.source) if was_split else _resident(valid, model.runtime)
        fit.validation = validation_for(model.task, valid, scorers, fit.workers)


def _split(
    model: Model, source: Source, data: FitCall, needs: list[str]
) -> tuple[Source, Source | None]:
    if data.X_val is not None:
        advice = "a Pipeline does that only with transform_input=['X_val'] and metadata routing"
        try:
            inputs = model.read(data.X_val)
        except ValueError as error:
            raise ValueError(
                f"X_val cannot be read as X was: {error}\nTransform X_val as X is: {advice}."
            ) from error
        valid = model.source(inputs, data.y_val, data.sample_weight_val)
        warn_of_other_scale(source, valid, "X_val", advice)
        warn_of_other_targets(source, valid)
        return source, valid
    if data.y_val is not None or data.sample_weight_val is not None:
        raise ValueError("y_val or sample_weight_val came without X_val.")
    how = model.config.valid_split
    if how is None and needs:
        raise ValueError(f"{needs[0]} needs validation data. Set valid_split, or pass X_val.")
    if how is None or (how == "auto" and not needs):
        return source, None
    rng = seeds.enter_stream(model.progress.seed, seeds.SPLIT, model.runtime.device)
    strata = model.task.strata(source.all_y)
    warn_of_leaks(model, source, data, strata)
    return hold_out(source, 0.2 if how == "auto" else how, strata, data.groups, rng)


def _resident(source: Source, runtime: Runtime) -> Source:
    if runtime.device.type != "cuda":
        return source
    return source.resident(runtime.device, torch.cuda.mem_get_info(runtime.device)[0] // 4)
