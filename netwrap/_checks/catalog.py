"""The checks of the dry run, in their order. `names.py` lists these and all others."""

from collections.abc import Callable

from netwrap._checks import collate, data, loss, module, output, scale
from netwrap._checks.dry_run import DryRun
from netwrap._checks.inference import infer, infer_casts
from netwrap._checks.names import is_skipped, refuse
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import Source
from netwrap._model.model import Model
from netwrap._model.module_loss import ModuleLoss

# A check returns the cause and a remedy, or `None` if all is well or it has made it so.
Check = Callable[[DryRun], str | None]

# For any module that meets its first rows, also one that only predicts.
OF_OUTPUT: list[Check] = [
    output.softmax_axis,
    output.output_kind,
    output.class_order,
]
OF_TRAINING: list[Check] = [
    collate.collate_order,
    collate.collate_shift,
    data.merged_ids,
    data.void_label,
    data.masked_labels,
    module.unregistered_weights,
    module.no_gradient,
    module.batch_first,
    output.one_sided_logit,
    loss.broadcast,
    loss.ignored_class,
    loss.double_softmax,
    loss.single_column,
    loss.shifted_labels,
    loss.weighted_criterion,
    scale.negative_targets,
    loss.untrained_output,
    scale.target_scale,
    scale.output_range,
]


def examine(run: DryRun) -> None:
    """Learn the facts of a dry run, and run the checks. The modules must be in eval mode."""
    model = run.model
    params = model.config.params
    try:
        infer(run)
        for check in OF_OUTPUT + OF_TRAINING if run.trains else OF_OUTPUT:
            if not is_skipped(params, check.__name__) and (problem := check(run)):
                refuse(params, check.__name__, problem)
    except Exception as error:
        if not model.progress.step:  # so that the next call is refused too
            model.schema.is_probed = False
            model.task.forget_output(params)
        is_unused = not isinstance(model.loss, ModuleLoss) and run.output is None
        if is_unused and "labels" in ModuleLoss(run.module).names:  # as an encoder-decoder needs
            error.add_note(f"The module can compute its own loss. {loss.USE_MODULE_LOSS}")
        raise


def before_predicting(model: Model, inputs: Inputs) -> None:
    """Check rows to predict, and show some to a module that has seen none."""
    if problem := collate.sorted_rows(inputs):
        refuse(model.config.params, "collate_order", problem)
    if model.task.knows_output and (model.schema.is_probed or model.schema.casts):
        return
    with model.evaluating():
        run = _dry_run(model, Source(inputs), any_order=False)
        if model.task.knows_output:
            infer_casts(run)
        else:
            examine(run)


def before_evaluating(model: Model, source: Source) -> None:
    """Check rows to measure, and show some to a module or a criterion that has seen none."""
    if source.y is not None and (problem := collate.sorted_rows(source.inputs)):
        refuse(model.config.params, "collate_order", problem)
    if not (model.schema.is_probed or model.config.overrides("valid_step", "valid_epoch")):
        with model.evaluating():
            examine(_dry_run(model, source, any_order=True))


def _dry_run(model: Model, source: Source, *, any_order: bool) -> DryRun:
    """Take a few rows, of which the coming pass loses none."""
    inputs = source.inputs
    first = None
    if isinstance(inputs, Stream):
        first = inputs.peek_in_order(model.chunk_rows(inputs), any_order=any_order)
    return DryRun(model, source, first)
