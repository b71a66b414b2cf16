"""Which fits have their steps captured, and for which back end."""

import torch

from netwrap._capture.captured_step import CapturedStep
from netwrap._capture.inductor import CompiledFit, Inductor
from netwrap._capture.observer import is_traced
from netwrap._capture.replay import Replay
from netwrap._model.update import has_step_hooks
from netwrap._training.callback import Hooks, overrides
from netwrap._training.state import FitState
from netwrap._utils.origins import is_from_netwrap

_FEWEST_STEPS_FOR_RUNS = 3  # in an epoch; with fewer, opening a run costs more than it saves


def replayed_step(fit: FitState, hooks: Hooks) -> CapturedStep | None:
    """Return the step of a default fit, unless users' code runs between steps or a debugger may."""
    model = fit.model
    applies = (
        _has_stock_steps(fit)
        and all(is_from_netwrap(type(callback)) for callback in hooks.callbacks)
        and not (hooks.forward_end or hooks.loss_computed)
        and model.runtime.device.type == "cpu"
        and model.runtime.mixed_dtype is None
        and not is_traced()
    )
    if not applies:
        return None

    def steps_left(n_rows: int) -> int:
        epochs = fit.last_epoch - len(model.history) + 1
        if n_rows != fit.batching.size:  # an epoch's last batch
            return epochs
        return epochs * max((fit.steps_per_epoch or 0) - 1, 1)

    backend = Replay(model.optimizers["optimizer"], steps_left, model.schema.activation_bytes)
    return CapturedStep(backend, model.runtime.device)


def compiled_steps(fit: FitState, hooks: Hooks) -> dict[str, CapturedStep]:
    """Return the steps of `compile=True`, by optimizer."""
    model = fit.model
    shared = CompiledFit()
    obstacle = _obstacle_to_compiling(fit, hooks)
    steps = {}
    for name, optimizer in model.optimizers.items():
        backend = Inductor(
            name,
            optimizer,
            model.config.clip_grad_norm,
            shared,
            exchanges_gradients=model.config.distributed,
            update_obstacle=_obstacle_to_compiling_the_update(fit, hooks),
        )
        steps[name] = CapturedStep(backend, model.runtime.device)
        if obstacle is not None:
            steps[name].turn_off(obstacle)
    return steps


def allows_runs(fit: FitState, hooks: Hooks) -> bool:
    """Tell whether nothing can change what a step reads, from one batch of an epoch to the next."""
    has_hooks = hooks.batch_begin or hooks.batch_end or hooks.grad_computed or hooks.step_end
    is_short = fit.steps_per_epoch is not None and fit.steps_per_epoch < _FEWEST_STEPS_FOR_RUNS
    if has_hooks or is_short or fit.model.config.validate_every_steps:
        return False
    return _has_stock_steps(fit)


def _has_stock_steps(fit: FitState) -> bool:
    """Tell whether netwrap and torch make the batches and take the steps, one for each."""
    model = fit.model
    optimizer = model.optimizers["optimizer"]
    return (
        bool(fit.source.row_size)  # else a dataset or a collate function makes the batches
        and not model.config.overrides("train_step", "train_epoch", "optimize")
        and model.config.accumulate_batches == 1
        and not model.config.distributed
        and len(model.optimizers) == 1
        and type(optimizer).__module__.startswith("torch.optim.")
        and not has_step_hooks(optimizer)
    )


def _obstacle_to_compiling(fit: FitState, hooks: Hooks) -> str | None:
    for callback in hooks.callbacks:
        if overrides(callback, "on_forward_end") or overrides(callback, "on_loss_computed"):
            return f"{type(callback).__name__} runs in the middle of the step"
    if fit.model.runtime.mixed_dtype == torch.float16:
        return "precision='16-mixed' scales the loss; 'bf16-mixed' compiles"
    return None


def _obstacle_to_compiling_the_update(fit: FitState, hooks: Hooks) -> str | None:
    if fit.model.config.accumulate_batches > 1:
        return "accumulate_batches gathers gradients over several batches"
    if hooks.grad_computed:
        return "a callback has on_grad_computed"
    return None
