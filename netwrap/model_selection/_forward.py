"""The forward pass of many modules at once: their tensors and inputs have a first axis more."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._inference import call
from netwrap._mlp import MLP
from netwrap.model_selection._fits import Unpackable

Tensors = dict[str, torch.Tensor]
Generators = Sequence[torch.Generator]

_ELEMENTWISE = (
    nn.CELU,
    nn.ELU,
    nn.GELU,
    nn.Identity,
    nn.LeakyReLU,
    nn.Mish,
    nn.ReLU,
    nn.ReLU6,
    nn.SELU,
    nn.Sigmoid,
    nn.SiLU,
    nn.Softplus,
    nn.Tanh,
)
_CHANNEL_DROPOUTS = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # with their input's rank


def batched_forward(module: nn.Module, X: Any) -> Callable[[Tensors, Any, Generators], Any]:
    """Return the forward pass of copies of `module`, for inputs like `X`."""
    layers = _layers(module, "")
    is_table = isinstance(X, torch.Tensor) and X.ndim == 2
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    if is_table and layers and len(names) == len(list(module.parameters())):
        return lambda tensors, X, generators: _multiply(layers, tensors, X, generators)
    return lambda tensors, X, generators: _map(module, tensors, X, generators)


def _layers(module: nn.Module, path: str) -> list[tuple[str, Any]] | None:
    """List the layers of a plain stack; `None` for any other module."""
    if type(module) in (nn.Linear, nn.Dropout, *_ELEMENTWISE):
        return [(path, module)]
    if type(module) not in (nn.Sequential, MLP):
        return None
    parts = [_layers(part, f"{path}{name}.") for name, part in module._modules.items()]  # type: ignore[arg-type]
    return None if None in parts else [layer for part in parts for layer in part or ()]


def _multiply(
    layers: list[tuple[str, Any]], tensors: Tensors, X: torch.Tensor, generators: Generators
) -> torch.Tensor:
    # With rows on the last axis, even a layer with few outputs fills the vector registers.
    values = X.mT
    for path, layer in layers:
        if type(layer) is nn.Linear:
            weight, bias = tensors[path + "weight"], tensors.get(path + "bias")
            values = torch.bmm(weight, values)
            if bias is not None:
                values = values.add_(bias[:, :, None])
        elif type(layer) is not nn.Dropout:
            values = layer.forward(values)
        elif layer.training and layer.p:
            values = values * _noise(values.mT.shape[1:], layer.p, values.dtype, generators).mT
    return values.mT


def _map(module: nn.Module, tensors: Tensors, X: Any, generators: Generators) -> Any:
    def one(own: Tensors, X: Any, position: torch.Tensor) -> Any:
        used = dict(own)  # `functional_call` puts reassigned buffers into it
        with _OwnDropout(position, generators):
            output = call(lambda *args, **kwargs: functional_call(module, used, args, kwargs), X)
        if any(used[name] is not tensor for name, tensor in own.items()):
            raise Unpackable("the module replaces a buffer or a parameter while it runs")
        return output

    # Any other random operation is an error, as its draws would depend on the other members.
    return vmap(one, randomness="error")(tensors, X, torch.arange(len(generators)))


def _noise(
    shape: Sequence[int], p: float, dtype: torch.dtype, generators: Generators
) -> torch.Tensor:
    """Draw for each member the factors that dropout would draw in a fit of its own."""
    noise = torch.zeros(len(generators), *shape, dtype=dtype, device=generators[0].device)
    if p == 1:
        return noise
    for own, generator in zip(noise, generators, strict=True):
        own.bernoulli_(1 - p, generator=generator)
    return noise.div_(1 - p)


class _OwnDropout(TorchFunctionMode):
    """Inside `vmap`, makes dropout draw from each member's own generator."""

    def __init__(self, position: torch.Tensor, generators: Generators) -> None:
        super().__init__()
        self.position, self.generators = position, generators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        by_channel = func in _CHANNEL_DROPOUTS and args[0].ndim == _CHANNEL_DROPOUTS[func]
        if not (func is F.dropout or by_channel) or not kwargs["training"] or not kwargs["p"]:
            return func(*args, **kwargs)
        (values,) = args
        shape = (*values.shape[:2], *[1] * (values.ndim - 2)) if by_channel else values.shape
        noise = _PerMember.apply(
            self.position, lambda: _noise(shape, kwargs["p"], values.dtype, self.generators)
        )
        return values.mul_(noise) if kwargs["inplace"] else values * noise


class _PerMember(torch.autograd.Function):
    """Steps out of `vmap` to make a tensor for all members, and gives each its part."""

    @staticmethod
    def forward(position: torch.Tensor, make: Any) -> torch.Tensor:
        raise Unpackable("dropout runs outside the pack's forward pass")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, position: torch.Tensor, make: Any) -> Any:
        return make(), 0
