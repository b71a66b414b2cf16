"""Several outputs by name, each with its target and its criterion."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._data.columns import column_names
from netwrap._data.rows import Rows
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss, Term
from netwrap._utils.params import with_prefix
from netwrap._utils.types import Nested, Params, State, UserData

# Takes a head's task, a function that picks its part of an output, its targets and its loss.
_Inspector = Callable[[Task, Callable[[Nested], Nested], Nested, Loss], None]


def are_heads(criterion: object) -> bool:
    """Tell whether `criterion` is a dict with one for each head."""
    if type(criterion) is not dict or not criterion:
        return False
    return all(isinstance(name, str) and callable(x) for name, x in criterion.items())


class HeadLosses(Loss):
    """The criteria of the heads, and their weights in the sum."""

    def __init__(
        self,
        criteria: Mapping[str, object],
        weights: Mapping[str, float] | None,
        has_stock_sum: bool,
    ) -> None:
        super().__init__(criteria)
        self.has_stock_sum = has_stock_sum  # or else the user's step may combine them otherwise
        self.heads = {name: Loss(criterion) for name, criterion in criteria.items()}
        self.weights = dict.fromkeys(criteria, 1.0) | dict(weights or {})

    def terms(self, batch: Batch) -> Iterator[Term]:
        if not self.has_stock_sum:
            return
        for name, loss in self.heads.items():
            total_weight = loss.total_weight(_batch_of_head(batch, name))
            yield Term(f"{name}_loss", self.weights[name], total_weight)


class Heads(Task):
    """Each head is a general task.

    Without the stock loss, the user's `get_loss` may read more fields of `y` and change the sum.
    The module's outputs then need not follow from the targets, so it is not told their sizes.
    """

    def __init__(
        self, criteria: Mapping[str, object], settings: Params, has_stock_loss: bool
    ) -> None:
        super().__init__()
        self.names = list(criteria)
        self.has_stock_loss = has_stock_loss
        self._tasks = {name: Task() for name in criteria}
        for name, task in self._tasks.items():
            task.expect(criteria[name], with_prefix(settings, name))

    @property
    def n_outputs(self) -> int | dict[str, int] | None:
        sizes = {name: head.get("out_features") for name, head in self.heads.items()}
        if not sizes or None in sizes.values():
            return self.out_features
        return {name: size for name, size in sizes.items() if size is not None}

    def read(self, y: UserData) -> Nested:
        y = y.data if isinstance(y, Rows) else y
        given = _field_names(y)
        is_complete = set(given) >= set(self.names)
        has_more = len(set(given)) > len(self.names)
        if not is_complete or (has_more and self.has_stock_loss):
            raise ValueError(
                f"The criterion has the heads {self.names}, so y must be a dict or a frame with "
                f"just those names; got {given or type(y).__name__}."
            )
        names = self.names if self.has_stock_loss else given
        return super().read({name: y[name] for name in names})

    def learn(self, y: Nested, weight: np.ndarray | None) -> None:
        self._learn_sizes(y, lambda task, targets: task.learn(targets, weight))

    def learn_from_sample(self, y: Nested) -> None:
        self._learn_sizes(y, Task.learn_from_sample)

    def _learn_sizes(self, y: Nested, learn: Callable[[Task, Nested], None]) -> None:
        if y is None or not self.has_stock_loss:
            return
        heads = {}
        for name, task in self._tasks.items():
            learn(task, y[name])
            heads[name] = {"out_features": task.out_features}
        self.heads = heads

    def read_criterion(self, loss: Loss) -> None:
        if not (self.has_stock_loss and isinstance(loss, HeadLosses)):
            return
        for name, head_loss in loss.heads.items():
            if head_loss.sums:
                raise ValueError(
                    f"The criterion of {name!r} must be a mean; scale it by loss_weights."
                )
        for name, head_loss in loss.heads.items():
            if not hasattr(head_loss.criterion, "parameters"):
                continue
            if any(parameter.requires_grad for parameter in head_loss.criterion.parameters()):
                raise ValueError(
                    f"The criterion of {name!r} has parameters, which would not be trained. "
                    "Move them into the module, or write one criterion for all heads."
                )

    def inspect_heads(self, inspect: _Inspector, output: Nested, y: Nested, loss: Loss) -> None:
        """Let `inspect` show each head's task its part of the output."""
        if y is None or not isinstance(loss, HeadLosses):
            return
        for name, head_loss in loss.heads.items():
            if not self.has_stock_loss and _find_head(output, name) is None:
                continue  # the user's `get_loss` may rearrange the output before it calls `super`
            task = Task()
            inspect(task, functools.partial(_head_of, name=name), y[name], head_loss)
            found = {**self.heads.get(name, {}), "output": task.output, "reshaped": task.reshaped}
            self.heads = {**self.heads, name: found}  # a new dict, as copies share the old one

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> Nested:
        assert isinstance(loss, HeadLosses)
        entries: dict[str, torch.Tensor] = {}
        for name, head_loss in loss.heads.items():
            part = _head_of(output, name)
            if batch.y is None:
                raise ValueError(
                    f"The criterion needs targets: pass y, with the names {self.names}."
                )
            task = _task_of_head(self.heads.get(name, {}))
            try:
                entries[f"{name}_loss"] = task.loss(head_loss, part, _batch_of_head(batch, name))
            except ValueError as error:
                raise ValueError(f"Head {name!r}: {error}") from error
        terms = zip(loss.weights.values(), entries.values(), strict=True)
        return {"loss": sum(weight * value for weight, value in terms), **entries}


def _field_names(y: UserData) -> list[str]:
    if isinstance(y, Mapping):
        return list(y)
    record_fields = getattr(getattr(y, "dtype", None), "names", None)
    return list(record_fields) if record_fields else list(column_names(y))


def _task_of_head(head: State) -> Task:
    """Return a task that knows what the dry run has found out about a head."""
    task = Task()
    task.output = head.get("output", "auto")
    task.reshaped = head.get("reshaped")
    return task


def _batch_of_head(batch: Batch, name: str) -> Batch:
    return Batch(None, batch.y[name], batch.weight, batch.n_rows)


def _find_head(output: Nested, name: str) -> Nested:
    """Look a head up in a dict, a named tuple or any other object."""
    if isinstance(output, Mapping):
        return output.get(name)
    if hasattr(output, "_asdict"):
        return output._asdict().get(name)
    return getattr(output, "__dict__", {}).get(name)


def _head_of(output: Nested, name: str) -> Nested:
    part = _find_head(output, name)
    if part is None:
        got = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(f"The module must return a dict with the head {name!r}, but gave {got}.")
    return part
