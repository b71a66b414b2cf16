"""Pairing outputs with targets, so that no loss broadcasts one row against another."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from netwrap._tasks.loss import Loss, long_axes


def with_row_axis(output: Any) -> Any:
    """Give the output for a single row the first axis that `squeeze()` has dropped."""
    return output[None] if isinstance(output, torch.Tensor) and 1 not in output.shape else output


def paired(output: Any, target: Any, reshaped: str | None) -> tuple[Any, Any]:
    """Add or drop axes of length 1 in the one that is `reshaped`; a last axis in any case."""
    if not _differ_in_spare_axes(output, target):
        return output, target
    if reshaped == "target":
        return output, target.reshape(output.shape)
    is_last = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
    return (output.reshape(target.shape) if reshaped or is_last else output), target


def what_to_reshape(loss: Loss, output: Any, target: Any) -> str | None:
    """Try the criterion on each pairing, as it may expect a spare axis or add one itself."""
    if not _differ_in_spare_axes(output, target):
        return None
    if len(output) == len(target) == 1:  # a single row hides the fault
        output, target = torch.cat([output, output]), torch.cat([target, target])
    is_hidden = isinstance(loss.criterion, torch.jit.ScriptModule | torch.jit.ScriptFunction)
    for reshaped in (None, "output", "target")[is_hidden:]:
        pair = paired(output, target, reshaped)
        try:
            with Broadcasts() as broadcasts:
                loss(*pair, None)
        except Exception:  # if every pairing fails, the first step says why
            continue
        if not broadcasts.found:
            return reshaped
    return None


class Broadcasts(TorchFunctionMode):
    """Notes the operands that a spare axis has spread over all pairs of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[list[torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        pair = [x for x in args if isinstance(x, torch.Tensor)][:2]
        if len(pair) == 2 and pair[0].ndim != pair[1].ndim and _differ_in_spare_axes(*pair):
            grown = isinstance(result, torch.Tensor) and result.numel() > pair[0].numel()
            is_reduced = getattr(func, "__name__", "").endswith("_loss")
            if grown or (is_reduced and len(pair[0]) > 1):
                self.found.append(pair)
        return result


def classes_second(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Accept `(batch, time, classes)` beside torch's own `(batch, classes, time)`."""
    last = output.shape[:-1] == target.shape
    second = (*output.shape[:1], *output.shape[2:]) == target.shape
    if output.ndim > 2 and last and second:
        raise ValueError(
            f"Cannot tell which axis of the output {tuple(output.shape)} holds the classes. "
            "Use NeuralNetClassifier, which has class_axis; or override get_loss."
        )
    if (last or second) and output.shape[-1 if last else 1] > 1:
        return output.movedim(-1, 1) if last else output
    start = f"Integer targets of shape {tuple(target.shape)} are class numbers, but"
    unlike = [i for i, (a, b) in enumerate(zip(output.shape, target.shape, strict=False)) if a != b]
    if output.ndim == target.ndim and len(unlike) == 1 and target.shape[unlike[0]] == 1:
        raise ValueError(
            f"{start} they have an axis of length 1 where the output {tuple(output.shape)} has its "
            f"classes. Drop it: y.squeeze({unlike[0]})."
        )
    raise ValueError(
        f"{start} the output {tuple(output.shape)} has no axis of classes. For masks or labels of "
        "0 and 1, set criterion=nn.BCEWithLogitsLoss. For regression, set criterion=nn.MSELoss."
    )


def _differ_in_spare_axes(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return are_tensors and a.shape != b.shape and long_axes(a.shape) == long_axes(b.shape)
