"""Where and in which precision a model runs."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batch import Batch
from netwrap._data.casts import Casts
from netwrap._model.config import Config
from netwrap._model.half import HALF, cast_around_frozen, has_frozen_narrow_weights
from netwrap._utils.errors import warn
from netwrap._utils.nested import map_leaves, to_device

PRECISIONS = {
    "32": (torch.float32, None),
    "64": (torch.float64, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
}
_NO_AUTOCAST = contextlib.nullcontext()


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
        precision, module = config.precision, config.params["module"]
        if precision == "auto":
            is_double = isinstance(module, nn.Module) and any(
                parameter.dtype == torch.float64 for parameter in module.parameters()
            )
            precision = "64" if is_double else "32"
        dtype, mixed_dtype = PRECISIONS[str(precision)]
        keeps_half = dtype == torch.float32 and str(config.precision) != "32"
        return cls(resolve_device(config.device, dtype), dtype, mixed_dtype, keeps_half=keeps_half)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context that forward passes and losses run in."""
        if self.mixed_dtype is None:
            return _NO_AUTOCAST
        return torch.autocast(self.device.type, self.mixed_dtype)

    def adopt(self, name: str, part: Any) -> Any:
        """Give a module, or the tensors bound to a function, the precision and the device."""
        if isinstance(part, functools.partial):
            bound = map_leaves(functools.partial(self.adopt, name), (part.args, part.keywords))
            return functools.partial(part.func, *bound[0], **bound[1])
        if name == "criterion" and type(part) is dict:
            return {head: self.adopt(name, criterion) for head, criterion in part.items()}
        if isinstance(part, torch.Tensor):
            return part.to(self.device, self.dtype if part.is_floating_point() else None)
        if not isinstance(part, nn.Module):
            return part
        if any(p.requires_grad and p.dtype in HALF for p in part.parameters()):
            warn(
                f"{name} has half-precision weights, which train badly; those of its copy that "
                "train are upcast. For half-precision speed, set precision='bf16-mixed'."
            )
        tensors = [*part.parameters(), *part.buffers()]
        if has_frozen_narrow_weights(part):
            cast_around_frozen(part, self.dtype, self.keeps_half)
        elif any(x.is_floating_point() and x.dtype != self.dtype for x in tensors):
            # Unlike `to(dtype)`, these leave complex parameters complex.
            part = part.double() if self.dtype == torch.float64 else part.float()
        # A quantized model may refuse `to` even where nothing would move.
        return part.to(self.device) if any(x.device != self.device for x in tensors) else part

    def place(self, batch: Batch) -> Batch:
        """Put a batch on the device."""
        X, y, weight = self.place_inputs(batch.X), self._move(batch.y), self._move(batch.weight)
        return Batch(X, y, weight, batch.n_rows)

    def place_inputs(self, X: Any) -> Any:
        """Put a module's input on the device, and cast its integers."""
        if self.casts.by_field:  # may check values, for which a device would have to be waited for
            return self._move(self.casts.apply(X, self.dtype))
        return self.casts.apply(self._move(X), self.dtype)

    def _move(self, data: Any) -> Any:
        if data is None or (isinstance(data, torch.Tensor) and data.device == self.device):
            return data
        if self.device.type != "cuda":
            return to_device(data, self.device)
        # From pinned memory the copy overlaps with the steps that are still running.
        return to_device(map_leaves(_pinned, data), self.device, non_blocking=True)


def resolve_device(wanted: Any, dtype: torch.dtype) -> torch.device:
    """Turn the parameter `device` into one that is here, with its index."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted == "auto":
        # On Apple's GPUs small nets are slower, and a bad index gives zeros.
        wanted = "cuda" if getattr(accelerator, "type", None) == "cuda" else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={wanted!r} is not a device: {error}") from error
    if device.type != "cpu" and device.type != getattr(accelerator, "type", None):
        raise ValueError(f"device={str(device)!r} is not available here. Use device='auto'.")
    if device.type == "mps" and dtype == torch.float64:
        raise ValueError("device='mps' has no float64. Set precision='32', or device='cpu'.")
    if device.type != "cpu" and device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _pinned(leaf: Any) -> Any:
    if isinstance(leaf, PackedSequence) and leaf.data.is_cpu:
        return leaf.pin_memory()
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.is_cpu
    # An expanded tensor cannot be pinned, as its entries overlap.
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory() if is_dense else leaf
