"""The one impure call: backward, accumulation, clipping and the update."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from netwrap._data.batch import Batch
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.recurrent import rnns_on_cuda, with_backward
from netwrap._training import update
from netwrap._training.callback import Hooks
from netwrap._training.layout import ChannelsLast, channels_last_for
from netwrap._training.state import FitState
from netwrap._training.weights import is_weighted_mean
from netwrap._utils.accumulators import per_weight
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import map_tensors
from netwrap._utils.params import signature

LossFunction = Callable[[Batch], Any]


class Updater:
    """One optimizer, and the gradients gathered for its next step."""

    def __init__(self, name: str, optimizer: Optimizer, model: Model) -> None:
        self.name, self.optimizer = name, optimizer
        self.update = update.fast_step(optimizer)
        closure = signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.scaler = None
        if model.runtime.mixed_dtype == torch.float16:
            self.scaler = torch.amp.GradScaler(model.runtime.device.type)
        self.gathered: Any = None  # the weight of the batches so far; `None` between steps
        self.weights_checked = False
        self.rescales: bool | None = None  # its gradients, as `weights.py` says; `None` if unknown

    def parameters(self) -> list[torch.Tensor]:
        """List what the optimizer trains."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class Stepper:
    """Runs `optimize`. Subclasses compile it, or spread it over workers."""

    def __init__(self, fit: FitState, hooks: Hooks) -> None:
        self.fit, self.model, self.hooks, self.workers = fit, fit.model, hooks, fit.workers
        model, config = fit.model, fit.model.config
        self.updaters = {name: Updater(name, opt, model) for name, opt in model.optimizers.items()}
        self.clip = config.clip_grad_norm
        self.combines = config.accumulate_batches > 1 or fit.workers.count > 1
        self.in_loss: Updater | None = None  # whose training loss is being computed
        self._watched: Any = None
        self._layout: ChannelsLast | None = None
        self._rnns = rnns_on_cuda(model.modules.values(), model.runtime.device)
        self._unit = config.batch_size or 1  # keeps scaled losses near their own size
        for updater in self.updaters.values():
            if updater.needs_closure and (config.accumulate_batches > 1 or updater.scaler):
                raise ValueError(
                    f"{type(updater.optimizer).__name__} evaluates the loss several times a step, "
                    "so it works with neither accumulate_batches nor precision='16-mixed'."
                )

    def begin(self) -> None:
        """Run before training, once the rows are split and a checkpoint is resumed."""
        self._layout = channels_last_for(self.fit)
        for name, updater in self.updaters.items():
            if updater.scaler is not None and name in self.model.progress.scalers:
                updater.scaler.load_state_dict(self.model.progress.scalers[name])

    def optimize(self, loss_fn: LossFunction, batch: Batch, name: str) -> dict[str, Any]:
        """Take a step of the optimizer `name`, or gather gradients for one."""
        if name not in self.updaters:
            raise ValueError(f"There is no optimizer {name!r}.{did_you_mean(name, self.updaters)}")
        updater = self.updaters[name]
        if updater.rescales is None:
            updater.rescales = self._should_rescale(updater, loss_fn, batch)
        if updater.needs_closure:
            output = self._step_with_closure(updater, loss_fn, batch)
        else:
            output = self._backward(updater, loss_fn, batch)
            if self.fit.accumulating:
                return output
            self._finish_gradients(updater)
            self._update(updater)
        self.count_step(name)
        return output

    def steps(
        self, train_step: LossFunction, batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, Any]]:
        """Take an epoch's steps, and yield each batch with its output."""
        return ((batch, train_step(batch)) for batch in batches)

    def count_step(self, name: str) -> None:
        """Record that the optimizer `name` has stepped."""
        self.model.progress.step += name == "optimizer"
        for hook in self.hooks.step_end:
            hook(name)

    def synchronize(self) -> None:
        """Bring the model's state up to date, before it is validated or stored."""
        for name, updater in self.updaters.items():
            if updater.scaler is not None:
                self.model.progress.scalers[name] = updater.scaler.state_dict()

    def watched(self, batch: Batch) -> Batch:
        """Return `batch` for the loss, so that ignoring its weights is noticed once."""
        if self.in_loss is None or self.in_loss.weights_checked or batch.weight is None:
            return batch
        self._watched = WatchedBatch(batch.X, batch.y, batch.weight, batch.n_rows)
        return self._watched

    def _evaluate(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        self.in_loss, self._watched = updater, None
        try:
            with self._layout or self.model.runtime.autocast(), with_backward(self._rnns):
                output = as_output(loss_fn(batch if batch.weight is None else self.watched(batch)))
        finally:
            self.in_loss = None
        if self._watched is not None:
            updater.weights_checked = True
            if not self._watched.weights_read:
                raise ValueError(
                    "The rows have weights (from sample_weight, class_weight or a callback), but "
                    "the loss never reads batch.weight. Apply it in your get_loss, as in "
                    "(losses * batch.weight).sum() / batch.weight.sum().clamp_min(1e-12)."
                )
        if updater.rescales:
            loss = output["loss"]
            factor = self._relative_weight(batch)
            # This has the value of the loss, and its gradient times the factor.
            output = {**output, "loss": torch.lerp(loss.detach(), loss, factor.to(loss))}
        return output

    def _should_rescale(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> bool:
        # A line search needs the gradient of the very loss that it sees.
        if self.fit.mean_weight is None or updater.needs_closure:
            return False
        is_own = self.model.config.overrides("get_loss", "compute_loss", "train_step", "optimize")
        return not is_own or is_weighted_mean(self.fit, loss_fn, batch)

    def _relative_weight(self, batch: Batch) -> torch.Tensor:
        """Return a batch's weight, over what its rows would have at the mean training weight."""
        weight = torch.as_tensor(self.fit.total_weight(batch))
        return per_weight(weight, self.fit.expected_weight(batch))

    def _backward(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        if updater.gathered is None:
            updater.gathered = 0
            for group in updater.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        output = self._evaluate(updater, loss_fn, batch)
        for hook in self.hooks.loss_computed:
            hook()
        loss = output["loss"]
        if not loss.requires_grad:
            raise ValueError(
                "The loss depends on no trainable parameter: all are frozen or unused."
            )
        if self.combines:
            share = self._share(updater, batch)
            loss, updater.gathered = loss * share, updater.gathered + share
        if updater.scaler is not None:
            loss = updater.scaler.scale(loss)
        # With several optimizers, one's loss must leave no gradient on another's parameters.
        if len(self.updaters) == 1:
            update.backward(loss, None)
        elif own := [parameter for parameter in updater.parameters() if parameter.requires_grad]:
            update.backward(loss, own)
        if self._layout:
            self._layout.restore()
        return {key: map_tensors(torch.Tensor.detach, value) for key, value in output.items()}

    def _share(self, updater: Updater, batch: Batch) -> Any:
        """Return the factor of a batch's gradients among those that one step combines."""
        if self.model.loss.sums:
            return min(batch.n_rows, 1)
        if updater.rescales:  # the gradients carry the batch's own weight already
            return self.fit.expected_weight(batch) / self._unit
        return self.fit.total_weight(batch) / self._unit

    def _finish_gradients(self, updater: Updater) -> None:
        gathered, updater.gathered = updater.gathered, None
        if updater.scaler is not None:
            updater.scaler.unscale_(updater.optimizer)
        if self.combines:
            total = 1 if self.model.loss.sums else self.workers.total(gathered)
            factor = per_weight(self.workers.count, total)  # DDP has divided by the count
            for parameter in updater.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        for hook in self.hooks.grad_computed:
            hook(updater.name)
        if self.clip is not None:
            update.clip(updater.parameters(), self.clip)

    def _update(self, updater: Updater) -> None:
        if updater.scaler is None:
            updater.update()
        else:
            updater.scaler.step(updater.optimizer)
            updater.scaler.update()

    def _step_with_closure(
        self, updater: Updater, loss_fn: LossFunction, batch: Batch
    ) -> dict[str, Any]:
        outputs = []

        def closure() -> Any:
            outputs.append(self._backward(updater, loss_fn, batch))
            loss, share = outputs[-1]["loss"], updater.gathered
            self._finish_gradients(updater)
            if not self.combines:
                return loss
            # A line search must see the same loss on every worker.
            total = 1 if self.model.loss.sums else self.workers.total(share)
            return torch.as_tensor(self.workers.total(loss * share) / total)

        updater.optimizer.step(closure)
        return outputs[0]


class WatchedBatch(Batch):
    """A batch that notes whether a loss looks at its weights."""

    weights_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "weight":
            object.__setattr__(self, "weights_read", True)
        return super().__getattribute__(name)
