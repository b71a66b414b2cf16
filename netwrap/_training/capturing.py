"""Which steps of a fit are replayed or compiled, and why the others are not."""

import math

import torch

from netwrap._capture.call import Shapes, shapes_of
from netwrap._capture.captured_step import CapturedStep
from netwrap._capture.cost import steps_to_repay_compiling
from netwrap._capture.inductor import CompiledFit, Inductor
from netwrap._capture.observer import is_traced
from netwrap._capture.replay import Replay
from netwrap._capture.tape import Tape
from netwrap._data.batch import Batch
from netwrap._model.combined import parts_of
from netwrap._model.model import Plan
from netwrap._model.parameters import setting_that_needs_plain_updates
from netwrap._model.update import has_step_hooks
from netwrap._training.callback import Hooks, overrides
from netwrap._training.state import FitState

_FEWEST_STEPS_FOR_RUNS = 3  # in an epoch; with fewer, opening a run costs more than it saves


class Captures:
    """The faster ways to take one optimizer's steps. This one has none."""

    def __init__(self, why: str = "") -> None:
        self._why = why

    def for_batch(self, batch: Batch) -> CapturedStep | None:
        """Return what takes the next step, unless that is an ordinary one."""
        return None

    def skip(self, why: str) -> None:
        """Note that a step is an ordinary one, for a reason that may pass."""
        self._why = why

    def next_change(self) -> float:
        """Return the step from which `for_batch` may answer otherwise for like batches."""
        return math.inf

    def plan(self) -> Plan:
        """Say how the steps ran, and what kept them from a faster way."""
        return {"how": "plain", "why": self._why}


class _Compiled(Captures):
    """For `compile=True`."""

    def __init__(self, fit: FitState, hooks: Hooks, name: str, shared: CompiledFit) -> None:
        super().__init__()
        self._compiled = _compiled_step(fit, hooks, name, shared)
        if obstacle := _obstacle_to_capturing(fit, hooks):
            self._compiled.turn_off(obstacle)

    def for_batch(self, batch: Batch) -> CapturedStep | None:
        return self._compiled if self._compiled.takes(batch) else None

    def plan(self) -> Plan:
        how = "compiled" if self._compiled.ran else "plain"
        return {"how": how, "why": self._compiled.why or self._why}


class _Replayed(Captures):
    """Replays. With `compile="auto"`, it compiles once compiled steps would have repaid the wait.

    Compiled steps round otherwise. So the change depends only on the steps taken and on counted
    work, which the model's progress keeps: not on a clock, and not on `max_epochs`.
    """

    def __init__(self, fit: FitState, hooks: Hooks, name: str, shared: CompiledFit) -> None:
        super().__init__()
        model = fit.model
        self._fit = fit
        self._name = name
        self._compiled = _compiled_step(fit, hooks, name, shared)
        self._compiled.on_problem = self._give_up_compiling
        self._obstacle_to_compiling = _obstacle_to_compiling_unasked(fit)
        self._first_compiled_step = self._find_first_compiled_step()
        backend = Replay(
            model.optimizers[name],
            model.runtime.device,
            self._steps_left,
            model.schema.activation_bytes,
            None if self._obstacle_to_compiling else self._count_work,
        )
        self._replayed = CapturedStep(backend, model.runtime.device)
        self._replayed.on_problem = self._give_up_compiling
        self._compiled.on_repeats = backend.count_repeats  # or it takes the rest for all steps

    def for_batch(self, batch: Batch) -> CapturedStep | None:
        progress = self._fit.model.progress
        if progress.step >= self._first_compiled_step:
            _, shapes = progress.break_even[self._name]
            if _as_text(shapes_of(batch)) == shapes and self._compiled.takes(batch):
                self._replayed.backend.count_repeats(batch, 1)
                return self._compiled
        return self._replayed if self._replayed.takes(batch) else None

    def next_change(self) -> float:
        is_ahead = self._fit.model.progress.step < self._first_compiled_step
        return self._first_compiled_step if is_ahead else math.inf

    def plan(self) -> Plan:
        if self._compiled.ran:
            return {"how": "compiled", "why": self._compiled.why}
        if not self._replayed.ran:
            return {"how": "plain", "why": self._replayed.why or self._why}
        why = self._obstacle_to_compiling or self._compiled.why
        break_even, _ = self._fit.model.progress.break_even.get(self._name, (None, None))
        return {"how": "replayed", "why": why or _why_not_compiled(break_even)}

    def _count_work(self, tape: Tape, shapes: Shapes) -> None:
        break_even = self._fit.model.progress.break_even
        known = break_even.get(self._name)
        if known is None or (self._fit.continued and known[1] != _as_text(shapes)):
            break_even[self._name] = (steps_to_repay_compiling(tape), _as_text(shapes))
            self._first_compiled_step = self._find_first_compiled_step()

    def _give_up_compiling(self) -> None:
        """Keep a resumed fit from compiling where this one would not."""
        break_even = self._fit.model.progress.break_even
        if self._name in break_even:
            break_even[self._name] = (math.inf, break_even[self._name][1])
        self._first_compiled_step = math.inf

    def _find_first_compiled_step(self) -> float:
        fit = self._fit
        known = fit.model.progress.break_even
        if self._obstacle_to_compiling or self._name not in known:
            return math.inf
        break_even, _ = known[self._name]
        # A short call on a model that has trained for long must not wait for the compiler.
        n_planned = (fit.last_epoch - fit.epochs_before) * (fit.steps_per_epoch or 0)
        return break_even if n_planned >= break_even else fit.steps_before + break_even

    def _steps_left(self) -> float:
        """Estimate the batches that are still to come."""
        fit = self._fit
        model = fit.model
        if fit.steps_per_epoch is None:  # as many again as so far
            n_steps = model.progress.step - fit.steps_before
        else:
            n_steps = (fit.last_epoch - len(model.history) + 1) * fit.steps_per_epoch
        return n_steps * model.config.accumulate_batches


def captures_for(fit: FitState, hooks: Hooks) -> dict[str, Captures]:
    """Return the ways to take the steps, by optimizer."""
    names = fit.model.optimizers
    if fit.model.config.compiles_at_once:
        shared = CompiledFit(was_asked_for=True)
        return {name: _Compiled(fit, hooks, name, shared) for name in names}
    if obstacle := _obstacle_to_capturing(fit, hooks) or _obstacle_to_replaying(fit):
        return {name: Captures(obstacle) for name in names}
    shared = CompiledFit(was_asked_for=False)
    return {name: _Replayed(fit, hooks, name, shared) for name in names}


def allows_runs(fit: FitState, hooks: Hooks) -> bool:
    """Tell whether nothing can change what a step reads, from one batch of an epoch to the next."""
    model = fit.model
    has_hooks = hooks.batch_begin or hooks.batch_end or hooks.grad_computed or hooks.step_end
    is_short = fit.steps_per_epoch is not None and fit.steps_per_epoch < _FEWEST_STEPS_FOR_RUNS
    if (
        has_hooks
        or (is_short and not is_undisturbed(fit, hooks))
        or model.config.validate_every_steps
    ):
        return False
    optimizer = model.optimizers["optimizer"]
    return (
        bool(fit.source.block_row_size)  # else a dataset or a collate function makes the batches
        and not model.config.overrides("train_step", "train_epoch", "optimize")
        and not setting_that_needs_plain_updates(model.config.estimator_type, model.config.params)
        and not model.config.distributed
        and len(model.optimizers) == 1
        and all(type(part).__module__.startswith("torch.optim.") for part in parts_of(optimizer))
        and not has_step_hooks(optimizer)
    )


def is_undisturbed(fit: FitState, hooks: Hooks) -> bool:
    """Tell whether only the loop itself runs between epochs, so that a run may go on."""
    has_loader_options = bool(fit.source.inputs.reader.loader)  # such as the user's sampler
    return not hooks.callbacks and fit.validation is None and not has_loader_options


def _as_text(shapes: Shapes) -> str:
    return str([list(shape) for shape in shapes])


def _why_not_compiled(break_even: float | None) -> str:
    if break_even is None:
        return "no one shape of batch has most of the steps"
    if break_even == math.inf:
        return "compiling would not gain: the kernels are too large or too many, or it has failed"
    return f"compiling is worth its wait only after {break_even:,.0f} steps"


def _compiled_step(fit: FitState, hooks: Hooks, name: str, shared: CompiledFit) -> CapturedStep:
    model = fit.model
    backend = Inductor(
        name,
        model.optimizers[name],
        model.config.clip_grad_norm,
        shared,
        exchanges_gradients=model.config.distributed,
        update_obstacle=_obstacle_to_compiling_the_update(fit, hooks),
    )
    return CapturedStep(backend, model.runtime.device)


def _obstacle_to_capturing(fit: FitState, hooks: Hooks) -> str | None:
    for callback in hooks.callbacks:
        if overrides(callback, "on_forward_end") or overrides(callback, "on_loss_computed"):
            return f"{type(callback).__name__} runs in the middle of the step"
    if fit.model.runtime.mixed_dtype == torch.float16:
        return "precision='16-mixed' scales the loss; 'bf16-mixed' compiles"
    return None


def _obstacle_to_replaying(fit: FitState) -> str | None:
    device = fit.model.runtime.device
    if device.type not in ("cpu", "cuda"):
        return f"steps on {device.type} are not replayed"
    if fit.model.config.distributed:
        return "the workers exchange gradients during the backward pass"
    if is_traced():
        return "a debugger or a coverage tool is attached"
    return None


def _obstacle_to_compiling_unasked(fit: FitState) -> str | None:
    runtime = fit.model.runtime
    if not fit.model.config.compile:
        return "compile=False"
    if runtime.device.type != "cpu" or runtime.mixed_dtype:
        return "on a GPU or in mixed precision, only compile=True compiles"
    return None


def _obstacle_to_compiling_the_update(fit: FitState, hooks: Hooks) -> str | None:
    config = fit.model.config
    if name := setting_that_needs_plain_updates(config.estimator_type, config.params):
        return f"{name} acts between the backward pass and the update"
    if hooks.grad_computed:
        return "a callback has on_grad_computed"
    return None
