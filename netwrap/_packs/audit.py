"""A check of a pack's first step against the step that a member takes by itself."""

import torch
from torch import Tensor

from netwrap._capture.guard import Guard
from netwrap._capture.observer import Observer
from netwrap._data.batch import Batch
from netwrap._model.model import Model
from netwrap._model.snapshot import Snapshot
from netwrap._packs.changes import guard_shared_state
from netwrap._packs.dropout import make_global
from netwrap._packs.fits import Unpackable

# In single precision, rounding can tip a ReLU or a maximum and so change one row's gradient.
_TOLERANCE = {torch.float32: 0.05, torch.float64: 1e-6}
_FLOOR = 0.01  # of the norm of all gradients: one that should be zero holds only rounding


class Audit:
    """Runs a member's own forward and backward pass, keeps the results, and takes it back."""

    def __init__(self, model: Model, batch: Batch, generator: torch.Generator) -> None:
        module = model.components["module"]
        observer = Observer()
        self.tensors = [*module.parameters(), *module.buffers()]
        with Snapshot() as before:
            before.keep_values(self.tensors)
            before.keep_generators(generator.device)
            make_global(generator)
            with observer.active():
                loss = model.compute_loss(batch)["loss"]
            loss.backward()
            self.expected = self._results(loss)
        # All members would share what the code changes outside their tensors.
        self.guard = Guard(model.components.values(), observer.code)
        self.shared_state = guard_shared_state(model.components.values(), observer.code)
        if problem := observer.problem or self.guard.problem:
            raise Unpackable(problem)

    def check(self, loss: Tensor) -> None:
        """Compare, once the pack has left the member's gradients in place."""
        if change := self.guard.change():
            raise Unpackable(f"the module or the criterion changes its attributes ({change})")
        tolerance = _TOLERANCE.get(loss.dtype, _TOLERANCE[torch.float32])
        for results, expected in zip(self._results(loss), self.expected, strict=True):
            sizes = torch.stack([each.norm() for each in expected])
            errors = torch.stack([(a - b).norm() for a, b in zip(results, expected, strict=True)])
            if (errors > tolerance * (sizes + _FLOOR * sizes.norm())).any():
                raise Unpackable("a member's step in a pack differs from its own")

    def _results(self, loss: Tensor) -> list[list[Tensor]]:
        grads = [tensor.grad for tensor in self.tensors if tensor.grad is not None]
        groups = grads, [loss, *self.tensors]
        return [[each.detach().to(loss.dtype, copy=True) for each in group] for group in groups]
