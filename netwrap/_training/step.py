"""The one impure call: backward, accumulation, clipping and the update."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from netwrap._capture.call import Call
from netwrap._capture.captured_step import CapturedStep
from netwrap._capture.guard import Unwatched
from netwrap._capture.recording import Run
from netwrap._data.batch import Batch
from netwrap._model import update
from netwrap._model.config import Config
from netwrap._model.means import Output, Scalar, as_output
from netwrap._model.model import Model
from netwrap._model.optimizer_needs import Needs, needs_of
from netwrap._model.optimizer_rules import GradientStep
from netwrap._model.runtime import rnns_on_cuda, with_backward
from netwrap._model.snapshot import Snapshot
from netwrap._training import capturing
from netwrap._training.callback import Hooks
from netwrap._training.kernels import Kernels, kernels_for
from netwrap._training.non_finite import LossWatch
from netwrap._training.state import FitState, LossFunction, Parallel
from netwrap._training.weights import WatchedBatch, needs_rescaling, rescaled
from netwrap._utils.accumulators import per_weight
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import map_tensors


class Updater:
    """One optimizer, and what a fit keeps between its steps."""

    def __init__(self, name: str, model: Model) -> None:
        config = model.config
        runtime = model.runtime
        self.name = name
        self.optimizer = model.optimizers[name]
        self.update = update.fast_step(self.optimizer)
        self.needs = needs_of(
            self.optimizer, config.params.get(name), config.optimizer_settings(name)
        )
        self.needs_closure = self.needs in (Needs.CLOSURE, Needs.SECOND_PASS)
        self.scaler = None
        if runtime.mixed_dtype == torch.float16:
            self.scaler = torch.amp.GradScaler(runtime.device.type)
        self.captures = capturing.Captures()
        self.gathered: Scalar | None = None  # the share of the batches so far, within a step
        self.weights_checked = False  # whether the loss has been seen to read the rows' weights
        self.rescales: bool | None = None  # its gradients, as `weights.py` says; `None` if unknown

    def parameters(self) -> list[Tensor]:
        """List what the optimizer trains."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


Backward = Callable[[Updater, LossFunction, Batch], Output]


class Stepper(Unwatched):
    """Runs `optimize`: in Python or as a captured step, alone or on several workers."""

    def __init__(self, fit: FitState, hooks: Hooks, parallel: Parallel | None) -> None:
        model = fit.model
        config = model.config
        self.fit = fit
        self.model = model
        self.hooks = hooks
        self.parallel = parallel
        self.updaters = {name: Updater(name, model) for name in model.optimizers}
        self.clip = config.clip_grad_norm
        # Whether one step combines the gradients of several batches, or of several workers.
        self.combines = config.accumulate_batches > 1 or fit.workers.count > 1
        self.in_loss: Updater | None = None  # whose training loss is being computed
        self._watched: WatchedBatch | None = None
        self._kernels = Kernels()
        self._watch = LossWatch(fit)
        self._rnns = rnns_on_cuda(model.modules.values(), model.runtime.device)
        self._unit = config.batch_size or 1  # keeps scaled losses near their own size
        self._is_updated = False  # whether compiled code has clipped and updated in this step
        self._may_repeat = False
        self._run: Run | None = None
        self._end_of_run = math.inf  # the step before which the run is closed
        for updater in self.updaters.values():
            _check_needs(updater, config)

    def begin(self) -> None:
        """Run before training, once the rows are split and a checkpoint is resumed."""
        # A recorded step, and the cheaper kernels, can be differentiated only once.
        needs_graph = any(updater.needs is Needs.GRAPH for updater in self.updaters.values())
        if not needs_graph:
            self._kernels = kernels_for(self.fit)
        for name, updater in self.updaters.items():
            if updater.scaler is not None and name in self.model.progress.scalers:
                updater.scaler.load_state_dict(self.model.progress.scalers[name])
        if self.parallel is not None:
            self.parallel.begin()
        for name, captures in capturing.captures_for(self.fit, self.hooks).items():
            if self.updaters[name].needs is Needs.GRAPH:
                captures = capturing.Captures(f"the optimizer {Needs.GRAPH.value}")
            self.updaters[name].captures = captures

    def end(self) -> None:
        """Run after training."""
        self._close_run()
        self.model.progress.plan = self.updaters["optimizer"].captures.plan()

    def optimize(self, loss_fn: LossFunction, batch: Batch, name: str) -> Output:
        """Take a step of the optimizer `name`, or gather gradients for one."""
        if name not in self.updaters:
            raise ValueError(f"There is no optimizer {name!r}.{did_you_mean(name, self.updaters)}")
        updater = self.updaters[name]
        if updater.rescales is None:
            # A line search needs the gradient of the very loss that it sees.
            updater.rescales = updater.needs is not Needs.CLOSURE and needs_rescaling(
                self.fit, loss_fn, batch
            )

        if updater.needs_closure:
            output = self._step_with_closure(updater, loss_fn, batch)
        else:
            self._is_updated = False
            forward_backward = self._way_to_gradients(updater, batch)
            output = forward_backward(updater, loss_fn, batch)
            self._watch.check(output["loss"], loss_fn, batch, is_updated=self._is_updated)
            if updater.needs is Needs.GRAPH:
                self._watch.check_gradients(updater.parameters(), loss_fn, batch)
            if self.fit.accumulating:
                return output
            if not self._is_updated:
                self._finish_gradients(updater)
                self._update(updater)
        self.count_step(name)
        return output

    def count_step(self, name: str) -> None:
        """Record that the optimizer `name` has stepped."""
        if name == "optimizer":
            self.model.progress.step += 1
            self._kernels.follow(self.model.progress)
        for hook in self.hooks.step_end:
            hook(name)

    def synchronize(self) -> None:
        """Bring the model's state up to date, before it is validated or stored."""
        for name, updater in self.updaters.items():
            if updater.scaler is not None:
                self.model.progress.scalers[name] = updater.scaler.state_dict()
        if self.parallel is not None:
            self.parallel.synchronize()

    # From a batch to its gradients

    def _way_to_gradients(self, updater: Updater, batch: Batch) -> Backward:
        captured = None
        if self._kernels.allows_modes():  # recording uses one too
            captured = updater.captures.for_batch(batch)
        else:
            updater.captures.skip("a frozen TransformerEncoder takes torch's own fast path")
        if captured is not None:
            return functools.partial(self._captured_forward_backward, captured)
        if self.parallel is not None:
            return self._parallel_forward_backward
        return self._forward_backward

    def _forward_backward(
        self,
        updater: Updater,
        loss_fn: LossFunction,
        batch: Batch,
        captured: CapturedStep | None = None,
        share: Scalar | None = None,
    ) -> Output:
        """Compute the loss and its gradients.

        For a `captured` step, they are multiplied by its `share`, and not added to any others.
        """
        combines = self.combines and captured is None
        for_compiler = captured is not None and not captured.backend.gives_same_bits
        if not combines or updater.gathered is None:
            for group in updater.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

        self.in_loss = updater
        self._watched = None
        kernels = self._kernels.active(for_compiler=for_compiler)
        try:
            with self.model.runtime.autocast(), with_backward(self._rnns), kernels:
                output = as_output(loss_fn(batch if batch.weight is None else self.watched(batch)))
        finally:
            self.in_loss = None
        if self._watched is not None:
            updater.weights_checked = True
            self._watched.require_read()
        if updater.rescales:
            output = {**output, "loss": rescaled(output["loss"], self.fit, batch)}
        for hook in self.hooks.loss_computed:
            hook()

        loss = output["loss"]
        if not loss.requires_grad:
            raise ValueError(
                "The loss depends on no trainable parameter: all are frozen or unused."
            )
        if combines:
            share = self._gather_share(updater, batch)
        if share is not None:
            loss = loss * share
        self._backward(updater, loss)
        return {key: map_tensors(Tensor.detach, value) for key, value in output.items()}

    def _backward(self, updater: Updater, loss: Tensor) -> None:
        if updater.scaler is not None:
            loss = updater.scaler.scale(loss)
        if updater.needs is Needs.GRAPH:
            update.backward_with_graph(loss, updater.parameters())
        elif len(self.updaters) == 1:
            update.backward(loss, None)
        else:
            # One optimizer's loss must leave no gradient on another's parameters.
            trained = [parameter for parameter in updater.parameters() if parameter.requires_grad]
            if trained:
                update.backward(loss, trained)
        self._kernels.finish_step()

    def _parallel_forward_backward(
        self, updater: Updater, loss_fn: LossFunction, batch: Batch
    ) -> Output:
        assert self.parallel is not None
        with self.parallel.exchanging(updater.name, loss_fn) as wrapped:
            return self._forward_backward(updater, wrapped, batch)

    def _captured_forward_backward(
        self, captured: CapturedStep, updater: Updater, loss_fn: LossFunction, batch: Batch
    ) -> Output:
        parameters = updater.parameters()
        earlier = None if updater.gathered is None else [p.grad for p in parameters]
        share = self._gather_share(updater, batch) if self.combines else None
        in_python = functools.partial(
            self._forward_backward, updater, loss_fn, batch, captured, share
        )
        output = captured.step(in_python, Call(loss_fn, batch, share), parameters)
        self._is_updated = captured.has_updated
        if earlier is not None:
            _add_gradients(parameters, earlier)
        if self._may_repeat:
            self._open_run(captured, updater, batch)
        return output

    def watched(self, batch: Batch) -> Batch:
        """Return `batch` for the loss, so that ignoring its weights is noticed once."""
        if self.in_loss is None or self.in_loss.weights_checked or batch.weight is None:
            return batch
        self._watched = WatchedBatch.of(batch)
        return self._watched

    def _gather_share(self, updater: Updater, batch: Batch) -> Scalar:
        """Note and return the factor of a batch's gradients, among those that one step combines."""
        share: Scalar
        if self.model.loss.sums:
            share = min(batch.n_rows, 1)  # a worker may have got no row
        elif updater.rescales:  # the gradients carry the batch's own weight already
            share = self.fit.expected_weight(batch) / self._unit
        else:
            share = self.fit.total_weight(batch) / self._unit
        updater.gathered = share if updater.gathered is None else updater.gathered + share
        return share

    # From the gradients to new weights

    def _finish_gradients(self, updater: Updater) -> None:
        if self.parallel is not None:
            self.parallel.finish_gradients(updater.parameters())
        if updater.scaler is not None:
            updater.scaler.unscale_(updater.optimizer)
        if self.combines:
            # The exchange has already divided by the number of workers.
            factor = per_weight(self.fit.workers.count, self._total_share(updater.gathered))
            updater.gathered = None
            for parameter in updater.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        for hook in self.hooks.grad_computed:
            hook(updater.name)
        if self.clip is not None:
            update.clip(updater.parameters(), self.clip)

    def _total_share(self, share: Scalar | None) -> Scalar:
        """Return what the combined gradients are divided by."""
        return 1 if self.model.loss.sums else self.fit.workers.total(share)

    def _update(self, updater: Updater) -> None:
        if updater.scaler is None:
            updater.update()
        else:
            updater.scaler.step(updater.optimizer)
            updater.scaler.update()

    def _step_with_closure(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> Output:
        outputs = []

        def closure() -> Tensor:
            forward_backward = self._way_to_gradients(updater, batch)
            outputs.append(forward_backward(updater, loss_fn, batch))
            loss = outputs[-1]["loss"]
            if len(outputs) == 1:  # a line search may try points at which it is not finite
                self._watch.check(loss, loss_fn, batch)
                self._watch.check_gradients(updater.parameters(), loss_fn, batch)
            share = updater.gathered
            self._finish_gradients(updater)
            if not self.combines:
                return loss
            # A line search must see the same loss on every worker.
            total = self._total_share(share)
            return torch.as_tensor(self.fit.workers.total(loss * share) / total)

        with Snapshot() as snapshot:
            if updater.needs is Needs.SECOND_PASS:
                closure()
                # BatchNorm's statistics are those of the first pass, at the real weights.
                modules = self.model.modules.values()
                snapshot.keep_values(x for module in modules for x in module.buffers())
            updater.optimizer.step(closure)  # type: ignore[arg-type]
        return outputs[0]

    # Runs: one check of a captured step serves all the like batches that follow it.

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Let `repeat` take steps during one epoch, where that is safe."""
        # The loss may read the history, which has grown.
        if self._run is not None and self._run.guard.change() is not None:
            self._close_run()
        needs_closure = self.updaters["optimizer"].needs_closure
        self._may_repeat = self._run is not None or (
            not needs_closure and capturing.allows_runs(self.fit, self.hooks)
        )
        try:
            yield
        finally:
            self._may_repeat = False
            if not capturing.is_undisturbed(self.fit, self.hooks):
                self._close_run()

    def repeat(self, batch: Batch) -> Output | None:
        """Take the last step again on `batch`, unchecked. Return `None` if that is not possible."""
        if self._run is None:
            return None
        progress = self.model.progress
        output = self._run.step(batch) if progress.step < self._end_of_run else None
        if output is None:
            self._close_run()
        else:
            progress.step += 1
        return output

    def _open_run(self, captured: CapturedStep, updater: Updater, batch: Batch) -> None:
        check = functools.partial(self._watch.check, loss_fn=self.fit.host.steps.compute_loss)
        self._run = captured.open_run(batch, self._step_for_run, check)
        self._end_of_run = updater.captures.next_change()

    def _close_run(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def _step_for_run(self, trained: list[Tensor]) -> GradientStep:
        """Return what takes the gradients of `trained`, and updates the weights."""
        updater = self.updaters["optimizer"]
        if self.clip is None:
            direct = update.step_on_gradients(updater.optimizer, trained)
            if direct is not None:
                return direct

        def step(gradients: Sequence[Tensor]) -> None:
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient
            self._finish_gradients(updater)
            self._update(updater)

        return step


def _check_needs(updater: Updater, config: Config) -> None:
    """Refuse settings under which an optimizer cannot get what it needs."""
    settings = {"precision='16-mixed'": updater.scaler is not None}
    if updater.needs_closure:
        settings["accumulate_batches"] = config.accumulate_batches > 1
    else:
        settings["distributed"] = config.distributed
    if updater.needs is not Needs.GRADIENTS and any(settings.values()):
        raise ValueError(
            f"{type(updater.optimizer).__name__} {updater.needs.value}, so it works with neither "
            f"{' nor '.join(sorted(settings))}."
        )


def _add_gradients(parameters: list[Tensor], earlier: list[Tensor | None]) -> None:
    """Add a batch's gradients to those of the batches before it."""
    for parameter, before in zip(parameters, earlier, strict=True):
        if before is not None:
            parameter.grad = before if parameter.grad is None else before.add_(parameter.grad)
