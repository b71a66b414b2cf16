"""Everything that a fit builds and a later call needs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from netwrap._data.inputs import Reader
from netwrap._data.schema import Schema
from netwrap._history.history import History
from netwrap._model.runtime import Runtime
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss
from netwrap._training.callback import Callback


@dataclass
class Progress:
    """How far training has come."""

    seed: int
    step: int = 0
    stopped: bool = False
    restored_epoch: int | None = None  # whose weights the modules hold, if not the last one's
    scalers: dict[str, dict[str, Any]] = field(default_factory=dict)  # loss scales, by optimizer


@dataclass
class Model:
    """The fitted state of an estimator, whose public attributes point into it."""

    params: dict[str, Any]  # as of the last fit
    runtime: Runtime
    reader: Reader
    schema: Schema
    task: Task
    progress: Progress
    components: dict[str, Any]
    optimizer_of: dict[str, str | None]  # by component
    loss: Loss
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    callbacks: dict[str, Callback] = field(default_factory=dict)
    history: History = field(default_factory=History)
    is_main: bool = True  # false on the other workers of a distributed fit

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The components that are modules."""
        return {name: part for name, part in self.components.items() if isinstance(part, nn.Module)}

    def trained_by(self, optimizer: str) -> dict[str, nn.Module]:
        """Return the modules of one optimizer."""
        return {k: part for k, part in self.modules.items() if self.optimizer_of[k] == optimizer}

    def train(self) -> None:
        """Put the modules that are trained in training mode."""
        for name, module in self.modules.items():
            if self.optimizer_of[name] is not None and not module.training:
                module.train()

    def eval(self) -> None:
        """Put all modules in eval mode."""
        for module in self.modules.values():
            module.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run in eval mode without gradients, then give every layer its mode back."""
        training = [module for module in self.modules.values() if module.training]
        resting = [part for module in training for part in module.modules() if not part.training]
        for module in training:
            module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.train()
            for part in resting:
                part.training = False

    def move(self, runtime: Runtime) -> None:
        """Continue on another device."""
        if runtime.device != self.runtime.device:
            for module in self.modules.values():
                module.to(runtime.device)
            for optimizer in self.optimizers.values():
                optimizer.load_state_dict(optimizer.state_dict())  # follows the parameters
        self.runtime = runtime
