"""Frozen half-precision or quantized weights beside trained ones in float32.

Frozen weights keep their type, as a cast would double a large backbone. Hooks convert the
activations where the two kinds meet, so that the module also runs outside netwrap. Pickles of such
a module name the hooks.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._utils.nested import map_leaves

HALF = (torch.float16, torch.bfloat16)


def has_frozen_narrow_weights(module: nn.Module) -> bool:
    """Tell whether `module` has frozen weights in half precision, or quantized ones."""
    return any(not p.requires_grad and p.dtype.itemsize < 4 for p in module.parameters())


def cast_around_frozen(module: nn.Module, dtype: torch.dtype, keeps_half: bool) -> None:
    """Cast floats to `dtype`, but for quantized layers and, if it `keeps_half`, frozen ones."""
    layers = list(module.modules())
    # TorchScript takes no hooks.
    keeps_half = keeps_half and not any(isinstance(x, torch.jit.ScriptModule) for x in layers)
    came_half = half_layers([module])
    for layer in layers:
        if not _is_quantized(layer):
            _cast(layer, dtype, keeps_half=keeps_half and not _is_trained(layer))
    if keeps_half:
        _add_hooks(module, came_half)


def half_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """List the layers that have half-precision weights of their own, and no quantized ones."""
    layers = (layer for module in modules for layer in module.modules())
    with_half = (x for x in layers if any(p.dtype in HALF for p in x.parameters(recurse=False)))
    return [layer for layer in with_half if not _is_quantized(layer)]


def widen_thawed(layers: Iterable[nn.Module]) -> None:
    """Give float32 to those of the `half_layers` that train now: small updates would round away."""
    for layer in filter(_is_trained, layers):
        _cast(layer, torch.float32, keeps_half=False)


def _is_trained(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in layer.parameters(recurse=False))


def _is_quantized(layer: nn.Module) -> bool:
    """Such a layer's kernels expect its scales and its bias in the types that they have."""
    weights = layer.parameters(recurse=False)
    return any(p.dtype.itemsize == 1 and p.dtype != torch.bool for p in weights)


def _cast(layer: nn.Module, dtype: torch.dtype, keeps_half: bool) -> None:
    for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
        is_kept = tensor.dtype in (dtype, *HALF) if keeps_half else tensor.dtype == dtype
        if tensor.is_floating_point() and tensor.dtype.itemsize > 1 and not is_kept:
            tensor.data = tensor.data.to(dtype)


def _add_hooks(module: nn.Module, came_half: list[nn.Module]) -> None:
    still_half = half_layers([module])
    if not still_half:
        return
    for layer in module.modules():
        # A layer that holds others may get floats that it needs in full, such as times.
        is_leaf = isinstance(layer, nn.MultiheadAttention) or not any(
            True for _ in layer.children()
        )
        if is_leaf and _weight_of(layer) is not None and not _has_hook(layer, cast_inputs):
            layer.register_forward_pre_hook(cast_inputs, with_kwargs=True)
    # Trained layers among frozen ones hand on the type that they did before, as attention needs
    # one type for queries and keys. Those behind the last frozen one, as a head is, keep float32.
    last = still_half[-1]
    for layer in came_half[: came_half.index(last)]:
        if not _has_hook(layer, cast_output_like):
            layer.register_forward_hook(functools.partial(cast_output_like, last))
    if not _has_hook(module, widen_output):
        module.register_forward_hook(widen_output)
        module.register_load_state_dict_pre_hook(widen_for_loading)


def _has_hook(layer: nn.Module, function: Any) -> bool:
    """A module is adopted again when it moves or gains a layer. torch lists no hooks publicly."""
    hooks = (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())
    return any(getattr(hook, "func", hook) is function for hook in hooks)


def _weight_of(layer: nn.Module) -> torch.Tensor | None:
    """Return one of a layer's weights, if they are floats of one type."""
    weights = list(layer.parameters(recurse=False))
    is_uniform = len({weight.dtype for weight in weights}) == 1
    if is_uniform and weights[0].is_floating_point() and not _is_quantized(layer):
        return weights[0]
    return None


def _as(dtype: torch.dtype, data: Any) -> Any:
    def cast(leaf: Any) -> Any:
        values = leaf.data if isinstance(leaf, PackedSequence) else leaf
        is_float = isinstance(values, torch.Tensor) and values.dtype in (*HALF, torch.float32)
        return leaf.to(dtype) if is_float else leaf

    return map_leaves(cast, data)


def cast_inputs(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """Give a layer its floats in the type of its weights."""
    weight = _weight_of(layer)
    return None if weight is None else _as(weight.dtype, (args, kwargs))


def cast_output_like(other: nn.Module, layer: nn.Module, args: Any, output: Any) -> Any:
    """Give a widened layer's output the type of the `other` layer's weights."""
    own = _weight_of(layer)
    wanted = _weight_of(other)
    if own is None or wanted is None or own.dtype in HALF:
        return output
    return _as(wanted.dtype, output)


def widen_output(module: nn.Module, args: Any, output: Any) -> Any:
    """Return float32, which losses and NumPy need."""
    return _as(torch.float32, output)


def widen_for_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Make room for stored weights in float32, which have thawed or were cast before storing."""
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        is_half = getattr(tensor, "dtype", None) in HALF
        if is_half and getattr(state.get(name), "dtype", None) == torch.float32:
            tensor.data = tensor.data.float()
