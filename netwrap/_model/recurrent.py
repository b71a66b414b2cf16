"""What cuDNN asks of recurrent layers."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from netwrap._model.modes import layers_of

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_NO_MODE = contextlib.nullcontext()


def rnns_on_cuda(modules: Iterable[nn.Module], device: torch.device) -> list[nn.RNNBase]:
    """List the layers that cuDNN runs."""
    if device.type != "cuda":
        return []
    return [layer for layer in layers_of(modules) if isinstance(layer, nn.RNNBase)]


def flatten_rnns(modules: Iterable[nn.Module], device: torch.device) -> None:
    """Put a copied layer's weights into one block again, which cuDNN would do at every call."""
    for layer in rnns_on_cuda(modules, device):
        layer.flatten_parameters()


def with_backward(rnns: Sequence[nn.RNNBase]) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which gradients can flow through those of `rnns` in eval mode."""
    if rnns and not all(layer.training for layer in rnns):
        return _TrainingKernels()
    return _NO_MODE


class _TrainingKernels(TorchFunctionMode):
    """cuDNN has a backward pass only in training mode. Without dropout, that computes the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KERNELS and not kwargs and torch.is_grad_enabled():
            # The arguments are (..., num_layers, dropout, train, ...), with more for packed input.
            rate = next(i for i, value in enumerate(args) if type(value) is int) + 1
            if not args[rate + 1]:
                args = (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))
