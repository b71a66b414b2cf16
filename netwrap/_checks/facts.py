"""What a dry run tells about a module. These are facts; the checks judge them."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from netwrap._checks.dry_run import DryRun, Head, LossSteps, WatchCalls, spread_rows
from netwrap._data.batch import Batch, Casts, are_whole, fields, tensors
from netwrap._data.inputs import Stream
from netwrap._data.padding import JOINED, LISTED, PADDED, collate_of, row_lengths
from netwrap._data.sequences import length_of
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.means import as_output
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.perturbation import on_cpu, perturbed, weights_to_perturb
from netwrap._tasks.general import Task
from netwrap._tasks.heads import Heads
from netwrap._tasks.loss import Loss, main_distribution, main_output
from netwrap._utils.nested import PerRow, leaves, map_tensors, to_device
from netwrap._utils.types import Nested

_MOST_CASTS = 64  # combinations that are tried, as their number doubles with each field
_ABOUT_TYPES = re.compile(r"type|Long|indices|not implemented for")  # in torch's messages
_LOOKUPS = {"embedding", "embedding_bag"}

_FEWEST_ROWS = 4  # of which the middle ones have a neighbour on both sides
_TOLERANCE = 1e-5  # relative; kernels round differently for other numbers of rows
_NEAR_ZERO = 1e-3  # the size up to which a weight counts as closing a gate
_SAMPLED_VALUES = 8  # of a weight, which tell whether it is near zero


def infer(run: DryRun) -> None:
    """Learn the types that the module takes, what its output means, and its use of memory."""
    model = run.model
    infer_casts(run)
    if isinstance(model.loss, ModuleLoss):
        model.loss.learn(run.batch)
    # Then the module may need more arguments than the rows.
    has_other_call = model.task.is_in_module or model.config.overrides("compute_loss", "train_step")
    if not (model.task.kind == "general" and has_other_call):
        run.look()
        _refuse_outputs_by_graph(run)
        _infer_output(run)
        model.schema.ragged_outputs = _layout_of_ragged_output(run)
        _infer_chunks(run)
    model.schema.is_probed = True


# The types in which the module takes whole numbers


def infer_casts(run: DryRun) -> None:
    """Find the types in which the module, or the user's step, takes whole numbers."""
    model = run.model
    if model.config.input_dtype != "auto" or model.schema.casts is not None:
        return
    has_users_step = model.task.kind == "general" and model.config.overrides("compute_loss")

    def run_with(casts: Casts) -> None:
        runtime = dataclasses.replace(model.runtime, casts=casts)
        batch = runtime.place(map_tensors(torch.clone, run.rows))
        with run.isolated():
            if run.steps and has_users_step:
                run.steps.compute_loss(batch)
            elif model.task.is_in_module and run.source.encoder is not None:
                model.output_for(batch)
            else:
                call(run.module, model.task.module_input(batch))

    must_run = not model.config.overrides("compute_loss", "train_step")
    casts = _find_casts(run_with, run.rows.X, must_run=must_run)
    if casts is not None:
        model.schema.casts = (casts.rule, casts.by_field)
        model.runtime = dataclasses.replace(model.runtime, casts=casts)


class _Failure(NamedTuple):
    casts: Casts
    message: str


def _find_casts(run_with: Callable[[Casts], None], X: Nested, *, must_run: bool) -> Casts | None:
    """Return the casts of `X` that the module runs with, or `None` if types do not decide that."""
    alternatives = _alternative_rules(X)
    if not alternatives:
        return Casts()
    failures: list[_Failure] = []

    def works(casts: Casts) -> bool:
        try:
            run_with(casts)
        except Exception as error:  # a module may refuse a type with any error
            failures.append(_Failure(casts, str(error)))
            return False
        return True

    called: set[str] = set()
    with WatchCalls(lambda seen: called.add(seen.name)):
        default_works = works(Casts())
    if default_works:
        # Ids that the module looks up are safer as int64, which neither rounds nor overflows.
        has_integers = not all(x.is_floating_point() for x in tensors(X))
        if called & _LOOKUPS and has_integers and works(Casts("index")):
            return Casts("index")
        return Casts()
    for casts in itertools.islice(_candidate_casts(alternatives), _MOST_CASTS):
        if works(casts):
            return _without_needless_rules(casts, works)
    return _least_wrong_casts(failures, must_run=must_run)


def _alternative_rules(X: Nested) -> dict[Hashable, str]:
    """Name for each field the rule that gives it its other type, where that loses nothing."""
    rules = {}
    for key, part in fields(X).items():
        if isinstance(part, PerRow):  # a detector checks the type of its images itself
            continue
        found = tensors(part)
        floats = [x for x in found if x.is_floating_point()]
        if len(floats) < len(found):
            # By default a lone tensor of integers becomes floats, and those in a field stay.
            is_lone = key is None and len(found) == 1
            rules[key] = "codes" if is_lone else "float"
        elif floats and all(map(are_whole, floats)):
            rules[key] = "codes"
    return rules


def _candidate_casts(alternatives: dict[Hashable, str]) -> Iterator[Casts]:
    """Yield the sets of fields that could get their other type, the likeliest first.

    Those are no field, all fields, a single one, all but one, and so on.
    """
    n_fields = len(alternatives)
    if alternatives == {None: "codes"}:  # which covers "index" too
        sizes = [1]
    else:
        sizes = sorted(range(n_fields + 1), key=lambda size: min(size, n_fields - size))
    for size in sizes:
        for chosen in itertools.combinations(alternatives.items(), size):
            yield Casts("index", dict(chosen))


def _without_needless_rules(casts: Casts, works: Callable[[Casts], bool]) -> Casts:
    """Drop one field's rule after another, where the module runs without it."""
    if len(casts.by_field) < 2:  # no rule at all has been tried before
        return casts
    for dropped in list(casts.by_field):
        kept = {key: rule for key, rule in casts.by_field.items() if key != dropped}
        fewer = Casts("index", kept)
        if works(fewer):
            casts = fewer
    return casts


def _least_wrong_casts(failures: list[_Failure], *, must_run: bool) -> Casts | None:
    """Choose among casts that have all failed."""
    # Under the right types, a module that fails for another reason shows that reason.
    for failure in failures:
        if not _ABOUT_TYPES.search(failure.message):
            return None if failure.casts == Casts() else failure.casts
    messages = list(dict.fromkeys(failure.message for failure in failures))
    if must_run and len(messages) > 1:
        raise ValueError(
            "The module takes X neither as floats nor as integers, and input_dtype gives a tensor "
            "one type. In forward, call .long() on the columns of ids and .float() on the others, "
            f"or pass the two kinds as fields of a dict. The errors were: {messages[:2]}"
        )
    return None


# What the output means


def _refuse_outputs_by_graph(run: DryRun) -> None:
    is_checked = run.model.schema.rows_are_nodes and run.has_stock_loss
    if is_checked and isinstance(run.output, torch.Tensor) and len(run.output) != run.batch.n_rows:
        raise ValueError(
            f"The graphs have a target for each node, but the module returns {len(run.output)} "
            f"rows for {run.batch.n_rows} nodes. Leave out its pooling, or give each graph one "
            "target of the shape (1, ...)."
        )


def _infer_output(run: DryRun) -> None:
    """Show each task its part of the output, and list these parts in `run.heads`."""
    model = run.model
    task = model.task
    default_criterion = task.default_criterion()
    if main_distribution(run.output) is not None and task.take_distribution(model.config.params):
        run.encode_again()
    y = run.batch.y
    if isinstance(task, Heads):
        task.inspect_heads(functools.partial(_inspect_head, run), run.output, y, model.loss)
    else:
        _inspect_head(run, task, lambda whole: whole, y, model.loss)
    # The output may have changed the default, as a softmax does for one-hot rows of y.
    recipe = model.config.recipes["criterion"]
    if recipe.spec is None and task.default_criterion() is not default_criterion:
        model.replace("criterion", task.default_criterion()(**recipe.settings))
        run.heads[0].loss = model.loss


def _layout_of_ragged_output(run: DryRun) -> str | None:
    """Tell whether the output has an entry for each entry of rows that differ in length."""
    inputs = run.source.inputs
    output = run.output
    is_of_its_task = run.model.task.ragged or run.model.task.listed
    if is_of_its_task or collate_of(inputs) is None or isinstance(inputs, Stream):
        return None
    n_rows = run.rows.n_rows
    lengths = row_lengths(inputs, np.arange(n_rows))
    if lengths is None:
        return None
    if isinstance(output, list):
        is_by_row = [getattr(x, "shape", ())[:1] for x in output] == [(n,) for n in lengths]
        return LISTED if is_by_row and set(lengths) != {n_rows} else None
    if not isinstance(output, torch.Tensor):
        return None
    if output.shape[:1] == (sum(lengths),) != (n_rows,):
        return JOINED
    has_ragged_targets = (
        isinstance(run.rows.y, PerRow) and [length_of(row) for row in run.rows.y] == lengths
    )
    return PADDED if has_ragged_targets and output.shape[1:2] == (max(lengths),) else None


def _inspect_head(
    run: DryRun, task: Task, part_of: Callable[[Nested], Nested], y: Nested, loss: Loss
) -> None:
    output = part_of(run.output)
    shared = _SharedOutputs(run, lambda whole: task.main_output(part_of(whole)))
    head = Head(task, loss, output, y, shared)
    task.inspect_axes(output, y, _shapes_for_longer_inputs(run))
    tries_users_criterion = loss.kind is None and loss.criterion is not None
    with run.isolated() if tries_users_criterion else contextlib.nullcontext():
        head.traits = task.inspect_output(output, y, loss, shared)
    run.heads.append(head)


class _SharedOutputs:
    """Lets several readers share `DryRun.perturbed_outputs`, so that each pass runs once."""

    def __init__(self, run: DryRun, main: Callable[[Nested], torch.Tensor]) -> None:
        # By whether they are of training mode. A generator runs nothing until it is asked.
        self._unread = {mode: run.perturbed_outputs(main, mode) for mode in (False, True)}
        self._read: dict[bool, list[torch.Tensor]] = {False: [], True: []}

    def __call__(self, training: bool) -> Iterator[torch.Tensor]:
        yield from list(self._read[training])
        for values in self._unread[training]:
            self._read[training].append(values)
            yield values


def _shapes_for_longer_inputs(run: DryRun) -> Iterator[torch.Size]:
    """Yield the output's shapes for inputs of twice the length, which leaves the classes alone."""
    X = to_device(run.batch.X, "cpu")
    for axis in (1, -1, -2):  # where time or space may be
        shape = None
        with run.attempt():
            longer = map_tensors(functools.partial(_doubled, axis=axis), X)
            shape = main_output(call(on_cpu(run.module), longer)).shape
        if shape is not None:
            yield shape


def _doubled(x: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.cat([x, x], axis) if x.ndim > 1 else x


# Whether a row's output and loss are the same in any chunk of rows


def _infer_chunks(run: DryRun) -> None:
    """Learn how far `predict_batch_size="auto"` may grow."""
    model = run.model
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in run.module.modules()):
        return  # its activations cannot be seen
    model.schema.activation_bytes = run.activation_bytes // run.rows.n_rows
    row_size = run.source.row_size
    if not row_size:
        return
    model.schema.activation_bytes += row_size * model.runtime.dtype.itemsize  # the input itself
    outputs_agree, losses_agree = _compare_chunks(run)
    has_stock_steps = not model.config.overrides("compute_loss", "valid_step")
    model.schema.row_wise_outputs = outputs_agree
    model.schema.row_wise_loss = losses_agree and has_stock_steps and run.rows.groups is None


def _compare_chunks(run: DryRun) -> tuple[bool, bool]:
    """Run the middle rows among the others and alone. Tell whether outputs, and losses, agree."""
    if run.is_plain_mlp and run.has_stock_loss:
        return True, True
    model = run.model
    rows = spread_rows(run.source, max(run.rows.n_rows, _FEWEST_ROWS))
    n_rows = len(rows)
    if n_rows < 2:
        return False, False
    margin = (n_rows + 2) // 4
    middle = slice(margin, max(n_rows - margin, margin + 1))

    # A branch behind a gate that begins near 0 may mix rows once it trains.
    gates = [weight for weight in weights_to_perturb(run.module) if _is_near_zero(weight)]
    open_gates = perturbed(gates, [1.0] * len(gates), 0) if gates else contextlib.nullcontext()
    # A generator gets new noise in each call.
    is_same_input = n_rows == run.rows.n_rows and model.task.kind != "generation"
    # A user's loss may read what the module has kept of its last call, so that must be on all rows.
    reuses_output = is_same_input and not gates and run.has_stock_loss

    outputs_agree = False
    losses_agree = False
    with run.attempt(), open_gates:
        batch = model.runtime.place(run.source.take(rows))
        X = model.task.module_input(batch)
        alone = with_gradients_if_needed(call, run.module, _copy_rows(X, middle))
        if reuses_output:
            whole = run.output
        else:
            whole = with_gradients_if_needed(call, run.module, _copy_rows(X, slice(None)))
        pairs = zip(leaves(whole), leaves(alone), strict=True)
        outputs_agree = all(len(a) == n_rows and _are_close(a[middle], b) for a, b in pairs)
        if outputs_agree and run.has_stock_loss:
            losses_agree = True
        elif outputs_agree and run.steps:
            batch = dataclasses.replace(batch, X=X)
            losses_agree = _is_mean_over_rows(run.steps, whole, batch)
    return outputs_agree, losses_agree


def _is_mean_over_rows(steps: LossSteps, output: Nested, batch: Batch) -> bool:
    """Tell whether the loss of a batch is the mean of the losses of two unequal parts."""

    def loss_and_weight(start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor | int]:
        rows = slice(start, stop)
        part = dataclasses.replace(_copy_rows(batch, rows), n_rows=stop - start)
        result = steps.get_loss(_copy_rows(output, rows), part)
        total_weight = stop - start if part.weight is None else part.weight.sum()
        return as_output(result)["loss"], total_weight

    third = (batch.n_rows + 1) // 3
    whole_loss, whole_weight = loss_and_weight(0, batch.n_rows)
    first_loss, first_weight = loss_and_weight(0, third)
    rest_loss, rest_weight = loss_and_weight(third, batch.n_rows)
    mean = (first_loss * first_weight + rest_loss * rest_weight) / whole_weight
    return bool(whole_loss) and _are_close(whole_loss, mean)  # a loss of 0 shows nothing


def _is_near_zero(weight: torch.Tensor) -> bool:
    values = weight.detach().flatten()[-_SAMPLED_VALUES:].tolist()
    return bool(values) and max(map(abs, values)) < _NEAR_ZERO


def _copy_rows(data: Nested, rows: slice) -> Nested:
    return map_tensors(lambda x: x[rows].clone(), data)


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max())
