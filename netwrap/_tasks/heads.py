"""Several outputs by name, each with its own target and criterion."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from netwrap._data.batch import Batch
from netwrap._data.columns import column_names
from netwrap._data.rows import Rows
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss
from netwrap._utils.params import with_prefix


def are_heads(criterion: Any) -> bool:
    """Tell whether `criterion` is a dict with one for each head."""
    is_dict = type(criterion) is dict and len(criterion) > 0
    return is_dict and all(isinstance(k, str) and callable(x) for k, x in criterion.items())


class HeadLosses(Loss):
    """The criteria of the heads, and their weights in the sum."""

    def __init__(
        self, criteria: Mapping[str, Any], weights: Mapping[str, float] | None, is_stock: bool
    ) -> None:
        super().__init__(criteria)
        self.is_stock = is_stock  # else the user's step may sum the heads in its own way
        self.heads = {name: Loss(criterion) for name, criterion in criteria.items()}
        self.weights = dict.fromkeys(criteria, 1.0) | dict(weights or {})

    def terms(self, batch: Batch) -> Iterator[tuple[str, float, Any]]:
        for name, loss in self.heads.items() if self.is_stock else ():
            own = Batch(None, batch.y[name], batch.weight, batch.n_rows)
            yield f"{name}_loss", self.weights[name], loss.total_weight(own)


class Heads(Task):
    """Each head is a task of its own. Unless `is_stock`, the user's step may do as it likes."""

    def __init__(
        self, criteria: Mapping[str, Any], settings: Mapping[str, Any], is_stock: bool
    ) -> None:
        super().__init__()
        self.names, self.is_stock = list(criteria), is_stock
        self._tasks = {name: Task() for name in criteria}
        for name, task in self._tasks.items():
            task.expect(criteria[name], with_prefix(settings, name))

    def read(self, y: Any) -> Any:
        y = y.data if isinstance(y, Rows) else y
        if not self.is_stock:
            return super().read(y)
        fields = getattr(getattr(y, "dtype", None), "names", None)
        given = list(y) if isinstance(y, Mapping) else list(fields or column_names(y))
        if set(given) != set(self.names):
            raise ValueError(
                f"The criterion has the heads {self.names}, so y must be a dict or a frame with "
                f"just those names; got {given or type(y).__name__}."
            )
        return super().read({name: y[name] for name in self.names})

    def learn(self, y: Any, weight: Any) -> None:
        self._size(y, lambda task, own: task.learn(own, weight))

    def learn_from_sample(self, y: Any) -> None:
        self._size(y, Task.learn_from_sample)

    def _size(self, y: Any, learn: Callable[[Task, Any], None]) -> None:
        if y is None or not self.is_stock:
            return learn(Task(), None) if isinstance(y, Mapping) else super().learn(y, None)
        tasks = self._tasks
        for name, task in tasks.items():
            learn(task, y[name])
        self.heads = {name: {"out_features": task.out_features} for name, task in tasks.items()}

    @property
    def n_outputs(self) -> Any:
        sizes = {name: head.get("out_features") for name, head in self.heads.items()}
        return (
            (None if None in sizes.values() else sizes or None)
            if self.is_stock
            else self.out_features
        )

    def read_criterion(self, loss: Loss) -> None:
        if self.is_stock and isinstance(loss, HeadLosses):
            for name in (name for name, own in loss.heads.items() if own.sums):
                raise ValueError(
                    f"The criterion of {name!r} must be a mean; scale it by loss_weights."
                )
            for name, own in loss.heads.items():
                if any(p.requires_grad for p in getattr(own.criterion, "parameters", list)()):
                    raise ValueError(
                        f"The criterion of {name!r} has parameters, which would not be trained. "
                        "Move them into the module, or write one criterion for all heads."
                    )

    def inspect_heads(self, inspect: Callable[..., None], output: Any, y: Any, loss: Loss) -> None:
        """Let `inspect` show each head's task its part of the output."""
        if not (isinstance(loss, HeadLosses) and (self.is_stock or isinstance(y, Mapping))):
            return
        for name, own in loss.heads.items() if y is not None else ():
            if self.is_stock or (name in y and _part(output, name, needed=False) is not None):
                task = Task()
                inspect(task, lambda whole, name=name: _part(whole, name), y[name], own)
                found = {"output": task.output, "reshaped": task.reshaped}
                self.heads = {**self.heads, name: self.heads.get(name, {}) | found}

    def loss(self, loss: Loss, output: Any, batch: Batch) -> Any:
        assert isinstance(loss, HeadLosses)
        entries: dict[str, torch.Tensor] = {}
        for name, own in loss.heads.items():
            task, part = Task(), _part(output, name)
            vars(task).update(self.heads.get(name, ()))
            if batch.y is None:
                raise ValueError(
                    f"The criterion needs targets: pass y, with the names {self.names}."
                )
            try:
                value = task.loss(own, part, Batch(None, batch.y[name], batch.weight, batch.n_rows))
            except ValueError as error:
                raise ValueError(f"Head {name!r}: {error}") from error
            entries[f"{name}_loss"] = value
        terms = zip(loss.weights.values(), entries.values(), strict=True)
        return {"loss": sum(weight * value for weight, value in terms), **entries}


def _part(output: Any, name: str, needed: bool = True) -> Any:
    fields = output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
    part = (output if isinstance(output, Mapping) else fields).get(name)
    if part is None and needed:
        got = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ValueError(f"The module must return a dict with the head {name!r}, but gave {got}.")
    return part
