"""A new model, sized for the data of its first fit."""

import contextlib
from collections.abc import Iterator, Mapping

from netwrap._checks.dry_run import DryRun
from netwrap._checks.inference import infer_casts
from netwrap._data.batch import Batch
from netwrap._data.casts import tensors
from netwrap._data.features import Features
from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.schema import Schema
from netwrap._data.source import Source
from netwrap._data.targets import are_records
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.model import Model
from netwrap._model.parts import reader_for
from netwrap._model.probing import first_rows
from netwrap._model.runtime import Runtime
from netwrap._model.trials import ignoring_faults
from netwrap._tasks.classification import Classification, SeveralLabels
from netwrap._tasks.general import Task
from netwrap._tasks.loss import main_output
from netwrap._tasks.positions import per_position
from netwrap._training.state import FitCall
from netwrap._training.tables import first_encoding
from netwrap._training.targets import learn_targets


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
    inputs = reader_for(config, runtime, task, first_encoding(config, data.X)).read(data.X)
    features, is_flat = Features(config.estimator_type.__name__), config.params["module"] is None
    features.learn(inputs, flattens=is_flat)

    def build(task: Task) -> tuple[Model, Source, Batch | None]:
        with explaining_items(inputs, config):
            source, first = learn_targets(config, task, inputs, data, is_new=True)
        seeds.seed_globals(seed, runtime.device)
        model = Model.build(config, runtime, task, Schema.of(inputs, first), seed)
        model.features = features
        return model, source, first

    try:
        built = build(task)
        if is_flat or not _tags_zeros_and_ones(*built):
            return built
    except SeveralLabels:
        if is_flat:
            raise
    return build(per_position(task))


def _tags_zeros_and_ones(model: Model, source: Source, first: Batch | None) -> bool:
    """Tell by the output whether a matrix of 0 and 1 has a label per token, or is multilabel."""
    task = model.task
    if not (first and isinstance(task, Classification) and task.multilabel):
        return False
    sequences = [x for x in tensors(first.X) if x.ndim > 2 or not x.is_floating_point()]
    if not any(len(task.classes) in x.shape[1:] for x in sequences):
        return False
    with ignoring_faults():
        run = DryRun(model, source, first)
        infer_casts(run)
        run.look()
        return main_output(run.output).ndim > 2
    return False


@contextlib.contextmanager
def explaining_items(inputs: Inputs, config: Config) -> Iterator[None]:
    """Add to an error how `X` was read: in a dataset, a second input passes for a target."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        with contextlib.suppress(Exception):  # reading may be what failed
            first, hint = first_rows(inputs, config.batch_size), None
            is_call = isinstance(error, TypeError) and "argument" in str(error)
            if is_call and isinstance(first.X, Mapping):
                hint = f"A dict's entries go to forward by name: {', '.join(first.X)}."
            elif isinstance(inputs, Arrays):
                is_spread = is_call and isinstance(first.X, tuple)
                hint = "A tuple's entries go to forward as an argument each." if is_spread else None
            elif first.weight is not None or isinstance(error, TypeError):
                hint = (
                    "The dataset's items are read as (x, y) or (x, y, weight). If they hold "
                    "several inputs, nest those: ((a, b), y)."
                )
            error.args = (f"{error}\n{hint}",) if hint else error.args
        raise
