"""Telling probabilities from logits, by the operations that made them."""

from typing import Any

import torch

# Operations whose results are probabilities if their inputs are, by their autograd nodes' names.
_PRESERVING = (
    *("Alias", "Cat", "Clamp", "Clone", "Mean", "Permute", "Reshape", "Select", "Slice"),
    *("Squeeze", "Stack", "TBackward", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
)


def are_probabilities(values: torch.Tensor) -> bool:
    """Tell whether the columns `values`, which have their autograd graph, are probabilities."""
    origins = _origins(values.grad_fn)

    def come_from(*names: str) -> bool:
        return all(origin.startswith(names) for origin in origins)

    rows = (values.exp() if come_from("LogSoftmax") else values).detach().float()
    tolerance = max(1e-4, 4 * torch.finfo(values.dtype).eps)
    sum_to_one = bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < tolerance).all())
    misdirected = not sum_to_one if values.shape[1] > 1 else bool((rows == 1).all())
    if len(origins) == 1 and come_from("Softmax", "LogSoftmax") and misdirected:
        raise ValueError(
            "The module ends in a softmax that does not run over the classes of each row. Give it "
            "dim=1 and one column per class; or, if this is meant, set `output`."
        )
    if come_from("Sigmoid", "Softmax"):
        return True
    if come_from("LogSoftmax", "Addmm"):  # a linear layer's outputs sum to 1 only by chance
        return False
    return values.shape[1] > 1 and sum_to_one


def _origins(node: Any) -> list[str]:
    """Name the last operations that did more than rearrange values."""
    if node is None or not node.name().startswith(_PRESERVING):
        return ["" if node is None else node.name()]
    inputs = (
        node.next_functions if node.name().startswith(("Cat", "Stack")) else node.next_functions[:1]
    )
    return [name for each, _ in inputs for name in _origins(each)]
