"""One call of `fit`: from a config and data to a trainer that is ready to run."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from netwrap._checks.catalog import examine
from netwrap._checks.collate import sorted_rows
from netwrap._checks.dry_run import DryRun
from netwrap._checks.leaks import kinship_of
from netwrap._checks.names import refuse
from netwrap._checks.pipelines import check_transformed, check_transformed_targets
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.inputs import Stream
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
from netwrap._model.validation import Scorers, build_scorers
from netwrap._tasks.general import Task
from netwrap._tasks.regression import Regression
from netwrap._training import diagnosis
from netwrap._training.building import explaining_items, new_model
from netwrap._training.calibration import share_to_calibrate, wants_held_out_rows
from netwrap._training.callback import Callback, overrides
from netwrap._training.callback_list import build_callbacks, named_callbacks
from netwrap._training.state import FitCall, FitState, Host
from netwrap._training.step import Stepper
from netwrap._training.tables import encoded_for_training
from netwrap._training.targets import learn_from_training_rows, learn_targets, widen_scale
from netwrap._training.trainer import Trainer
from netwrap._training.weights import mean_training_weight
from netwrap._utils.errors import warn
from netwrap._utils.exports import is_own
from netwrap._utils.workers import ALONE

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MIN_EPOCHS = 20  # for max_epochs="auto"
_HELD_OUT = 0.2  # for valid_split="auto"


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
    awaits_scale = (
        isinstance(model.task, Regression) and model.task.awaits_scale and fit.data.partial
    )
    if not (model.progress.step and model.schema.is_probed) or awaits_scale:
        in_eval_mode = EvalMode(model.modules.values(), model.lock)
        with in_eval_mode, explaining_items(fit.source.inputs, model.config):
            _dry_run(fit, first)
    elif fit.source.y is not None and (problem := sorted_rows(fit.source.inputs)):
        refuse(model.config.params, "collate_order", problem)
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


def _dry_run(fit: FitState, first: Batch | None) -> None:
    model = fit.model
    steps = fit.host.steps
    shows_targets = any(
        map(_sees_batches, named_callbacks(model.config.params["callbacks"]).values())
    )
    run = DryRun(
        model, fit.source, first, steps, trains=fit.data.trains, shows_targets=shows_targets
    )
    examine(run)
    parameters = (p for part in model.modules.values() for p in part.parameters())
    with model.runtime.autocast(), torch.no_grad():
        if any(map(nn.parameter.is_lazy, parameters)):  # of a critic, or of the user's own step
            with_gradients_if_needed(steps.valid_step, run.batch)
        if check := getattr(model.components.get("distance"), "_check_critic", None):
            check(model.components["critic"], run.batch.y)


def _sees_batches(callback: Callback) -> bool:
    hooks = ("on_batch_begin", "on_forward_end", "on_batch_end", "on_valid_batch_end")
    return not is_own(type(callback)) and any(overrides(callback, hook) for hook in hooks)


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
    if fit.continued:
        widen_scale(fit)
    for hook in trainer.hooks.fit_setup:  # a resumed fit gets its seed back before it is used
        hook()
    resumed = len(model.history) > epochs_done
    if resumed:  # with the stored scale and class weights
        fit.source.encode_again()
    needs = _needing_validation(trainer, scorers)
    source, valid = _split(fit, fit.source, needs, resumed)
    if not resumed:
        model.progress.splits_at_random = False
        learn_from_training_rows(fit, source, valid)
    if source.weight is not None:
        rows, weight = source.rows(), source.weight
        source = source.subset(rows[weight[rows] > 0])
    is_split = valid is not None and fit.data.X_val is None
    if not fit.continued and model.reader.table and len(source.rows()) < source.n_all():
        source = encoded_for_training(model, source)
        valid = valid if fit.data.X_val is None else _split(fit, source, needs, resumed)[1]
    layers = (layer for module in model.modules.values() for layer in module.modules())
    has_norm = any(isinstance(layer, _BATCH_NORMS) for layer in layers)
    fit.batching = Batching(
        config.batch_size, config.shuffle, config.max_batches_per_epoch, has_norm
    )
    diagnosis.check_batching(source, fit.batching, config)
    fit.own_rows = _resident(source, model.runtime)
    fit.train_on(fit.own_rows)
    fit.mean_weight = mean_training_weight(fit, source, resumed=resumed)
    epochs = 1 if fit.data.partial else config.max_epochs
    if isinstance(epochs, str):
        steps = fit.steps_per_epoch or config.min_steps
        epochs = max(_MIN_EPOCHS, math.ceil(config.min_steps / steps))
    fit.last_epoch = epochs_done + epochs
    if valid is not None:
        valid = valid.on_columns_of(fit.source) if is_split else _resident(valid, model.runtime)
        fit.validation = validation_for(model.task, valid, scorers, fit.workers)


def _needing_validation(trainer: Trainer, scorers: Scorers) -> list[str]:
    """Name what needs validation rows."""
    needs = []
    if scorers:
        needs.append("scoring")
    if trainer.model.config.validate_every_steps:
        needs.append("validate_every_steps")
    needs += [type(each).__name__ for each in trainer.hooks.callbacks if each.needs_validation]
    return needs


def _split(
    fit: FitState, source: Source, needs: list[str], resumed: bool
) -> tuple[Source, Source | None]:
    model = fit.model
    data = fit.data
    if data.X_val is not None:
        return source, _given_validation(model, data)
    if data.y_val is not None or data.sample_weight_val is not None:
        raise ValueError("y_val or sample_weight_val came without X_val.")
    how = model.config.valid_split
    if how is None and needs:
        raise ValueError(f"{needs[0]} needs validation data. Set valid_split, or pass X_val.")
    # A resumed fit must keep its rows, and formats 1 and 2 had no more than a random split.
    keeps_split = resumed and model.progress.splits_at_random
    calibrates = wants_held_out_rows(fit) and not keeps_split
    if how is None or (how == "auto" and not (needs or calibrates)):
        return source, None
    if isinstance(source.inputs, Stream) and how == "auto" and not needs:
        raise ValueError(
            "Intervals are calibrated on held-out rows, but a stream or DataLoader cannot be "
            "split. Pass X_val; or, for intervals that may be too narrow, set valid_split=None."
        )
    if how == "auto":
        how = share_to_calibrate(fit, _HELD_OUT) if calibrates else _HELD_OUT
    strata = model.task.strata(source.all_y)
    kinship = None
    is_chosen = hasattr(how, "split") or data.groups is not None or keeps_split
    if not (is_chosen or isinstance(source.inputs, Stream)):
        kinship = kinship_of(model.config.params, data.X, data.y, strata, source.n_all())
    rng = seeds.enter_stream(model.progress.seed, seeds.SPLIT, model.runtime.device)
    return hold_out(source, how, strata, data.groups, rng, kinship)


def _given_validation(model: Model, data: FitCall) -> Source:
    try:
        inputs = model.read(data.X_val)
    except ValueError as error:
        raise ValueError(
            f"X_val cannot be read as X was: {error}\nTransform X_val as X is: a Pipeline does "
            "that only with transform_input=['X_val'] and metadata routing."
        ) from error
    check_transformed(model.config.params, data.X, data.X_val, "X_val")
    check_transformed_targets(model.config.params, data.y, data.y_val)
    return model.source(inputs, data.y_val, data.sample_weight_val)


def _resident(source: Source, runtime: Runtime) -> Source:
    if runtime.device.type != "cuda":
        return source
    return source.resident(runtime.device, torch.cuda.mem_get_info(runtime.device)[0] // 4)
