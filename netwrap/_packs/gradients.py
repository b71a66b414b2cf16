"""Forward and backward pass of many modules at once: their tensors have a first axis more."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, vmap
from torch.nn import functional as F

from netwrap._model.inference import call
from netwrap._modules.mlp import MLP
from netwrap._packs.dropout import Generators, OwnDropout, draw_factors
from netwrap._packs.fits import Unpackable

Tensors = dict[str, torch.Tensor]
Backward = Callable[[torch.Tensor], Tensors]  # from a loss to the gradients by name
Forward = Callable[[Tensors, Any, Generators], tuple[Any, Backward]]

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


def batched_forward(module: nn.Module, X: Any) -> Forward:
    """Return the forward pass of copies of `module`, for inputs like `X`."""
    layers = plain_layers(module, isinstance(X, torch.Tensor) and X.ndim == 2)
    if layers:
        return functools.partial(_multiply, layers)
    return functools.partial(_map, module, _places(module))


def plain_layers(module: nn.Module, input_is_table: bool) -> list[tuple[str, Any]] | None:
    """List the layers, if they are a plain stack that needs no `vmap`."""
    layers = _layers(module, "") if input_is_table else None
    used = [id(tensor) for _, layer in layers or () for tensor in layer.parameters()]
    return layers if used == list(map(id, module.parameters())) else None


def _map(
    module: nn.Module, places: dict[str, str], tensors: Tensors, X: Any, generators: Generators
) -> tuple[Any, Backward]:
    """Run any module through `vmap`."""

    def one(own: Tensors, X: Any, position: torch.Tensor) -> Any:
        used = {place: own[name] for place, name in places.items()}

        def forward(*args: Any, **kwargs: Any) -> Any:
            # torch's own tying leaves our tensors behind in a layer that is registered twice.
            return functional_call(module, used, args, kwargs, tie_weights=False)

        with OwnDropout(position, generators):
            output = call(forward, X)
        if any(used[place] is not own[name] for place, name in places.items()):
            raise Unpackable("the module replaces a buffer or a parameter while it runs")
        return output

    def backward(loss: torch.Tensor) -> Tensors:
        leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        if any(grad is None for grad in grads):
            raise Unpackable("the loss does not depend on all trainable parameters")
        return dict(zip(leaves, grads, strict=True))

    # Any other random operation is an error, as its draws would depend on the other members.
    return vmap(one, randomness="error")(tensors, X, torch.arange(len(generators))), backward


def _places(module: nn.Module) -> dict[str, str]:
    """Map each attribute that holds a tensor to the tensor's name, which differs for tied ones."""
    names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
    return {
        place: names[id(tensor)]
        for path, part in module.named_modules()
        for named in (part.named_parameters, part.named_buffers)
        for place, tensor in named(path, recurse=False, remove_duplicate=False)
    }


def _layers(module: Any, path: str) -> list[tuple[str, Any]] | None:
    if type(module) is nn.BatchNorm1d:
        is_usual = module.affine and module.track_running_stats and module.momentum is not None
        return [(path, module)] if is_usual else None
    if type(module) in (nn.Linear, nn.Dropout, *_ELEMENTWISE):
        return [(path, module)]
    if type(module) not in (nn.Sequential, MLP):
        return None
    names = {part: name for name, part in module.named_children()}
    parts = [_layers(part, f"{path}{names[part]}.") for part in module]
    return None if None in parts else [layer for part in parts for layer in part or ()]


def _multiply(
    layers: list[tuple[str, Any]], tensors: Tensors, X: torch.Tensor, generators: Generators
) -> tuple[torch.Tensor, Backward]:
    """Run a plain stack as batched matrix products, in place wherever that keeps the cache warm."""
    # With rows on the last axis, even a layer with few outputs fills the vector registers.
    values, is_product = X.mT, False
    tape: list[Callable[[torch.Tensor], torch.Tensor]] = []
    grads: Tensors = {}
    with torch.no_grad():
        for path, layer in layers:
            if type(layer) is nn.Linear:
                tape.append(functools.partial(_linear_back, tensors, grads, path, values, not tape))
                values = torch.bmm(tensors[path + "weight"], values)
                if layer.bias is not None:
                    values.add_(tensors[path + "bias"][:, :, None])
            elif type(layer) is nn.BatchNorm1d:
                values = _normalize(layer, tensors, grads, path, values, tape)
            elif type(layer) is nn.ReLU and is_product:
                tape.append(functools.partial(_relu_back, values.relu_()))
            elif type(layer) is not nn.Dropout:
                values = _elementwise(layer, values, tape)
            elif layer.training and layer.p:
                factors = draw_factors(values.mT.shape[1:], layer.p, values.dtype, generators).mT
                tape.append(factors.mul)
                values = values * factors
            else:
                continue
            is_product = type(layer) is nn.Linear
    output = values.detach().requires_grad_()

    def backward(loss: torch.Tensor) -> Tensors:
        grad = torch.autograd.grad(loss, output)[0].clone()
        with torch.no_grad():
            while tape:
                grad = tape.pop()(grad)
        return grads

    return output.mT, backward


def _linear_back(
    tensors: Tensors, grads: Tensors, path: str, X: torch.Tensor, is_first: bool, grad: torch.Tensor
) -> torch.Tensor:
    grads[path + "weight"], grads[path + "bias"] = torch.bmm(grad, X.mT), grad.sum(2)
    return grad if is_first else torch.bmm(tensors[path + "weight"].mT, grad)


def _relu_back(output: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=grad)


def _normalize(
    layer: Any, tensors: Tensors, grads: Tensors, path: str, values: torch.Tensor, tape: list[Any]
) -> torch.Tensor:
    """Run BatchNorm with all members' features as the channels of one sample."""
    leaves = [values, tensors[path + "weight"], tensors[path + "bias"]]
    before, weight, bias = leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    mean, variance = (tensors[f"{path}running_{name}"].view(-1) for name in ("mean", "var"))
    tensors[path + "num_batches_tracked"].add_(int(layer.training))
    with torch.enable_grad():
        after = F.batch_norm(
            before.flatten(0, 1)[None],
            mean,
            variance,
            weight.flatten(),
            bias.flatten(),
            layer.training,
            layer.momentum,
            layer.eps,
        ).view(values.shape)

    def back(grad: torch.Tensor) -> torch.Tensor:
        grad, grads[path + "weight"], grads[path + "bias"] = torch.autograd.grad(
            after, leaves, grad
        )
        return grad

    tape.append(back)
    return after.detach()


def _elementwise(layer: Any, values: torch.Tensor, tape: list[Any]) -> torch.Tensor:
    before = values.detach().requires_grad_()
    with torch.enable_grad():
        after = layer.forward(before.clone() if getattr(layer, "inplace", False) else before)
    tape.append(lambda grad: torch.autograd.grad(after, before, grad)[0])
    return after.detach()
