"""Frozen half-precision or quantized weights beside trained ones in float32.

Frozen weights keep their type, as a cast would double a large backbone. Hooks convert the
activations where the two kinds meet, so that the module also runs outside netwrap. Pickles of such
a module name the hooks, so these must keep their names and this file.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._utils.nested import map_leaves
from netwrap._utils.types import Nested, State

HALF = (torch.float16, torch.bfloat16)
_FULL_BYTES = 4  # of a number in float32
_QUANTIZED_BYTES = 1  # of int8 and float8, and of the bytes that hold packed 4-bit numbers


def has_frozen_narrow_weights(module: nn.Module) -> bool:
    """Tell whether `module` has frozen weights in half precision, or quantized ones."""
    return any(not p.requires_grad and p.dtype.itemsize < _FULL_BYTES for p in module.parameters())


def cast_around_frozen(module: nn.Module, dtype: torch.dtype, keeps_half: bool) -> None:
    """Cast floats to `dtype`, but for quantized layers and, if it `keeps_half`, frozen ones."""
    layers = list(module.modules())
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
        keeps_half = False  # TorchScript takes no hooks
    were_half = half_layers([module])
    for layer in layers:
        if not _is_quantized(layer):
            _cast(layer, dtype, keeps_half=keeps_half and not _is_trained(layer))
    if keeps_half:
        _add_hooks(module, were_half)


def half_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """List the layers that directly hold half-precision weights, and no quantized ones."""
    found = []
    for module in modules:
        for layer in module.modules():
            has_half = any(weight.dtype in HALF for weight in layer.parameters(recurse=False))
            if has_half and not _is_quantized(layer):
                found.append(layer)
    return found


def widen_thawed(layers: Iterable[nn.Module]) -> None:
    """Give float32 to those of the `half_layers` that train now: small updates would round away."""
    for layer in layers:
        if _is_trained(layer):
            _cast(layer, torch.float32, keeps_half=False)


def _is_trained(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))


def _is_quantized(layer: nn.Module) -> bool:
    """Such a layer's kernels expect its scales and its bias in the types that they have."""
    weights = layer.parameters(recurse=False)
    return any(p.dtype.itemsize == _QUANTIZED_BYTES and p.dtype != torch.bool for p in weights)


def _cast(layer: nn.Module, dtype: torch.dtype, keeps_half: bool) -> None:
    kept_dtypes = (dtype, *HALF) if keeps_half else (dtype,)
    for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
        is_plain_float = tensor.is_floating_point() and tensor.dtype.itemsize > _QUANTIZED_BYTES
        if is_plain_float and tensor.dtype not in kept_dtypes:
            tensor.data = tensor.data.to(dtype)


def _add_hooks(module: nn.Module, were_half: list[nn.Module]) -> None:
    """Convert the activations between the layers that are still half, and the others."""
    still_half = half_layers([module])
    if not still_half:
        return
    for layer in module.modules():
        # A layer that holds others may get floats that it needs in full, such as times.
        is_leaf = isinstance(layer, nn.MultiheadAttention) or not list(layer.children())
        if is_leaf and _weight_of(layer) is not None and not _has_hook(layer, cast_inputs):
            layer.register_forward_pre_hook(cast_inputs, with_kwargs=True)
    # Trained layers among frozen ones hand on the type that they did before, as attention needs
    # one type for queries and keys. Those behind the last frozen one, as a head is, keep float32.
    last_frozen = still_half[-1]
    for layer in were_half[: were_half.index(last_frozen)]:
        if not _has_hook(layer, cast_output_like):
            layer.register_forward_hook(functools.partial(cast_output_like, last_frozen))
    if not _has_hook(module, widen_output):
        module.register_forward_hook(widen_output)
        module.register_load_state_dict_pre_hook(widen_for_loading)


def _has_hook(layer: nn.Module, function: Callable[..., object]) -> bool:
    """Tell whether a hook is there already: a module is cast again when it moves or grows."""
    # torch has no public list of hooks.
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return any(getattr(hook, "func", hook) is function for hook in hooks)


def _weight_of(layer: nn.Module) -> torch.Tensor | None:
    """Return one of a layer's weights, if they are floats of one type."""
    weights = list(layer.parameters(recurse=False))
    is_uniform = len({weight.dtype for weight in weights}) == 1
    if is_uniform and weights[0].is_floating_point() and not _is_quantized(layer):
        return weights[0]
    return None


def _floats_as(dtype: torch.dtype, data: Nested) -> Nested:
    """Cast the tensors in half precision or float32."""

    def cast(leaf: Nested) -> Nested:
        values = leaf.data if isinstance(leaf, PackedSequence) else leaf
        is_float = isinstance(values, torch.Tensor) and values.dtype in (*HALF, torch.float32)
        return leaf.to(dtype) if is_float else leaf

    return map_leaves(cast, data)


# The hooks


def cast_inputs(layer: nn.Module, args: Nested, kwargs: Nested) -> Nested:
    """Give a layer its floats in the type of its weights."""
    weight = _weight_of(layer)
    if weight is None:
        return None  # torch then leaves the arguments as they are
    return _floats_as(weight.dtype, (args, kwargs))


def cast_output_like(other: nn.Module, layer: nn.Module, args: Nested, output: Nested) -> Nested:
    """Give a widened layer's output the type of the `other` layer's weights."""
    weight = _weight_of(layer)
    other_weight = _weight_of(other)
    if weight is None or other_weight is None or weight.dtype in HALF:
        return output
    return _floats_as(other_weight.dtype, output)


def widen_output(module: nn.Module, args: Nested, output: Nested) -> Nested:
    """Return float32, which losses and NumPy need."""
    return _floats_as(torch.float32, output)


def widen_for_loading(module: nn.Module, state: State, prefix: str, *_: object) -> None:
    """Make room for stored weights in float32, which have thawed or were cast before storing."""
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        is_half = getattr(tensor, "dtype", None) in HALF  # extra state need not be a tensor
        is_stored_in_full = getattr(state.get(name), "dtype", None) == torch.float32
        if is_half and is_stored_in_full:
            tensor.data = tensor.data.float()
