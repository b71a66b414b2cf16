"""The module that an estimator uses when it is given none."""

import copy
from collections.abc import Callable, Sequence
from numbers import Integral

import torch
from torch import nn

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class MLP(nn.Sequential):
    """A multilayer perceptron that ends in a linear layer.

    Rows with more than one axis are flattened.

    Parameters
    ----------
    in_features, out_features : int
        The widths of the input and the output. An estimator takes them from the data.
    hidden : tuple of int or int, default=(256,)
        The widths of the hidden layers.
    activation : str, module class or module, default="relu"
        ``"relu"``, ``"leaky_relu"`` (slope 0.2), ``"gelu"``, ``"silu"``, ``"tanh"`` or
        ``"sigmoid"``, or any module.
    dropout : float, default=0.0
        The dropout probability after each hidden layer.

    Examples
    --------
    >>> import torch
    >>> MLP(4, 3, hidden=(8,))(torch.zeros(5, 4)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] | int = (256,),
        activation: str | Callable[[], nn.Module] | nn.Module = "relu",
        dropout: float = 0.0,
    ) -> None:
        widths = list(hidden) if hasattr(hidden, "__iter__") else [hidden]
        if not all(isinstance(width, Integral) and int(width) > 0 for width in widths):
            raise ValueError(f"hidden must hold positive integers, got {hidden!r}.")
        layers: list[nn.Module] = []
        for width in widths:
            layers.append(nn.Linear(in_features, width))
            layers.append(_activation(activation))
            if dropout:
                layers.append(nn.Dropout(dropout))
            in_features = width
        layers.append(nn.Linear(in_features, out_features))
        super().__init__(*layers)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Map rows of shape ``(n, ...)`` to ``(n, out_features)``."""
        return super().forward(input.flatten(1) if input.ndim > 2 else input)

    def __getitem__(self, index: int | slice) -> nn.Module:
        # Sequential would slice by calling this class's constructor with layers.
        return nn.Sequential(*self)[index]


def _activation(spec: str | Callable[[], nn.Module] | nn.Module) -> nn.Module:
    if isinstance(spec, nn.Module):
        return copy.deepcopy(spec)  # layers must not share its weights
    if not isinstance(spec, str):
        return spec()
    if spec not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, got {spec!r}.")
    return _ACTIVATIONS[spec]()
