"""Data-parallel training on torch's DistributedDataParallel."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from netwrap._data.batch import Batch
from netwrap._model.modes import layers_of
from netwrap._training.agreement import require_agreement
from netwrap._training.callback import Hooks
from netwrap._training.state import FitState
from netwrap._training.step import LossFunction, Stepper, Updater
from netwrap._utils.nested import to_device
from netwrap._utils.workers import Workers

T = TypeVar("T")


def worker_device(device: torch.device) -> torch.device:
    """Join the launcher's process group, and return this worker's device of that type."""
    if not dist.is_initialized() and "RANK" not in os.environ:
        script = os.path.basename(sys.argv[0]) if sys.argv[0].endswith(".py") else "train.py"
        raise RuntimeError(
            "distributed=True needs a launcher that starts the workers. Run the script with: "
            f"torchrun --standalone --nproc-per-node=2 {script}"
        )
    if device.type == "mps":  # DDP has no backend for it
        device = torch.device("cpu")
    if device.type != "cpu":
        index = int(os.environ.get("LOCAL_RANK", device.index))
        if index >= (n_devices := torch.accelerator.device_count()):
            raise ValueError(
                f"Each worker needs a {device.type} device of its own, and this machine has "
                f"{n_devices}. Use --nproc-per-node={n_devices}, or device='cpu'."
            )
        device = torch.device(device.type, index)
        torch.accelerator.set_device_index(index)
    if not dist.is_initialized():
        store, rank, count = next(dist.rendezvous("env://"))
        # The launcher's store outlives a restart, and still holds the dead workers' addresses.
        attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        backend = dist.get_default_backend_for_device(device)
        backend = backend if dist.is_backend_available(backend) else "gloo"  # Windows has no NCCL
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=count)
        atexit.register(_leave_group)
    return device


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Group(Workers):
    """The workers of the default process group."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.count, self.device = dist.get_rank(), dist.get_world_size(), device

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, to_device(value, "cpu"))
        return values

    def from_main(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def share(self, items: Iterable[T]) -> Iterator[T]:
        read = iter(items if self.rank == 0 else ())
        while (item := self.from_main(next(read, None))) is not None:
            yield item

    def total(self, value: Any) -> Any:
        summed = torch.as_tensor(value, dtype=torch.float64).to(self.device, copy=True)
        dist.all_reduce(summed)
        return summed


def _take_from_main(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        dense = tensor.detach().contiguous()  # NCCL sends no other layout
        dist.broadcast(dense, src=0)
        if not tensor.is_contiguous() and not torch.equal(dense, tensor):
            tensor.detach().copy_(dense)


def _refuse_sparse_gradients(modules: Iterable[nn.Module], device: torch.device) -> None:
    """Refuse before the first step what NCCL would refuse in the middle of a backward pass."""
    if device.type != "cuda" or "nccl" not in dist.get_backend_config():
        return
    for layer in layers_of(modules):
        is_sparse = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        if is_sparse and any(weight.requires_grad for weight in layer.parameters()):
            raise ValueError(
                f"The module has an {type(layer).__name__} with sparse=True, and NCCL cannot "
                "exchange sparse gradients between GPUs. Set sparse=False, with an optimizer for "
                "dense gradients, or set device='cpu'."
            )


class _Holder(nn.Module):
    """Runs a loss as its forward pass: DDP exchanges gradients only for what runs inside it."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)
        # Any module may skip parameters, so DDP has to look for them. When it finds none it prints
        # a warning, from C++ and past all filters, that users could do nothing about.
        self.never_used = nn.Parameter(next(self.parts.parameters()).new_zeros(1))

    def forward(self, compute: Any) -> Any:
        return compute()


class _WorkersStepper(Stepper):
    """Keeps the workers' weights and buffers equal to the main one's."""

    def begin(self) -> None:
        super().begin()
        require_agreement(self.fit)
        _refuse_sparse_gradients(self.model.modules.values(), self.model.runtime.device)
        for module in self.model.modules.values():
            _take_from_main([*module.parameters(), *module.buffers()])

    def synchronize(self) -> None:
        super().synchronize()
        for module in self.model.modules.values():
            _take_from_main(module.buffers())


class AveragingStepper(_WorkersStepper):
    """Averages finished gradients itself, as compiled code runs none of DDP's hooks."""

    def _finish_gradients(self, updater: Updater) -> None:
        parameters = updater.parameters()
        own = [
            0 if p.grad is None else 1 + p.grad.is_sparse * self.workers.count for p in parameters
        ]
        dense = []
        for parameter, users in zip(parameters, self.workers.total(own).tolist(), strict=True):
            if users:  # a gradient that no worker has stays `None`
                is_sparse = users > self.workers.count
                if parameter.grad is None:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
                parameter.grad.div_(self.workers.count)
                if is_sparse:
                    dist.all_reduce(parameter.grad)
                else:
                    dense.append(parameter.grad)
        if dense:
            flat = torch.cat([grad.flatten() for grad in dense])
            dist.all_reduce(flat)
            for grad, part in zip(dense, flat.split([x.numel() for x in dense]), strict=True):
                grad.copy_(part.view_as(grad))
        super()._finish_gradients(updater)


class DistributedStepper(_WorkersStepper):
    """Takes each step on all workers, with one DDP wrapper per optimizer."""

    def __init__(self, fit: FitState, hooks: Hooks) -> None:
        super().__init__(fit, hooks)
        self._wrappers: dict[str, tuple[list[bool], DistributedDataParallel | None]] = {}

    def _wrapper(self, updater: Updater) -> DistributedDataParallel | None:
        # DDP fixes the set of trained parameters when it is built, and `Freeze` changes it.
        trained = [parameter.requires_grad for parameter in updater.parameters()]
        if updater.name not in self._wrappers or self._wrappers[updater.name][0] != trained:
            self._wrappers.pop(updater.name, None)
            holder = _Holder(self.model.trained_by(updater.name).values())
            ddp = (
                DistributedDataParallel(holder, init_sync=False, find_unused_parameters=True)
                if any(trained)
                else None
            )
            self._wrappers[updater.name] = (trained, ddp)
        return self._wrappers[updater.name][1]

    def _evaluate(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        evaluate, output = super()._evaluate, {}

        def compute() -> Any:
            output.update(evaluate(updater, loss_fn, batch))
            return output["loss"]  # DDP expects a gradient for whatever leads to its result

        wrapper = self._wrapper(updater)
        output["loss"] = compute() if wrapper is None else wrapper(compute)
        return output

    def _backward(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        wrapper = self._wrapper(updater)
        with wrapper.no_sync() if wrapper and self.fit.accumulating else contextlib.nullcontext():
            return super()._backward(updater, loss_fn, batch)
