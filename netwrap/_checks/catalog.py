"""The list of all checks, the error that each ends in, and running those of the dry run."""

from collections.abc import Callable, Collection
from typing import TypeAlias, TypeVar

from netwrap._checks import data, loss, module, scale
from netwrap._checks.dry_run import DryRun
from netwrap._checks.facts import infer, infer_casts
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import Source
from netwrap._model.model import Model
from netwrap._model.module_loss import ModuleLoss
from netwrap._utils.errors import did_you_mean
from netwrap._utils.params import HasParams
from netwrap._utils.types import Params

Estimator = TypeVar("Estimator", bound=HasParams)

# A check returns the cause and a remedy, or `None` if all is well or it has made it so.
# Its function's name is the one that users put in `skip_checks`.
Check: TypeAlias = Callable[[DryRun], str | None]

# For any module that meets its first rows, also one that only predicts.
OF_OUTPUT: list[Check] = [
    module.softmax_axis,
    module.output_kind,
    module.class_order,
]
# Before the first step. They run in this order.
OF_TRAINING: list[Check] = [
    data.collate_order,
    data.collate_shift,
    data.merged_ids,
    data.void_label,
    data.masked_labels,
    module.unregistered_weights,
    module.no_gradient,
    module.batch_first,
    module.one_sided_logit,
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

# docs/promises.md describes each.
NAMES = (
    *(check.__name__ for check in OF_OUTPUT + OF_TRAINING),
    # When a raw table or a graph is read: `totals.py` and `nodes.py`.
    "totals_row",
    "node_mask",
    # When rows are held out: `leaks.py` and `pipelines.py`.
    "time_order",
    "oversampling",
    "untransformed_rows",
    # Where their evidence first appears: in the loop, a callback, an ensemble or `save`.
    "own_step",
    "same_start",
    "batch_settings",
    "eval_dropout",
    "monitor_direction",
    "gan_monitor",
    "schedule_length",
    "augment_targets",
    "augment_scale",
    "extra_rows_scale",
    "unused_method",
    "overridden_method",
    "unsaved_state",
    "averaged_weights",
    "lost_hooks",
)


# Refusing, and `skip_checks`


def refuse(params: Params, name: str, cause_and_remedy: str) -> None:
    """Raise the error of the check `name`, unless the estimator's parameters turn it off."""
    if not is_skipped(params, name):
        raise ValueError(f"{cause_and_remedy} If it is meant, set skip_checks=[{name!r}]")


def is_skipped(params: Params, name: str) -> bool:
    """Tell whether an estimator's parameters turn the check `name` off."""
    assert name in NAMES, name
    skipped = params.get("skip_checks")
    if not skipped:
        return False
    return skipped == "all" or name in skipped


def also_skipping(net: Estimator, skip_checks: Collection[str] | None) -> Estimator:
    """Add a wrapper's `skip_checks` to those of its copy of a net."""
    check_names(skip_checks)
    if not skip_checks:
        return net
    of_net = net.get_params().get("skip_checks")
    if not of_net:
        of_net = []
    check_names(of_net)
    if "all" in (of_net, skip_checks):
        return net.set_params(skip_checks="all")
    return net.set_params(skip_checks=[*of_net, *skip_checks])


def check_names(skip_checks: object) -> None:
    """Refuse a value of `skip_checks` that names no checks."""
    if skip_checks is None or (isinstance(skip_checks, str) and skip_checks == "all"):
        return
    if not isinstance(skip_checks, list | tuple | set | frozenset):
        raise ValueError(
            f"skip_checks must be a list of names, 'all' or None, got {skip_checks!r}."
        )
    for name in skip_checks:
        if name not in NAMES:
            hint = did_you_mean(str(name), NAMES)
            if not hint:
                hint = f" The checks are {', '.join(NAMES)}."
            raise ValueError(f"skip_checks has {name!r}, which is no check.{hint}")


# Running the checks of the dry run


def examine(run: DryRun) -> None:
    """Learn the facts of a dry run, and run the checks. The modules must be in eval mode."""
    model = run.model
    params = model.config.params
    checks = OF_OUTPUT + OF_TRAINING if run.trains else OF_OUTPUT
    try:
        infer(run)
        for check in checks:
            if is_skipped(params, check.__name__):
                continue
            if problem := check(run):
                refuse(params, check.__name__, problem)
    except Exception as error:
        if not model.progress.step:  # so that the next call is refused too
            model.schema.is_probed = False
            model.task.forget_output(params)
        # An encoder-decoder fails without its labels, which it gets only for its own loss.
        failed_without_labels = run.output is None and not isinstance(model.loss, ModuleLoss)
        if failed_without_labels and "labels" in ModuleLoss(run.module).names:
            error.add_note(f"The module can compute its own loss. {loss.USE_MODULE_LOSS}")
        raise


def before_predicting(model: Model, inputs: Inputs) -> None:
    """Check rows to predict, and show some to a module that has seen none."""
    if problem := data.sorted_rows(inputs):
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
    if source.y is not None and (problem := data.sorted_rows(source.inputs)):
        refuse(model.config.params, "collate_order", problem)
    if model.schema.is_probed or model.config.overrides("valid_step", "valid_epoch"):
        return
    with model.evaluating():
        examine(_dry_run(model, source, any_order=True))


def _dry_run(model: Model, source: Source, *, any_order: bool) -> DryRun:
    """Take a few rows, of which the coming pass loses none."""
    inputs = source.inputs
    first = None
    if isinstance(inputs, Stream):
        first = inputs.peek_in_order(model.chunk_rows(inputs), any_order=any_order)
    return DryRun(model, source, first)
