"""Data-parallel training on torch's DistributedDataParallel."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from netwrap._data.batch import Batch, tensors
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.source import Source
from netwrap._model.means import Output, as_output
from netwrap._model.modes import layers_of
from netwrap._model.optimizers import parameters_of
from netwrap._training.state import FitState, LossFunction, Parallel
from netwrap._utils.nested import to_device
from netwrap._utils.workers import Workers

T = TypeVar("T")

_SAMPLED_ROWS = 16
_SAME_DATA = (
    "Pass all rows, in the same order, on every worker: netwrap shares them out. Seed whatever "
    "splits, shuffles or generates them."
)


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
        n_devices = torch.accelerator.device_count()
        if index >= n_devices:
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
        if not dist.is_backend_available(backend):  # Windows has no NCCL
            backend = "gloo"
        dist.init_process_group(backend, store=attempt, rank=rank, world_size=count)
        atexit.register(_leave_group)
    return device


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Group(Workers):
    """The workers of the default process group."""

    def __init__(self, device: torch.device) -> None:
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self.device = device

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

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


class _Replicated(Parallel):
    """Each worker has the whole model, with the main worker's weights and buffers."""

    def __init__(self, fit: FitState) -> None:
        self.fit = fit
        self.model = fit.model

    def begin(self) -> None:
        _require_agreement(self.fit)
        _refuse_sparse_gradients(self.model.modules.values(), self.model.runtime.device)
        for module in self.model.modules.values():
            _take_from_main([*module.parameters(), *module.buffers()])

    def synchronize(self) -> None:
        for module in self.model.modules.values():
            _take_from_main(module.buffers())


class WithDDP(_Replicated):
    """Exchanges gradients during the backward pass, with one DDP wrapper per optimizer."""

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self._wrappers: dict[str, DistributedDataParallel | None] = {}
        self._built_for: dict[str, list[bool]] = {}  # which of the parameters train

    @contextlib.contextmanager
    def exchanging(self, optimizer_name: str, loss_fn: LossFunction) -> Iterator[LossFunction]:
        wrapper = self._wrapper(optimizer_name)
        if wrapper is None:
            yield loss_fn
            return

        def wrapped(batch: Batch) -> Output:
            output: Output = {}

            def compute() -> torch.Tensor:
                output.update(as_output(loss_fn(batch)))
                return output["loss"]  # DDP expects a gradient for whatever leads to its result

            output["loss"] = wrapper(compute)
            return output

        with wrapper.no_sync() if self.fit.accumulating else contextlib.nullcontext():
            yield wrapped

    def _wrapper(self, name: str) -> DistributedDataParallel | None:
        """Return an optimizer's wrapper; `None` while all its parameters are frozen."""
        # DDP fixes the set of trained parameters when it is built, and `Freeze` changes it.
        trains = [p.requires_grad for p in parameters_of(self.model.optimizers[name])]
        if self._built_for.get(name) != trains:
            self._built_for[name] = trains
            self._wrappers[name] = None  # so that the old one takes its hooks off first
            if any(trains):
                holder = _Holder(self.model.trained_by(name).values())
                self._wrappers[name] = DistributedDataParallel(
                    holder, init_sync=False, find_unused_parameters=True
                )
        return self._wrappers[name]


class WithAveraging(_Replicated):
    """Averages finished gradients itself, as compiled code runs none of DDP's hooks."""

    def finish_gradients(self, parameters: list[torch.Tensor]) -> None:
        # Each worker must send the same tensors, so they first count who has which gradient.
        workers = self.fit.workers
        has = [[p.grad is not None, p.grad is not None and p.grad.is_sparse] for p in parameters]
        counts = workers.total(has).tolist()
        dense = []
        for parameter, (n_having, n_sparse) in zip(parameters, counts, strict=True):
            if not n_having:
                continue
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if n_sparse else zeros
            parameter.grad.div_(workers.count)
            if n_sparse:
                dist.all_reduce(parameter.grad)
            else:
                dense.append(parameter.grad)
        if dense:
            flat = torch.cat([grad.flatten() for grad in dense])
            dist.all_reduce(flat)
            for grad, part in zip(dense, flat.split([x.numel() for x in dense]), strict=True):
                grad.copy_(part.view_as(grad))


class _Outline(NamedTuple):
    """What must be equal on all workers."""

    samples: list[int | np.ndarray]
    shapes: list[torch.Size]
    epochs_done: int
    last_epoch: int
    step: int


def _require_agreement(fit: FitState) -> None:
    """Raise the same error on every worker if they differ in data, architecture or progress.

    They share out rows by position, so with different data they would train on, and validate on,
    an unnoticed mixture.
    """
    model = fit.model
    for source in fit.sources():
        _refuse_own_sharding(source)
    outline = _Outline(
        [values for source in fit.sources() for values in _sample(source)],
        [x.shape for m in model.modules.values() for x in (*m.parameters(), *m.buffers())],
        len(model.history),
        fit.last_epoch,
        model.progress.step,
    )
    main, *others = fit.workers.gather(outline)
    for rank, other in enumerate(others, 1):
        is_as_long = len(other.samples) == len(main.samples)
        if not (is_as_long and all(map(_close, other.samples, main.samples))):
            raise ValueError(f"Workers 0 and {rank} were given different data. {_SAME_DATA}")
        if other.shapes != main.shapes:
            raise ValueError(f"Workers 0 and {rank} built modules of different shapes.")
        same_epochs = other.epochs_done == main.epochs_done and other.last_epoch == main.last_epoch
        if not (same_epochs and other.step == main.step):
            raise ValueError(
                f"Worker 0 would train from epoch {main.epochs_done} to {main.last_epoch}, but "
                f"worker {rank} from {other.epochs_done} to {other.last_epoch}. Give all workers "
                "the same parameters, and keep checkpoints in a folder that all of them can read."
            )


def _refuse_own_sharding(source: Source) -> None:
    inputs = source.inputs
    options = vars(inputs.original) if isinstance(inputs, Stream) else inputs.reader.loader
    samplers = (options.get("sampler"), getattr(options.get("batch_sampler"), "sampler", None))
    if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in samplers):
        raise ValueError(
            "With a DistributedSampler only the main worker's rows would be used. Remove it: "
            "distributed=True shares out each batch."
        )


def _sample(source: Source) -> list[int | np.ndarray]:
    """Describe a source by a few numbers. Only the main worker reads a stream."""
    if isinstance(source.inputs, Stream):
        return []
    rows = source.rows()
    picked = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    columns = [source.take_from((source.y, source.weight), picked)]
    # A dataset or a collate function may augment at random, so its inputs prove nothing.
    if isinstance(source.inputs, Arrays) and source.inputs.collate is None:
        columns.append(source.inputs.take(picked).X)
    n_sums = len(picked) if source.row_size else 1
    sums = [x.reshape(n_sums, -1).cpu().float().abs().nansum(1).numpy() for x in tensors(columns)]
    return [len(rows), *sums]


def _close(a: int | np.ndarray, b: int | np.ndarray) -> bool:
    if isinstance(a, int) or np.shape(a) != np.shape(b):
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=1e-3, atol=1e-5)  # machines may round their preprocessing apart
