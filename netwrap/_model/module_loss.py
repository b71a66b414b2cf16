"""`criterion="module"`: the module gets the targets, and returns its own loss."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.targets import IGNORED
from netwrap._model.dropout import DropoutSwitch
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.modes import EvalMode, ModeLock
from netwrap._model.reduction import Count, Losses, WatchLosses, compare_rows, labels_of
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._tasks.loss import Loss, main_output
from netwrap._utils.accumulators import per_weight
from netwrap._utils.nested import PerRow, leaves, map_tensors
from netwrap._utils.params import keywords

_NAMES = ("labels", "targets", "target", "label", "y")


class ModuleLoss(Loss):
    """Calls `module` with a batch's targets, and weighs batches as its loss weighs their rows."""

    def __init__(self, module: nn.Module, predicts: bool = False) -> None:
        super().__init__("module")
        self.module = module
        self.predicts = predicts  # as a classifier's must, without targets
        self.names, self.takes_more = keywords(module.forward)
        self.is_known = False  # whether `learn` has seen a batch
        self.ignored = IGNORED  # the label that the module skips
        self.count: Count | None = Count()  # what the loss averages over; `None` for rows
        self.summed: set[str] = set()  # the module's scalars that are sums over the rows
        self.prompt_length = 0  # outputs before that of the first label

    @property
    def skipped(self) -> int:
        """The labels at each row's start that nothing predicts: 1 for a causal model."""
        return self.count.skipped if self.count else 0

    def learn(self, batch: Batch) -> None:
        """Try on a batch which labels the module's loss counts, and whether it sums."""
        labels = labels_of(batch)
        if labels is not None and not (self.predicts or (labels >= 0).any()):
            return  # no label is known to be a valid one, so a later batch must tell
        self.is_known = True
        self.count = None
        tensors = itertools.chain(self.module.parameters(), leaves(batch))
        device = next(filter(torch.is_tensor, tensors)).device
        with (
            ignoring_faults(),  # what was found before a fault stands
            EvalMode([self.module], ModeLock()),
            undisturbed([self.module], device),
            torch.no_grad(),
            DropoutSwitch(on=False),
            WatchLosses() as watch,
        ):
            self._learn_from_calls(_without_ignored(batch), watch)
            self.summed, self.count = compare_rows(self._losses, batch, self.count)
        self.sums = "loss" in self.summed

    def _learn_from_calls(self, batch: Batch, watch: WatchLosses) -> None:
        """Read what torch's losses get. This also serves a batch that cannot be cut into rows."""
        loss = self._losses(batch).get("loss")
        if loss and batch.n_rows > 1 and math.isclose(loss, sum(watch.sums), rel_tol=1e-3):
            self.summed = {"loss"}
        labels = labels_of(batch)
        if labels is None:
            return
        for each in watch.cross_entropies:
            count = each.count(labels)
            if count or self.count is None:
                self.ignored = each.ignored
                self.count = count
                self.prompt_length = each.prompt_length(labels)

    def _losses(self, batch: Batch) -> Losses:
        batch = map_tensors(torch.clone, batch)  # the module may work in place
        output = with_gradients_if_needed(call, self._bound(batch), batch.X)
        return {name: float(value) for name, value in losses_in(output).items()}

    def output(self, batch: Batch) -> Any:
        """Run the module on a batch with its targets."""
        if not self.is_known:
            self.learn(batch)
        output = call(self._bound(batch), batch.X)
        return PerRow(output) if type(output) is list and type(batch.y) is PerRow else output

    def of(self, output: Any, batch: Batch) -> dict[str, Any]:
        """Return the loss in the module's `output`, and its parts if it has several."""
        if batch.weight is not None:
            raise ValueError(
                "With criterion='module' the module averages its own loss, so sample and class "
                "weights cannot apply. Set a criterion, or draw by weight with loader__sampler."
            )
        entries = losses_in(output)
        if not entries and not self.module.training:  # a detector gives its losses in training only
            with self._as_in_training():
                entries = losses_in(self.output(batch))
        if not entries:
            raise ValueError(
                "With criterion='module' the module must return its loss: a scalar, a dict of "
                f"them, or an output with `loss`. It returned a {type(output).__name__} without one"
                + (
                    "; pass y, which for a language model is X, with -100 for padding."
                    if batch.y is None
                    else "."
                )
            )
        count = self._count(batch)
        if count is not None:  # a mean over no labels is NaN, though its gradients are 0
            entries = {name: value.where(count > 0, 0) for name, value in entries.items()}
        for name in entries:
            if name in self.summed and name != "loss":  # the history takes these for means
                entries[name] = per_weight(entries[name], self.total_weight(batch))
        if type(output) is tuple and len(output) > 1 and _is_scalar(output[0]):
            return {**entries, "y_pred": output[1:]}
        if self.predicts and _is_scalar(output) and not self.module.training:
            return {**entries, "y_pred": call(self.module, batch.X)}
        return entries

    def aligned(self, output: Any, y: Any) -> tuple[Any, Any]:
        """Pair a causal model's logits with the labels that they predict."""
        if not ((self.skipped or self.prompt_length) and isinstance(y, torch.Tensor)):
            return output, y
        y = y[:, self.skipped :]
        return main_output(output)[:, self.prompt_length : self.prompt_length + y.shape[1]], y

    def total_weight(self, batch: Batch, plain_labels: bool = False) -> float | torch.Tensor:
        count = self._count(batch) if batch.n_rows else None
        return batch.n_rows if count is None else count

    def _bound(self, batch: Batch) -> Callable[..., Any]:
        y, names = batch.y, self.names
        if (labels := labels_of(batch)) is not None and y is not None:
            y = labels if self.ignored == IGNORED else labels.where(labels != IGNORED, self.ignored)
        if y is None or (len(names) == 1 and is_graph(batch.X)):  # X holds the targets
            return self.module
        if isinstance(y, Mapping) and set(y) <= set(names):
            return functools.partial(self.module, **y)
        name = next((name for name in _NAMES if name in names[1:]), self.takes_more and "labels")
        if not name:
            raise ValueError(
                f"With criterion='module' the module gets the targets, but its forward takes only "
                f"{names}. Give it the argument `labels=None` or `targets=None`."
            )
        return functools.partial(self.module, **{name: y})

    def _count(self, batch: Batch) -> torch.Tensor | None:
        return self.count.of(batch) if self.count else None

    @contextlib.contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """Switch the parts that hold others, so that norms and dropout of any kind stay as is."""
        layers = [x for x in self.module.modules() if x is self.module or any(x.children())]
        layers = [x for x in layers if not type(x).__module__.startswith("torch.nn.")]
        with undisturbed([self.module], next(self.module.parameters()).device):
            try:
                for layer in layers:
                    layer.training = True
                yield
            finally:
                for layer in layers:
                    layer.training = False


def losses_in(output: Any) -> dict[str, torch.Tensor]:
    """Find the loss in what a module returned; a dict of scalars alone is summed."""
    if isinstance(output, Mapping) and "loss" not in output:
        if not output or not all(map(_is_scalar, output.values())):
            return {}
        parts = {
            f"{key.removeprefix('loss_').removesuffix('_loss')}_loss": x
            for key, x in output.items()
        }
        return {"loss": torch.stack(list(output.values())).sum(), **parts}
    if isinstance(output, Mapping):
        return (
            {key: x for key, x in output.items() if _is_scalar(x)}
            if _is_scalar(output["loss"])
            else {}
        )
    candidates = output if type(output) is tuple else [getattr(output, "loss", output)]
    return next(({"loss": x} for x in candidates if _is_scalar(x)), {})


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim


def _without_ignored(batch: Batch) -> Batch:
    """Put one of the batch's own labels in place of the negative ones, so that all can count.

    Those could hide a skipped first label, and the module may ignore another number than -100.
    """
    labels = labels_of(batch)
    if labels is None or not (labels < 0).any():
        return batch
    valid = labels[labels >= 0]
    filled = labels.where(labels >= 0, valid[0] if len(valid) else 0)  # 0 is a classifier's first
    if batch.y is not None:
        return replace(batch, y=filled)
    return replace(batch, X={**batch.X, "labels": filled.to(batch.X["labels"].dtype)})
