"""A check of a pack's first gradients against those that a fit of its own would get."""

import copy

import torch

from netwrap._data.batch import Batch
from netwrap._inference import call
from netwrap._training.model import Model

# In single precision, rounding can tip a ReLU or a maximum and so change one row's gradient.
_TOLERANCE = {torch.float32: 0.05, torch.float64: 1e-6}


class Audit:
    """Catches code that acts otherwise in a pack, as a hook set only `if x.requires_grad`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.module = copy.deepcopy(model.components["module"]).train()
        self.is_done = self.has_failed = False

    def run(self, batch: Batch, generator: torch.Generator, grads: torch.Tensor) -> None:
        """Compare `grads`, for which dropout has drawn from `generator` since it was seeded."""
        self.is_done, model = True, self.model
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
        if generator.device.type != "cpu" and not torch.equal(fresh, generator.get_state()):
            return  # an accelerator's own dropout draws other numbers
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(generator.initial_seed())
            model.task.loss(model.loss, call(self.module, batch.X), batch).backward()
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        expected = torch.cat([parameter.grad.flatten() for parameter in trained])
        self.has_failed = bool(
            (grads - expected).norm() > _TOLERANCE[grads.dtype] * expected.norm()
        )
