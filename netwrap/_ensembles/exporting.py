"""An ensemble's `to_module`, `encode` and `export`."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from netwrap._estimators.exporting import Exporting, Exports
from netwrap._export.predictor import Predictor
from netwrap._utils.nested import map_leaves, map_tensors


class ExportingEnsemble(Exports):
    """The methods that take an ensemble out of scikit-learn.

    Each member has learned its own encoding of a raw table, from its own training rows. So the
    inputs for a table have a second axis, for the members.
    """

    estimators_: list[Any]

    def _members(self) -> list[Any]:
        raise NotImplementedError

    def _shares(self) -> list[float]:
        return [1 / len(self._members())] * len(self._members())

    def _first(self) -> Exporting:
        first: Exporting = self._members()[0]
        return first

    def _takes_tables(self) -> bool:
        return bool(self._first()._fitted().schema.table)

    def _averaged(self, method: str) -> str:
        """Name the members' method whose mean gives the ensemble's `method`."""
        return "predict_proba" if hasattr(self, "predict_proba") else method

    def _check_overrides(self, method: str, params: Mapping[str, Any]) -> None:
        averaged = self._averaged(method)
        super()._check_overrides(method, params)
        super()._check_overrides(averaged, params)
        self._first()._check_overrides(averaged, params)

    def _predictor(self, method: str) -> nn.Module:
        averaged = self._averaged(method)
        votes = averaged != method
        members = [net._predictor(averaged) for net in self._members()]
        classes = [np.asarray(getattr(member.task, "classes", ())).tolist() for member in members]
        if any(own != classes[0] for own in classes):
            raise ValueError("The members have different classes. Fit each with all in `classes`.")
        return MeanPredictor(members, self._shares(), votes, self._takes_tables()).eval()

    def _inputs(self, X: Any, whole: bool = False) -> Iterator[Any]:
        if not self._takes_tables():
            return self._first()._inputs(X, whole)
        each = [net.encode(X) for net in self._members()]
        return iter([map_leaves(lambda *same: torch.stack(same, 1), *each)])

    def _metadata(self) -> dict[str, Any]:
        metadata = super()._metadata()
        if self._takes_tables():
            metadata["encoding"] = [net._fitted().schema.table for net in self._members()]
        return metadata

    def _in_full_precision(self) -> Self:
        twin = copy.copy(self)
        twin.estimators_ = [net._in_full_precision() for net in self.estimators_]
        return twin


class MeanPredictor(nn.Module):
    """The mean of the `members`' results; if it `votes`, the likeliest classes under that mean."""

    def __init__(
        self, members: list[Predictor], shares: list[float], votes: bool, stacked: bool
    ) -> None:
        super().__init__()
        self.members, self.shares, self.stacked = nn.ModuleList(members), shares, stacked
        self.task: Any = members[0].task if votes else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = []
        for i, member in enumerate(self.members):
            own, named = map_tensors(functools.partial(self._part, i), (args, kwargs))
            results.append(member(*own, **named))
        mean = map_leaves(self._mean, *results)
        return mean if self.task is None else self.task.positions(mean)

    def _part(self, i: int, x: torch.Tensor) -> torch.Tensor:
        if self.stacked and (x.ndim != 3 or x.shape[1] != len(self.shares)):
            raise ValueError(
                f"Expected the shape (rows, {len(self.shares)} members, columns), as the "
                f"ensemble's encode gives it; got {tuple(x.shape)}."
            )
        return (x[:, i] if self.stacked else x).clone()  # a module may work in place

    def _mean(self, *same: Any) -> Any:
        if not (isinstance(same[0], torch.Tensor) and same[0].is_floating_point()):
            return same[0]  # equal among the members, or `predict` refuses them
        # As differences: an exporter rounds the shares to float32, which a large mean would show.
        return same[0] + sum(w * (x - same[0]) for w, x in zip(self.shares, same, strict=True))
