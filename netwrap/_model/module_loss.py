"""`criterion="module"`: the module gets the targets, and returns its own loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.targets import IGNORED
from netwrap._model.inference import call
from netwrap._model.trials import undisturbed
from netwrap._tasks.loss import Loss
from netwrap._utils.params import keywords

_NAMES = ("labels", "targets", "target", "label", "y")


class ModuleLoss(Loss):
    """Calls `module` with a batch's targets, and weighs batches by the labels that it counts."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__("module")
        self.module = module
        self.names, self.takes_more = keywords(module.forward)
        # The label that the module skips, and how many it skips at the start of each row.
        self.counting: tuple[int, int] | None = None
        self.is_counted = False

    def output(self, batch: Batch) -> Any:
        """Run the module on a batch with its targets."""
        labels = _labels(batch)
        if self.is_counted or labels is None:
            return call(self._bound(batch), batch.X)
        with _Targets() as seen:
            output = call(self._bound(batch), batch.X)
        self._learn_counting(labels, seen.found)
        return output

    def of(self, output: Any, batch: Batch) -> dict[str, torch.Tensor]:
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
        return entries if count is None else {k: x.where(count > 0, 0) for k, x in entries.items()}

    def total_weight(self, batch: Batch, plain_labels: bool = False) -> float | torch.Tensor:
        count = self._count(batch) if batch.n_rows else None
        return batch.n_rows if count is None else count

    def _bound(self, batch: Batch) -> Callable[..., Any]:
        y, names = batch.y, self.names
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
        labels = _labels(batch)
        if labels is None or (self.is_counted and not self.counting):
            return None
        ignored, skipped = self.counting or (IGNORED, 0)
        return ((labels[:, skipped:] if skipped else labels) != ignored).sum()

    def _learn_counting(self, labels: torch.Tensor, found: list[tuple[torch.Tensor, int]]) -> None:
        """Compare the labels with those that the module's cross-entropy got."""
        for target, ignored in found:
            n_counted, counts = int((target != ignored).sum()), labels != ignored
            if target.numel() == labels.numel() and target.flatten().equal(labels.flatten()):
                self.counting = ignored, 0
            elif labels.ndim == 2 and n_counted == int(counts[:, 1:].sum()):
                self.counting = ignored, 1
        self.is_counted = bool((labels != IGNORED).any())  # a batch without labels tells nothing
        self.counting = self.counting if self.is_counted else None

    @contextlib.contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """Switch all but torch's own layers, so that BatchNorm and dropout stay in eval mode."""
        is_torchs = [type(x).__module__.startswith("torch.nn.") for x in self.module.modules()]
        layers = [x for x, own in zip(self.module.modules(), is_torchs, strict=True) if not own]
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
    y = batch.X.get("labels") if batch.y is None and isinstance(batch.X, Mapping) else batch.y
    return y if isinstance(y, torch.Tensor) and y.dtype == torch.int64 else None


class _Targets(TorchFunctionMode):
    """Notes the targets, and the ignored one, of each cross-entropy inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            self.found.append((args[1], kwargs["ignore_index"]))
        return func(*args, **(kwargs or {}))
