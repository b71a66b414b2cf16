"""A check of a pack's first gradients against those that a fit of its own would get."""

import random

import torch

from netwrap._data.batch import Batch
from netwrap._model.copying import copy_instance
from netwrap._model.model import Model

# In single precision, rounding can tip a ReLU or a maximum and so change one row's gradient.
_TOLERANCE = {torch.float32: 0.05, torch.float64: 1e-6}
_TRIES = 8


class Audit:
    """Catches code that acts otherwise in a pack, as a hook set only `if x.requires_grad`."""

    def __init__(self, model: Model) -> None:
        self.model = model.view()
        self.module = self.model.components["module"] = copy_instance(model.components["module"])
        self.module.train()
        self.is_done = False
        self.objection: str | None = None

    def run(self, batch: Batch, generator: torch.Generator, grads: torch.Tensor) -> None:
        """Compare `grads`, for which dropout has drawn from `generator` since it was seeded."""
        self.is_done, model, seed = True, self.model, generator.initial_seed()
        with torch.random.fork_rng([]):
            # Other threads (a Dask worker's) draw now and then; a module that draws always does.
            for _ in range(_TRIES):
                torch.default_generator.manual_seed(seed)
                python_state = random.getstate()
                loss = model.compute_loss(batch)["loss"]
                if random.getstate() == python_state:
                    break
            else:
                self.objection = "training draws from a global random generator"
                return
        unused = torch.Generator(generator.device).manual_seed(seed).get_state()
        if generator.device.type != "cpu" and not torch.equal(unused, generator.get_state()):
            return  # an accelerator's own dropout draws other numbers
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])
        if (grads - expected).norm() > _TOLERANCE[grads.dtype] * expected.norm():
            self.objection = "the module's gradients in a pack differ from its own"
