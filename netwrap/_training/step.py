"""The one impure call: backward, accumulation, clipping and the update."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from netwrap._data.batch import Batch
from netwrap._model.model import Model
from netwrap._model.optimizers import fast_step
from netwrap._training.callback import Hooks
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import map_tensors
from netwrap._utils.workers import Workers

LossFunction = Callable[[Batch], Any]


class Slot:
    """One optimizer, and the gradients gathered for its next step."""

    def __init__(self, name: str, optimizer: Optimizer, model: Model) -> None:
        self.name, self.optimizer = name, optimizer
        self.update = fast_step(optimizer)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.scaler = None
        if model.runtime.mixed_dtype == torch.float16:
            self.scaler = torch.amp.GradScaler(model.runtime.device.type)
        self.gathered: Any = None  # of the batches gathered; `None` between steps
        self.weights_checked = False

    def parameters(self) -> list[torch.Tensor]:
        """List what the optimizer trains."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class Stepper:
    """Runs `optimize`. Subclasses compile it, or spread it over workers."""

    def __init__(self, model: Model, hooks: Hooks, ctx: Context, workers: Workers) -> None:
        self.model, self.hooks, self.ctx, self.workers = model, hooks, ctx, workers
        self.slots = {name: Slot(name, opt, model) for name, opt in model.optimizers.items()}
        self.clip = model.params["clip_grad_norm"]
        self.combines = model.params["accumulate_batches"] > 1 or workers.count > 1
        self.window_ends = True  # false while the loop has more batches for the same step
        self.replacement: Batch | None = None  # the batch that the loss got from `on_forward_end`
        self.in_loss: Slot | None = None  # whose training loss is being computed
        self._watched: Any = None
        self._unit = model.params["batch_size"] or 1  # keeps scaled losses near their own size
        for slot in self.slots.values():
            if slot.needs_closure and (model.params["accumulate_batches"] > 1 or slot.scaler):
                raise ValueError(
                    f"{type(slot.optimizer).__name__} evaluates the loss several times a step, so "
                    "it works with neither accumulate_batches nor precision='16-mixed'."
                )

    def begin(self) -> None:
        """Run before training, once the rows are split and a checkpoint is resumed."""
        for name, slot in self.slots.items():
            if slot.scaler is not None and name in self.model.progress.scalers:
                slot.scaler.load_state_dict(self.model.progress.scalers[name])

    def optimize(self, loss_fn: LossFunction, batch: Batch, name: str) -> dict[str, Any]:
        """Take a step of the optimizer `name`, or gather gradients for one."""
        if name not in self.slots:
            raise ValueError(f"There is no optimizer {name!r}.{did_you_mean(name, self.slots)}")
        slot = self.slots[name]
        if slot.needs_closure:
            output = self._step_with_closure(slot, loss_fn, batch)
        else:
            output = self._backward(slot, loss_fn, batch)
            if not self.window_ends:
                return output
            self._finish_gradients(slot)
            self._update(slot)
        self.count_step(name)
        return output

    def count_step(self, name: str) -> None:
        """Record that the optimizer `name` has stepped."""
        self.model.progress.step += name == "optimizer"
        for hook in self.hooks.step_end:
            hook(self.ctx, name)

    def total_weight(self, batch: Batch) -> Any:
        """Return the share of the current training batch among others."""
        mass = self.model.loss.total_weight(self.replacement or batch, self.model.task.plain_labels)
        return mass.to(self.model.runtime.dtype) if isinstance(mass, torch.Tensor) else mass

    def synchronize(self) -> None:
        """Bring the model's state up to date, before it is validated or stored."""
        for name, slot in self.slots.items():
            if slot.scaler is not None:
                self.model.progress.scalers[name] = slot.scaler.state_dict()

    def watched(self, batch: Batch) -> Batch:
        """Return `batch` for the loss, so that ignoring its weights is noticed once."""
        if self.in_loss is None or self.in_loss.weights_checked or batch.weight is None:
            return batch
        self._watched = _WatchedBatch(batch.X, batch.y, batch.weight, batch.n_rows)
        return self._watched

    def _evaluate(self, slot: Slot, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        self.in_loss, self._watched = slot, None
        try:
            with self.model.runtime.autocast():
                output = as_output(loss_fn(self.watched(batch)))
        finally:
            self.in_loss = None
        if self._watched is not None:
            slot.weights_checked = True
            if not self._watched.weights_read:
                raise ValueError(
                    "The rows have weights (from sample_weight, class_weight or a callback), but "
                    "the loss never reads batch.weight. Apply it in your get_loss, as in "
                    "(losses * batch.weight).sum() / batch.weight.sum().clamp_min(1e-12)."
                )
        return output

    def _backward(self, slot: Slot, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        if slot.gathered is None:
            slot.gathered = 0
            for parameter in slot.parameters():
                parameter.grad = None
        output = self._evaluate(slot, loss_fn, batch)
        for hook in self.hooks.loss_computed:
            hook(self.ctx)
        loss = output["loss"]
        if not loss.requires_grad:
            raise ValueError(
                "The loss depends on no trainable parameter: all are frozen or unused."
            )
        if self.combines:
            share = self._share(batch)
            loss, slot.gathered = loss * share, slot.gathered + share
        if slot.scaler is not None:
            loss = slot.scaler.scale(loss)
        # With several optimizers, one's loss must leave no gradient on another's parameters.
        own = [p for p in slot.parameters() if p.requires_grad] if len(self.slots) > 1 else None
        if own != []:
            _backward(loss, own)
        return {key: map_tensors(torch.Tensor.detach, value) for key, value in output.items()}

    def _share(self, batch: Batch) -> Any:
        """Return the factor of a batch's gradients among those that one step combines."""
        return (
            min(batch.n_rows, 1) if self.model.loss.sums else self.total_weight(batch) / self._unit
        )

    def _finish_gradients(self, slot: Slot) -> None:
        mass, slot.gathered = slot.gathered, None
        if slot.scaler is not None:
            slot.scaler.unscale_(slot.optimizer)
        if self.combines:
            total = 1 if self.model.loss.sums else self.workers.total(mass)
            factor = self.workers.count / (total + (total == 0))  # DDP has divided by the count
            for parameter in slot.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        for hook in self.hooks.grad_computed:
            hook(self.ctx, slot.name)
        if self.clip is not None:
            torch.nn.utils.clip_grad_norm_(slot.parameters(), self.clip)

    def _update(self, slot: Slot) -> None:
        if slot.scaler is None:
            slot.update()
        else:
            slot.scaler.step(slot.optimizer)
            slot.scaler.update()

    def _step_with_closure(self, slot: Slot, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        outputs = []

        def closure() -> Any:
            outputs.append(self._backward(slot, loss_fn, batch))
            loss, share = outputs[-1]["loss"], slot.gathered
            self._finish_gradients(slot)
            if not self.combines:
                return loss
            # A line search must see the same loss on every worker.
            total = 1 if self.model.loss.sums else self.workers.total(share)
            return torch.as_tensor(self.workers.total(loss * share) / total)

        slot.optimizer.step(closure)
        return outputs[0]


def _backward(loss: torch.Tensor, inputs: list[torch.Tensor] | None) -> None:
    """`loss.backward(inputs=inputs)`, through torch's private engine where that is the same.

    The public call spends a tenth of a small network's step on checking its arguments.
    """
    if type(loss) is not torch.Tensor or not loss.is_cpu:
        return loss.backward(inputs=inputs)
    torch.autograd.Variable._execution_engine.run_backward(
        (loss,),
        (torch.ones_like(loss),),
        False,
        False,
        tuple(inputs or ()),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def as_output(result: Any) -> dict[str, Any]:
    """Accept a loss, or a dict that holds one."""
    output = result if isinstance(result, dict) else {"loss": result}
    loss = output.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(result)
        raise ValueError(
            f'A loss must be a scalar tensor, or a dict with one as "loss"; got {got}.'
        )
    return output


class _WatchedBatch(Batch):
    """A batch that notes whether a loss looks at its weights."""

    weights_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "weight":
            object.__setattr__(self, "weights_read", True)
        return super().__getattribute__(name)
