"""Reading a fit's rows and targets, and building a model that is sized for them."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np
from torch.utils.data import DataLoader, Dataset

from netwrap._checks.dry_run import DryRun
from netwrap._checks.facts import infer_casts
from netwrap._checks.nodes import check_node_masks
from netwrap._checks.totals import check_totals
from netwrap._data.arguments import PASS_GROUPS, as_weights
from netwrap._data.batch import Batch, tensors
from netwrap._data.features import Features
from netwrap._data.graphs import first_graph, has_node_targets, is_graph
from netwrap._data.inputs import Arrays, Inputs, Items, Stream, check_index
from netwrap._data.padding import labels_follow_rows
from netwrap._data.rows import is_record
from netwrap._data.schema import Schema
from netwrap._data.sequences import TARGET_KEYS, Labels, are_records
from netwrap._data.source import Source, check_aligned
from netwrap._data.tables.encoding import TableEncoding
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.inference import first_rows
from netwrap._model.model import Model, reader_for
from netwrap._model.runtime import Runtime
from netwrap._model.snapshot import ignoring_errors
from netwrap._tasks.classification import Classification, SeveralLabels
from netwrap._tasks.general import Task, scan_targets
from netwrap._tasks.loss import main_output
from netwrap._tasks.positions import OneLabel, PositionLabels, per_position, per_row
from netwrap._training.state import FitCall
from netwrap._utils.types import UserData


def new_model(
    config: Config, runtime: Runtime, task: Task, data: FitCall, seed: int
) -> tuple[Model, Source, Batch | None]:
    """Read the data and build the components. Return them with all rows and the first ones."""
    if are_records(data.y) and isinstance(data.y, list) and not task.takes_objects:
        raise ValueError(
            "y has a dict for each row. Use NeuralNet with a criterion of your own; or with "
            "criterion='module', for a module that computes its loss, as a detector does."
        )
    task.listed = task.is_in_module and are_records(data.y)
    rows_are_nodes = data.y is None and has_node_targets(first_graph(data.X))
    table = _first_encoding(config, data.X, data.y)
    reader = reader_for(config, runtime, task, table, rows_are_nodes)
    inputs = reader.read(data.X)
    is_mlp = config.params["module"] is None
    features = Features(config.estimator_type.__name__)
    features.learn(inputs, flattens=is_mlp)

    def build(task: Task) -> tuple[Model, Source, Batch | None]:
        with explaining_items(inputs, config):
            source, first = learn_targets(config, task, inputs, data, is_new=True)
        seeds.seed_globals(seed, runtime.device)  # reading a dataset may have drawn numbers
        model = Model.build(config, runtime, task, Schema.of(inputs, first), seed)
        model.features = features
        return model, source, first

    # Whether a classifier has a label per token or pixel shows only while its targets are read,
    # or even only in the module's output. It then starts again with the task for such labels.
    try:
        model, source, first = build(task)
    except OneLabel:
        return build(per_row(task))
    except SeveralLabels:
        if is_mlp:  # it has one output for each row
            raise
        return build(per_position(task))
    if not is_mlp and _tags_zeros_and_ones(model, source, first):
        return build(per_position(task))
    return model, source, first


def _first_encoding(config: Config, X: UserData, y: UserData) -> TableEncoding | None:
    """Lay out all rows, as the module is built before some are held out."""
    if not config.recipes["module"].asks_for_table:
        for name in ("categorical_features", "text_features"):
            if config.params.get(name) is not None:
                raise ValueError(
                    f"{name} is set, but the module does not ask for a table. Use "
                    "module=netwrap.TabularMLP, or one whose constructor requires `cardinalities`."
                )
        return None
    if isinstance(X, Dataset | DataLoader | Mapping) or is_record(X) or X is None:
        raise ValueError(
            f"The module requires `cardinalities`, so X must be a table, not a {type(X).__name__}. "
            "For data that you have encoded, set module__cardinalities."
        )
    if config.params.get("loader__collate_fn") is not None:
        raise ValueError("A table is encoded as a whole, so loader__collate_fn would not see it.")
    check_totals(config.params, X, y)
    return TableEncoding.learn(X, config.categorical_features, config.text_features)


def _tags_zeros_and_ones(model: Model, source: Source, first: Batch | None) -> bool:
    """Tell by the output whether a matrix of 0 and 1 has a label per token, or is multilabel."""
    task = model.task
    if not (first and isinstance(task, Classification) and task.multilabel):
        return False
    sequences = [x for x in tensors(first.X) if x.ndim > 2 or not x.is_floating_point()]
    if not any(len(task.classes) in x.shape[1:] for x in sequences):
        return False
    with ignoring_errors():
        run = DryRun(model, source, first)
        infer_casts(run)
        run.look()
        return main_output(run.output).ndim > 2
    return False


def learn_targets(
    config: Config, task: Task, inputs: Inputs, data: FitCall, *, is_new: bool
) -> tuple[Source, Batch | None]:
    """Join `inputs` with their targets. Return them, and for a new model the first rows."""
    if inputs.reader.rows_are_nodes and data.trains and config.has_stock_loss:
        check_node_masks(config.params, task, first_graph(data.X))
    sample_weight = as_weights(data.sample_weight)
    balanced = isinstance(config.class_weight, str) and not data.partial

    # `y` is all targets if they are known, and `weight` goes with it.
    y: UserData = None
    weight = sample_weight
    if data.y is not None:
        if is_new:
            task.learn_names(data.y)
        y = task.read(data.y)
        check_aligned(inputs, y, weight)
    elif not isinstance(inputs, Arrays) and (balanced or _needs_scan(task, inputs, is_new)):
        y, weight = _scan(config, task, inputs, sample_weight)

    first = None
    if is_new:
        first = first_rows(inputs, config.batch_size, scanned=y is not None)
        check_index(inputs, first, is_read=not config.has_stock_loss)
        _teach_task(config, task, data, first, y, weight)
    if isinstance(task, PositionLabels) or type(y) is Labels:
        given = None if data.y is None else y
        follows = labels_follow_rows(inputs, given, task.ignore_label, not task.is_in_module)
        if is_new and isinstance(task, PositionLabels):
            task.ragged = follows

    is_cut_short = isinstance(inputs, Stream) and config.max_batches_per_epoch
    if balanced and is_cut_short and len(np.unique(y)) < (task.out_features or 0):
        raise ValueError(
            "class_weight='balanced' counts the first epoch of this stream, which lacks a class. "
            "Pass a dict of weights."
        )
    task.weigh_classes(config.class_weight, None if data.partial else y, weight)

    source = Source(inputs, task, data.y, sample_weight)
    if config.batch_groups and (data.trains or data.groups is not None):
        _check_batch_groups(config, data)
        source.batch_by(data.groups)
    if source.y is None and y is not None and not isinstance(task, PositionLabels):
        source.scanned_y = task.encode(y)
        source.scanned = (y, weight)
        source.leave_out_ignored(y)
    return source, first


def _check_batch_groups(config: Config, data: FitCall) -> None:
    if data.groups is None:
        raise ValueError(f"batch_groups=True needs fit(X, y, groups=...). {PASS_GROUPS}")
    if data.X_val is not None:
        raise ValueError(
            "X_val has no groups to batch by. Use valid_split, which keeps each group on one side; "
            "a PredefinedSplit names the rows."
        )
    if config.distributed:
        raise ValueError("batch_groups=True cannot be distributed: workers would share a group.")


def _needs_scan(task: Task, inputs: Inputs, is_new: bool) -> bool:
    """Tell whether a dataset must be read for its targets before it trains."""
    return (is_new and task.needs_all_targets) or (task.ignores_rows and isinstance(inputs, Items))


def _scan(
    config: Config, task: Task, inputs: Inputs, sample_weight: np.ndarray | None
) -> tuple[UserData, np.ndarray | None]:
    """Read a dataset's targets, and return them with their weights."""
    y, items_weight = scan_targets(inputs, task, config.batch_size, config.max_batches_per_epoch)
    # Labels per position come back without their rows, so weights by row do not go with them.
    if sample_weight is None or isinstance(task, PositionLabels):
        return y, items_weight
    if items_weight is None:
        return y, sample_weight
    return y, sample_weight * items_weight


def _teach_task(
    config: Config, task: Task, data: FitCall, first: Batch, y: UserData, weight: np.ndarray | None
) -> None:
    """Let a new task learn from all targets `y`, or without them from those of the first rows."""
    sample = y
    if y is None and first.y is not None:
        sample = task.read(first.y)
    if sample is None and data.trains and config.requires_y:
        name = config.estimator_type.__name__
        raise ValueError(
            f"{name} requires y to be passed, but the target y is None. Only a Dataset or "
            f"a DataLoader brings its own: in items (x, y), or in dicts under {TARGET_KEYS}."
        )

    if y is None:
        task.learn_from_sample(sample)
    else:
        task.learn(y, weight)
        if config.params.get("classes") is not None and not data.partial:
            task.accept_codes(y)

    graphs_have_targets = is_graph(first.X) and data.y is None and sample is not None
    if graphs_have_targets and len(first.y) not in (0, first.n_rows):
        raise ValueError(
            f"A graph has one target, or each node has, but {first.n_rows} such rows have a y of "
            f"shape {tuple(first.y.shape)}. Give a graph's targets the shape (1, ...), or an entry "
            "for each node. Labels per edge are not supported."
        )
    task.listed = task.is_in_module and are_records(sample)


@contextlib.contextmanager
def explaining_items(inputs: Inputs, config: Config) -> Iterator[None]:
    """Add to an error how `X` was read: in a dataset, a second input passes for a target."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        with contextlib.suppress(Exception):  # reading may be what failed
            hint = _hint_at_items(error, inputs, first_rows(inputs, config.batch_size))
            if hint is not None:
                error.args = (f"{error}\n{hint}",)
        raise


def _hint_at_items(error: Exception, inputs: Inputs, first: Batch) -> str | None:
    is_wrong_call = isinstance(error, TypeError) and "argument" in str(error)
    if is_wrong_call and isinstance(first.X, Mapping):
        return f"A dict's entries go to forward by name: {', '.join(first.X)}."
    if isinstance(inputs, Arrays):
        if is_wrong_call and isinstance(first.X, tuple):
            return "A tuple's entries go to forward as an argument each."
        return None
    if first.weight is not None or first.index is not None or isinstance(error, TypeError):
        return (
            "The dataset's items are read as (x, y), (x, y, weight) or (x, y, index). If they hold "
            "several inputs, nest those: ((a, b), y)."
        )
    return None
