"""On which device and in which precision a model runs, and what cuDNN asks of recurrent layers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch, Casts
from netwrap._model.config import Config
from netwrap._model.half import HALF, cast_around_frozen, has_frozen_narrow_weights
from netwrap._model.modes import RNN_KERNELS, TorchArgs, TorchKwargs, layers_of
from netwrap._utils.errors import warn
from netwrap._utils.nested import map_leaves, to_device
from netwrap._utils.types import Nested


class Precision(NamedTuple):
    """What a value of the parameter `precision` means."""

    dtype: torch.dtype  # of the weights and the input
    mixed_dtype: torch.dtype | None  # of autocast


PRECISIONS = {
    "32": Precision(torch.float32, None),
    "64": Precision(torch.float64, None),
    "bf16-mixed": Precision(torch.float32, torch.bfloat16),
    "16-mixed": Precision(torch.float32, torch.float16),
}
_NO_CONTEXT = contextlib.nullcontext()  # made once, for speed: every step would make one


@dataclass(frozen=True)
class Runtime:
    """The device, the precision, and what becomes of integer input."""

    device: torch.device
    dtype: torch.dtype
    mixed_dtype: torch.dtype | None
    casts: Casts = field(default_factory=Casts)
    keeps_half: bool = True  # whether frozen weights in half precision stay so

    @classmethod
    def resolve(cls, config: Config) -> "Runtime":
        """Resolve the "auto" values."""
        given = str(config.precision)
        precision = _precision_of(config.params["module"]) if given == "auto" else given
        dtype, mixed_dtype = PRECISIONS[precision]
        keeps_half = dtype == torch.float32 and given != "32"  # "32" asks for it in every weight
        device = resolve_device(config.device, dtype)
        return cls(device, dtype, mixed_dtype, keeps_half=keeps_half)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Return the context that forward passes and losses run in."""
        if self.mixed_dtype is None:
            return _NO_CONTEXT
        return torch.autocast(self.device.type, self.mixed_dtype)

    def adopt(self, name: str, part: object) -> Any:
        """Give a module, or the tensors bound to a function, the precision and the device."""
        if isinstance(part, functools.partial):
            adopt = functools.partial(self.adopt, name)
            args, keywords = map_leaves(adopt, (part.args, part.keywords))
            return functools.partial(part.func, *args, **keywords)
        if name == "criterion" and type(part) is dict:
            return {head: self.adopt(name, criterion) for head, criterion in part.items()}
        if isinstance(part, torch.Tensor):
            return part.to(self.device, self.dtype if part.is_floating_point() else None)
        if isinstance(part, nn.Module):
            return self._adopt_module(name, part)
        return part

    def _adopt_module(self, name: str, module: nn.Module) -> nn.Module:
        if any(p.requires_grad and p.dtype in HALF for p in module.parameters()):
            warn(
                f"{name} has half-precision weights, which train badly; those of its copy that "
                "train are upcast. For half-precision speed, set precision='bf16-mixed'."
            )
        tensors = [*module.parameters(), *module.buffers()]
        if has_frozen_narrow_weights(module):
            cast_around_frozen(module, self.dtype, self.keeps_half)
        elif any(x.is_floating_point() and x.dtype != self.dtype for x in tensors):
            # Unlike `to(dtype)`, these leave complex parameters complex.
            module = module.double() if self.dtype == torch.float64 else module.float()
        # A quantized model may refuse `to` even where nothing would move.
        if any(x.device != self.device for x in tensors):
            return module.to(self.device)
        return module

    def place(self, batch: Batch) -> Batch:
        """Put a batch on the device."""
        X = self.place_inputs(batch.X)
        y = self._move(batch.y)
        weight = self._move(batch.weight)
        return Batch(X, y, weight, batch.n_rows, self._move(batch.groups), self._move(batch.index))

    def place_inputs(self, X: Nested) -> Nested:
        """Put a module's input on the device, and cast its integers."""
        if self.casts.by_field:  # these may read values, which on a device would mean waiting
            return self._move(self.casts.apply(X, self.dtype))
        return self.casts.apply(self._move(X), self.dtype)

    def _move(self, data: Nested) -> Nested:
        # For speed: on the CPU, this is all that most batches need.
        if data is None or (isinstance(data, torch.Tensor) and data.device == self.device):
            return data
        if self.device.type != "cuda":
            return to_device(data, self.device)
        # From pinned memory the copy overlaps with the steps that are still running.
        return to_device(map_leaves(_pinned, data), self.device, non_blocking=True)


def _precision_of(module: object) -> str:
    """Return "64" for a module that comes with weights in float64, or else "32"."""
    if isinstance(module, nn.Module) and any(p.dtype == torch.float64 for p in module.parameters()):
        return "64"
    return "32"


def resolve_device(wanted: str | torch.device, dtype: torch.dtype) -> torch.device:
    """Turn the parameter `device` into one that is here, with its index."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    available = None if accelerator is None else accelerator.type
    if wanted == "auto":
        # Only CUDA: on Apple's GPUs small nets are slower, and a bad index gives zeros.
        wanted = "cuda" if available == "cuda" else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={wanted!r} is not a device: {error}") from error
    if device.type == "cpu":
        return device
    if device.type != available:
        raise ValueError(f"device={str(device)!r} is not available here. Use device='auto'.")
    if device.type == "mps" and dtype == torch.float64:
        raise ValueError("device='mps' has no float64. Set precision='32', or device='cpu'.")
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _pinned(leaf: object) -> object:
    if isinstance(leaf, PackedSequence) and leaf.data.is_cpu:
        return leaf.pin_memory()
    if not (isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.is_cpu):
        return leaf
    if 0 in leaf.stride():  # an expanded tensor cannot be pinned, as its entries overlap
        return leaf.contiguous().pin_memory()
    return leaf.pin_memory()


# Recurrent layers on CUDA


def rnns_on_cuda(modules: Iterable[nn.Module], device: torch.device) -> list[nn.RNNBase]:
    """List the layers that cuDNN runs."""
    if device.type != "cuda":
        return []
    return [layer for layer in layers_of(modules) if isinstance(layer, nn.RNNBase)]


def flatten_rnns(modules: Iterable[nn.Module], device: torch.device) -> None:
    """Put a copied layer's weights into one block again, which cuDNN would do at every call."""
    for layer in rnns_on_cuda(modules, device):
        layer.flatten_parameters()


def with_backward(rnns: Sequence[nn.RNNBase]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which gradients can flow through those of `rnns` in eval mode."""
    if rnns and not all(layer.training for layer in rnns):
        return _TrainingKernels()
    return _NO_CONTEXT


class _TrainingKernels(TorchFunctionMode):
    """cuDNN has a backward pass only in training mode. Without dropout, that computes the same."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: TorchArgs = (),
        kwargs: TorchKwargs | None = None,
    ) -> object:
        if kwargs:
            return func(*args, **kwargs)
        if func in RNN_KERNELS and torch.is_grad_enabled():
            # The arguments are (..., num_layers, dropout, train, ...), with more for packed input.
            num_layers_at = next(i for i, value in enumerate(args) if type(value) is int)
            dropout_at = num_layers_at + 1
            train_at = num_layers_at + 2
            if not args[train_at]:
                args = (*args[:dropout_at], 0.0, True, *args[train_at + 1 :])
        return func(*args)
