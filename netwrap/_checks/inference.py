"""What a dry run tells about a module. These are facts; the checks judge them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from netwrap._checks.casts import find_casts
from netwrap._checks.chunking import compare_chunks
from netwrap._checks.dry_run import DryRun, Head
from netwrap._data.casts import Casts
from netwrap._model.inference import call
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.trials import on_cpu
from netwrap._tasks.general import Task
from netwrap._tasks.heads import Heads
from netwrap._tasks.loss import Loss, main_output
from netwrap._utils.nested import map_tensors, to_device


def infer(run: DryRun) -> None:
    """Learn the types that the module takes, what its output means, and its use of memory."""
    model = run.model
    infer_casts(run)
    if isinstance(model.loss, ModuleLoss):
        model.loss.learn(run.batch)
    has_own_call = model.task.is_in_module or model.config.overrides("compute_loss", "train_step")
    if not (model.task.kind == "general" and has_own_call):
        run.look()
        _infer_output(run)
        _infer_chunks(run)
    model.schema.is_probed = True


def infer_casts(run: DryRun) -> None:
    """Find the types in which the module, or the user's own step, takes whole numbers."""
    model = run.model
    if model.config.input_dtype != "auto" or model.schema.casts is not None:
        return
    has_own_call = model.task.kind == "general" and model.config.overrides("compute_loss")

    def try_casts(casts: Casts) -> None:
        runtime = dataclasses.replace(model.runtime, casts=casts)
        batch = runtime.place(map_tensors(torch.clone, run.rows))
        with run.undisturbed():
            if run.steps and has_own_call:
                run.steps.compute_loss(batch)
            elif model.task.is_in_module and run.source.encoder is not None:
                model.output_for(batch)
            else:
                call(run.module, model.task.module_input(batch))

    must_run = not model.config.overrides("compute_loss", "train_step")
    if casts := find_casts(try_casts, run.rows.X, must_run=must_run):
        model.schema.casts = (casts.rule, casts.by_field)
        model.runtime = dataclasses.replace(model.runtime, casts=casts)


def _infer_output(run: DryRun) -> None:
    model = run.model
    task = model.task
    default = task.default_criterion()

    def show(task: Task, part_of: Callable[[Any], Any], y: Any, loss: Loss) -> None:
        output = part_of(run.output)
        trials = functools.partial(run.trials, lambda whole: task.main_output(part_of(whole)))
        head = Head(task, loss, output, y, _remembered(trials))
        task.inspect_axes(output, y, _shapes_for_longer_inputs(run))
        if loss.kind is None and loss.criterion is not None:  # the task tries the criterion
            with run.undisturbed():
                head.traits = task.inspect_output(output, y, loss, head.trials)
        else:
            head.traits = task.inspect_output(output, y, loss, head.trials)
        run.heads.append(head)

    y = run.batch.y
    if isinstance(task, Heads):
        task.inspect_heads(show, run.output, y, model.loss)
    else:
        show(task, lambda whole: whole, y, model.loss)
    recipe = model.config.recipes["criterion"]
    if recipe.spec is None and task.default_criterion() is not default:  # one-hot rows
        model.replace("criterion", task.default_criterion()(**recipe.settings))
        run.heads[0].loss = model.loss


def _infer_chunks(run: DryRun) -> None:
    """Learn how far `predict_batch_size="auto"` may grow."""
    model = run.model
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in run.module.modules()):
        return  # its activations cannot be seen
    row_size = run.source.row_size
    input_bytes = (row_size or 0) * model.runtime.dtype.itemsize
    model.schema.activation_bytes = run.activation_bytes // run.rows.n_rows + input_bytes
    if row_size:
        outputs_agree, losses_agree = compare_chunks(run)
        has_stock_steps = not model.config.overrides("compute_loss", "valid_step")
        model.schema.row_wise_outputs = outputs_agree
        model.schema.row_wise_loss = losses_agree and has_stock_steps


def _shapes_for_longer_inputs(run: DryRun) -> Iterator[torch.Size]:
    """Yield the output's shapes for inputs of twice the length, which leaves the classes alone."""
    X = to_device(run.batch.X, "cpu")
    for axis in (1, -1, -2):
        shape = None
        with run.trial():
            longer = map_tensors(functools.partial(_doubled, axis=axis), X)
            shape = main_output(call(on_cpu(run.module), longer)).shape
        if shape is not None:
            yield shape


def _doubled(x: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.cat([x, x], axis) if x.ndim > 1 else x


def _remembered(
    trials: Callable[[bool], Iterator[torch.Tensor]],
) -> Callable[[bool], Iterator[torch.Tensor]]:
    """Let several readers share the trials, so that each runs once."""
    started: dict[bool, tuple[Iterator[torch.Tensor], list[torch.Tensor]]] = {}

    def shared(training: bool) -> Iterator[torch.Tensor]:
        rest, seen = started.setdefault(training, (trials(training), []))
        yield from list(seen)
        for values in rest:
            seen.append(values)
            yield values

    return shared
