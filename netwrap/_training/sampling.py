"""Samplers that the user's functions make for the training rows of each fit."""

from collections.abc import Callable, Iterable

import numpy as np
from torch.utils.data import Dataset, Subset

from netwrap._data.arguments import PASS_GROUPS, checked_groups
from netwrap._data.columns import on_host
from netwrap._data.inputs import Items, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source
from netwrap._model import seeds
from netwrap._tasks.general import scan_targets
from netwrap._training.state import FitState
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import signature
from netwrap._utils.types import Nested, Params, UserData

SAMPLERS = ("sampler", "batch_sampler")


def make_samplers(fit: FitState, train: Source) -> Params:
    """Call the `loader__` samplers that are functions, for the training rows."""
    options = train.inputs.reader.loader
    functions = {name: options[name] for name in SAMPLERS if _is_function(options.get(name))}
    if not functions:
        return {}
    if isinstance(train.inputs, Stream):
        raise ValueError("A sampler needs rows to draw from. Pass arrays or a Dataset as X.")
    model = fit.model
    seeds.enter_stream(model.progress.seed, seeds.SPLIT, model.runtime.device)  # for their draws
    offered = {"dataset": _dataset, "y": _targets, "groups": _groups}
    made = {}
    for name, function in functions.items():
        declared = signature(function).parameters
        bound = getattr(function, "keywords", ())  # by a `functools.partial`
        wanted = [key for key in offered if key in declared and key not in bound]
        _check_arguments(name, function, wanted)
        made[name] = function(**{key: offered[key](fit, train) for key in wanted})
        if not isinstance(made[name], Iterable) or iter(made[name]) is made[name]:
            raise TypeError(
                f"The function in loader__{name} must return a sampler or a list, which each epoch "
                f"reads again; got a {type(made[name]).__name__}."
            )
    return made


def _is_function(value: object) -> bool:
    return callable(value) and (isinstance(value, type) or not isinstance(value, Iterable))


def _check_arguments(name: str, function: Callable[..., object], wanted: list[str]) -> None:
    try:
        signature(function).bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise TypeError(
            f"The function in loader__{name} gets only `dataset`, `y` and `groups`, by these "
            f"names: {error}."
        ) from None


def _dataset(fit: FitState, train: Source) -> Dataset[Nested]:
    if isinstance(train.inputs, Items):
        return Subset(train.inputs.original, train.rows().tolist())
    return _TrainingRows(train)


def _targets(fit: FitState, train: Source) -> UserData:
    task = fit.model.task
    if train.raw_y is not None:
        y = task.read(train.raw_y)
    elif isinstance(train.inputs, Items):
        y, _ = train.scanned
        if y is None:
            y, _ = scan_targets(train.inputs, task, fit.model.config.batch_size, None)
    else:
        y = None
    if y is None:
        raise ValueError("The sampler's function takes y, but these rows have no targets.")
    return select_fields(on_host(y), train.rows())


def _groups(fit: FitState, train: Source) -> np.ndarray:
    if fit.data.groups is None:
        raise ValueError(f"The sampler's function takes groups, but fit got none. {PASS_GROUPS}")
    return checked_groups(fit.data.groups, train.n_all())[train.rows()]


class _TrainingRows(Dataset[Nested]):
    """Rows of arrays as the items `(x, y)`, or `x`. A classifier's `y` is a position."""

    def __init__(self, train: Source) -> None:
        self._train = train
        self._rows = train.rows()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> Nested:
        rows = self._rows[[position]]
        (x,) = self._train.inputs.items(rows)  # type: ignore[union-attr]
        if self._train.y is None:
            return x
        targets = self._train.take_from(self._train.y, rows)
        return x, map_leaves(lambda y: y[0], targets, is_leaf=lambda y: isinstance(y, list))
