"""`criterion="module"`: the module gets the targets, and returns its own loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.targets import IGNORED
from netwrap._model.inference import call
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._tasks.loss import Loss, main_output
from netwrap._utils.nested import PerRow, map_tensors
from netwrap._utils.params import keywords

_NAMES = ("labels", "targets", "target", "label", "y")


class ModuleLoss(Loss):
    """Calls `module` with a batch's targets, and weighs batches by the labels that it counts."""

    def __init__(self, module: nn.Module, predicts: bool = False) -> None:
        super().__init__("module")
        self.module, self.predicts = module, predicts  # as a classifier's must, without targets
        self.names, self.takes_more = keywords(module.forward)
        self.is_known = False  # whether `learn` has seen a batch
        self.ignored = IGNORED  # the label that the module skips
        self.skipped: int | None = None  # labels at each row's start; `None` if it counts rows

    def learn(self, batch: Batch) -> None:
        """See which labels the module's cross-entropy counts."""
        labels, self.is_known = _labels(batch), True
        if labels is None:
            return
        valid = labels.clamp(min=0)
        batch = (
            replace(batch, X={**batch.X, "labels": valid})
            if batch.y is None
            else replace(batch, y=valid)
        )
        seen = _Targets()
        with ignoring_faults(), undisturbed([self.module], labels.device), torch.no_grad(), seen:
            call(self._bound(batch), map_tensors(torch.clone, batch.X))
        for target, ignored in seen.found:
            self.ignored = ignored
            if target.numel() == valid.numel() and target.flatten().equal(valid.flatten()):
                self.skipped = 0
            elif valid.ndim == 2 and (target != ignored).sum() == (valid[:, 1:] != ignored).sum():
                self.skipped = 1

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
        # A mean over no labels is NaN, though its gradients are 0.
        entries = (
            entries if count is None else {k: x.where(count > 0, 0) for k, x in entries.items()}
        )
        if type(output) is tuple and len(output) > 1 and _is_scalar(output[0]):
            return {**entries, "y_pred": output[1:]}
        if self.predicts and _is_scalar(output) and not self.module.training:
            return {**entries, "y_pred": call(self.module, batch.X)}
        return entries

    def aligned(self, output: Any, y: Any) -> tuple[Any, Any]:
        """Pair a causal model's logits with the labels that they predict."""
        if not (self.skipped and isinstance(y, torch.Tensor)):
            return output, y
        return main_output(output)[:, :-1], y[:, 1:]

    def total_weight(self, batch: Batch, plain_labels: bool = False) -> float | torch.Tensor:
        count = self._count(batch) if batch.n_rows else None
        return batch.n_rows if count is None else count

    def _bound(self, batch: Batch) -> Callable[..., Any]:
        y, names = batch.y, self.names
        if (labels := _labels(batch)) is not None and y is not None:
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
        if (labels := _labels(batch)) is None or self.skipped is None:
            return None
        labels = labels[:, 1:] if self.skipped else labels
        return ((labels != self.ignored) & (labels != IGNORED)).sum()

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


def _labels(batch: Batch) -> torch.Tensor | None:
    """Return a batch's class numbers, if it has those."""
    y: Any = batch.X.get("labels") if batch.y is None and isinstance(batch.X, Mapping) else batch.y
    is_whole = isinstance(y, torch.Tensor) and not (y.is_floating_point() or y.dtype == torch.bool)
    return y.long() if is_whole else None


class _Targets(TorchFunctionMode):
    """Notes the targets, and the ignored one, of each cross-entropy inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            self.found.append((args[1], kwargs["ignore_index"]))
        return func(*args, **(kwargs or {}))
