"""The forward pass of many modules at once: their tensors have a first axis more."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.func import functional_call, vmap

from netwrap._model.inference import call
from netwrap._packs.dropout import Generators, InPack
from netwrap._packs.fits import Unpackable
from netwrap._packs.replay import Outside
from netwrap._utils.nested import leaves

Tensors = dict[str, torch.Tensor]


def batched_forward(
    module: nn.Module,
    tensors: Tensors,
    X: Any,
    generators: Generators,
    outside: Outside,
    padded_names: Sequence[str] | None,
) -> Any:
    """Run `module` on each member's part of `tensors` and `X`.

    Unless `padded_names` is `None`, `X` and the tensors with these names end in columns of zeros.
    """
    places = _places(module)

    def one(own: Tensors, X: Any) -> Any:
        used = {place: own[name] for place, name in places.items()}
        padded = [] if padded_names is None else [X, *(own[name] for name in padded_names)]

        def forward(*args: Any, **kwargs: Any) -> Any:
            # torch's own tying leaves our tensors behind in a layer that is registered twice.
            return functional_call(module, used, args, kwargs, tie_weights=False)

        with InPack(next(iter(own.values())), generators, outside, padded):
            output = call(forward, X)
        if any(used[place] is not own[name] for place, name in places.items()):
            raise Unpackable("the module replaces a buffer or a parameter while it runs")
        if any(x is each for each in padded for x in leaves(output)):
            raise Unpackable("the module returns inputs whose widths differ")
        return output

    # Any other random operation is an error, as its draws would depend on the other members.
    return vmap(one, randomness="error")(tensors, X)


def _places(module: nn.Module) -> dict[str, str]:
    """Map each attribute that holds a tensor to the tensor's name, which differs for tied ones."""
    names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
    return {
        place: names[id(tensor)]
        for path, part in module.named_modules()
        for named in (part.named_parameters, part.named_buffers)
        for place, tensor in named(path, recurse=False, remove_duplicate=False)
    }
