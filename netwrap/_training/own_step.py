"""Noticing a `train_step` that updates the weights by itself, past what the fit was told to do."""

from collections.abc import Callable
from typing import Any

import torch

from netwrap._checks.names import refuse
from netwrap._data.batch import Batch
from netwrap._training.callback import Callback, overrides
from netwrap._training.state import FitState
from netwrap._training.step import WatchedBatch

_STEP_HOOKS = ("on_loss_computed", "on_grad_computed", "on_step_end")


class OwnStepWatch:
    """Watches the first epoch of a fit whose `train_step` or `train_epoch` is overridden."""

    def __init__(self, fit: FitState, callbacks: list[Callback]) -> None:
        self.fit = fit
        self.callbacks = callbacks
        self.steps_before = fit.model.progress.step
        self.size_before = self._size_of_weights()
        self.ignores_weights: bool | None = None  # `None` until a batch has had weights

    def watching(self, train_step: Callable[[Batch], Any]) -> Callable[[Batch], Any]:
        """Wrap `train_step`, to see whether it reads the first weights that it gets."""

        def watched_step(batch: Batch) -> Any:
            if batch.weight is None or self.ignores_weights is not None:
                return train_step(batch)
            watched = WatchedBatch(batch.X, batch.y, batch.weight, batch.n_rows)
            output = train_step(watched)
            self.ignores_weights = not watched.weights_read
            return output

        return watched_step

    def check(self) -> None:
        """Refuse the settings that only `optimize` applies, if the epoch has trained without it."""
        model = self.fit.model
        if model.progress.step != self.steps_before or self._size_of_weights() == self.size_before:
            return
        if dropped := self._dropped_settings():
            refuse(
                model.config.params,
                "own_step",
                f"The overridden step calls backward and step itself, so {' and '.join(dropped)} "
                "would have no effect. Let it return self.optimize(loss_fn, batch), where "
                "loss_fn(batch) only computes the loss.",
            )

    def _dropped_settings(self) -> list[str]:
        model = self.fit.model
        config = model.config
        is_set = {
            "clip_grad_norm": config.clip_grad_norm is not None,
            "accumulate_batches": config.accumulate_batches > 1,
            "validate_every_steps": config.validate_every_steps is not None,
            "mixed precision": model.runtime.mixed_dtype is not None,
            "distributed": config.distributed,
            "the rows' weights": bool(self.ignores_weights),
        }
        dropped = [name for name in is_set if is_set[name]]
        for callback in self.callbacks:
            acts_on_steps = any(overrides(callback, hook) for hook in _STEP_HOOKS)
            acts_on_steps &= getattr(callback, "method", None) != "swa"  # which averages by epoch
            if acts_on_steps and callback.run_stage not in ("measure", "report"):
                dropped.append(type(callback).__name__)
        return dropped

    def _size_of_weights(self) -> float:
        modules = self.fit.model.trained_by("optimizer").values()
        weights = [p.detach() for module in modules for p in module.parameters() if p.requires_grad]
        return float(torch.nn.utils.get_total_norm(weights))
