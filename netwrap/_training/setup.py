"""One call of `fit`: from a config and data to a trainer that is ready to run."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from netwrap._checks.catalog import examine, refuse
from netwrap._checks.data import sorted_rows
from netwrap._checks.dry_run import DryRun
from netwrap._data.batch import Batch
from netwrap._data.schema import Schema
from netwrap._data.source import Source
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.inference import with_gradients_if_needed
from netwrap._model.model import Model, Progress, reader_for
from netwrap._model.modes import EvalMode
from netwrap._model.runtime import Runtime
from netwrap._model.validation import build_scorers
from netwrap._tasks.general import Task
from netwrap._tasks.regression import Regression
from netwrap._training.building import explaining_items, learn_targets, new_model
from netwrap._training.callback import Callback, build_callbacks, named_callbacks, overrides
from netwrap._training.diagnosis import explaining_gpu_errors
from netwrap._training.loop import Trainer
from netwrap._training.splitting import split_rows, widen_scale
from netwrap._training.state import FitCall, FitState, Host, Parallel
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.workers import ALONE, Workers

_MIN_EPOCHS = 20  # for max_epochs="auto"


@contextlib.contextmanager
def set_up_fit(
    config: Config,
    task: Task,
    data: FitCall,
    earlier: Model | None,
    *,
    host: Host,
    serving: Callable[[Trainer], AbstractContextManager[None]],
    more_callbacks: Sequence[Callback],
) -> Iterator[Trainer]:
    """Build a model or continue an `earlier` one, and yield its trainer. No step has run yet.

    Inside `serving`, the estimator's steps and attributes work on the trainer's model.
    """
    with contextlib.ExitStack() as stack:
        # 1. The device, the precision and the other workers.
        runtime, workers = _place(config)
        stack.enter_context(workers.active())
        stack.enter_context(torch.enable_grad())

        # 2. The seed. The global generators get their state back afterwards.
        if earlier is None:
            seed = workers.from_main(seeds.draw_seed(config.random_state))
        else:
            seed = earlier.progress.seed
        stack.enter_context(seeds.preserved_generators(runtime.device))
        seeds.seed_globals(seed, runtime.device)

        # 3. The data, and the components, which are sized for it.
        if earlier is None:
            model, source, first = new_model(config, runtime, task, data, seed)
        else:
            model = earlier
            source, first = _continue_model(model, config, runtime, data)
        model.is_main = workers.rank == 0
        fit = FitState(model, host, data, workers)
        fit.whole = source
        fit.source = source
        fit.first = first
        fit.continued = earlier is not None
        stack.callback(_close_sources, fit)

        trainer = Trainer(fit)
        stack.enter_context(explaining_gpu_errors(model))
        stack.enter_context(serving(trainer))

        # 4. The dry run: facts about the module, and the checks.
        host.check_model(model)
        _dry_run(fit)

        # 5. Parallelize. Lazy modules have their weights now, and no optimizer holds them yet.
        parallel = _parallelize(fit)

        # 6. The optimizers and the callbacks. A continued model has its own.
        if not fit.continued:
            model.add_optimizers()
            model.callbacks = build_callbacks(config.params)
        trainer.attach([*model.callbacks.values(), *more_callbacks], parallel)

        if data.trains:
            # 7. A checkpoint. It comes before the split, as it brings its seed.
            scorers = build_scorers(config.scoring)
            model.history._score_names = [f"valid_{name}" for name in scorers]
            fit.epochs_before = len(model.history)
            fit.steps_before = model.progress.step
            if fit.continued:
                widen_scale(fit)
            for hook in trainer.hooks.fit_setup:
                hook()
            resumed = len(model.history) > fit.epochs_before

            # 8. The training and validation rows, and the number of epochs.
            split_rows(fit, scorers, trainer.hooks.callbacks, resumed=resumed)
            fit.last_epoch = fit.epochs_before + _count_epochs(fit)

        yield trainer


def build_without_rows(config: Config, task: Task, schema: Schema, progress: Progress) -> Model:
    """Build a model and its callbacks from what is already known of the data."""
    runtime = Runtime.resolve(config)
    with seeds.preserved_generators(runtime.device):
        seeds.seed_globals(progress.seed, runtime.device)
        model = Model.build(config, runtime, task, schema, progress.seed)
    model.callbacks = build_callbacks(config.params)
    return model


def trainer_outside_a_fit(model: Model, host: Host) -> Trainer:
    """Return a trainer without rows or callbacks, for a step that the user takes by hand."""
    trainer = Trainer(FitState(model, host, FitCall(None)))
    trainer.attach([])
    return trainer


def _place(config: Config) -> tuple[Runtime, Workers]:
    runtime = Runtime.resolve(config)
    if not config.distributed:
        return runtime, ALONE
    from netwrap._training import distributed  # some builds of torch lack what it needs

    runtime = dataclasses.replace(runtime, device=distributed.worker_device(runtime.device))
    return runtime, distributed.Group(runtime.device)


def _continue_model(
    model: Model, config: Config, runtime: Runtime, data: FitCall
) -> tuple[Source, Batch | None]:
    """Read the new rows, and only then change the model, so that an error leaves it as it was."""
    table = model.reader.table and model.reader.table.widened(data.X)
    reader = reader_for(config, runtime, model.task, table, model.schema.rows_are_nodes)
    inputs = model.read(data.X, reader)
    source, first = learn_targets(config, model.task, inputs, data, is_new=False)
    callbacks = build_callbacks(config.params, model)
    model.continue_with(config, runtime)
    if table:
        model.take_table(table)
    model.callbacks = callbacks
    return source, first


def _dry_run(fit: FitState) -> None:
    """Try the steps on a few rows, unless the model has already trained."""
    model = fit.model
    task = model.task
    awaits_scale = isinstance(task, Regression) and task.awaits_scale and fit.data.partial
    if model.progress.step and model.schema.is_probed and not awaits_scale:
        # Of all checks, only this one is about the new rows alone.
        problem = None if fit.source.y is None else sorted_rows(fit.source.inputs)
        if problem:
            refuse(model.config.params, "collate_order", problem)
        return

    steps = fit.host.steps
    with (
        EvalMode(model.modules.values(), model.lock),
        explaining_items(fit.source.inputs, model.config),
    ):
        callbacks = named_callbacks(model.config.params["callbacks"]).values()
        shows_targets = any(map(_sees_batches, callbacks))
        run = DryRun(
            model, fit.source, fit.first, steps, trains=fit.data.trains, shows_targets=shows_targets
        )
        examine(run)
        parameters = (p for module in model.modules.values() for p in module.parameters())
        check_critic = getattr(model.components.get("distance"), "_check_critic", None)
        with model.runtime.autocast(), torch.no_grad():
            # A critic, or a module that only the user's own step calls, has not run so far.
            if any(map(nn.parameter.is_lazy, parameters)):
                with_gradients_if_needed(steps.valid_step, run.batch)
            if check_critic is not None:
                check_critic(model.components["critic"], run.batch.y)


def _sees_batches(callback: Callback) -> bool:
    hooks = ("on_batch_begin", "on_forward_end", "on_batch_end", "on_valid_batch_end")
    return not is_from_netwrap(type(callback)) and any(overrides(callback, hook) for hook in hooks)


def _parallelize(fit: FitState) -> Parallel | None:
    """Choose how the workers share the model. A way that shards weights would do so here."""
    config = fit.model.config
    if not config.distributed:
        return None
    from netwrap._training import distributed

    return distributed.WithAveraging(fit) if config.compiles_at_once else distributed.WithDDP(fit)


def _count_epochs(fit: FitState) -> int:
    config = fit.model.config
    if fit.data.partial:
        return 1
    if not isinstance(config.max_epochs, str):
        return config.max_epochs
    if not fit.steps_per_epoch:  # a stream of unknown length
        return _MIN_EPOCHS
    return max(_MIN_EPOCHS, math.ceil(config.min_steps / fit.steps_per_epoch))


def _close_sources(fit: FitState) -> None:
    for source in fit.sources():
        source.close()
