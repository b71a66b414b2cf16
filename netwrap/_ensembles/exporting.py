"""An ensemble's `to_module`, `encode` and `export`."""

import copy
from collections.abc import Iterator
from typing import Any, Self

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

    def _first(self) -> Exporting:
        first: Exporting = self._members()[0]
        return first

    def _takes_tables(self) -> bool:
        return bool(self._first()._fitted().schema.table)

    def _predictor(self, method: str) -> nn.Module:
        votes = method == "predict" and hasattr(self, "predict_proba")
        members = [net._predictor("predict_proba" if votes else method) for net in self._members()]
        return MeanPredictor(members, votes, stacked=self._takes_tables()).eval()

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
        twin.estimators_ = [net._in_full_precision() for net in self._members()]
        return twin


class MeanPredictor(nn.Module):
    """The mean of the `members`' results; if it `votes`, the likeliest classes under that mean."""

    def __init__(self, members: list[Predictor], votes: bool, stacked: bool) -> None:
        super().__init__()
        self.members, self.task = nn.ModuleList(members), members[0].task if votes else None
        self.stacked = stacked

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = []
        for i, member in enumerate(self.members):
            own = [x[:, i] for x in args] if self.stacked else args
            own, named = map_tensors(torch.clone, (own, kwargs))  # a module may work in place
            results.append(member(*own, **named))
        mean = map_leaves(_mean, *results)
        return mean if self.task is None else self.task.positions(mean)


def _mean(*same: Any) -> Any:
    # Other values are equal among the members, or `predict` refuses them.
    is_float = isinstance(same[0], torch.Tensor) and same[0].is_floating_point()
    return torch.stack(same).mean(0) if is_float else same[0]
