"""Running a module under weights far from its own, to see what stays true of its output."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import nn

from netwrap._model.copying import copy_instance
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.snapshot import holding, ignoring_errors, is_ordinary_float
from netwrap._tasks.loss import main_output
from netwrap._utils.nested import map_tensors
from netwrap._utils.types import Nested

_PERTURBATIONS = 16  # a tanh passes for a probability in each with a chance of at most a half
_GAIN = 100.0  # by which a perturbed layer amplifies: enough to saturate any activation
_NOISE_LENGTH = 4099  # a prime, so that the repeats do not line up with the rows of a matrix
_SHARE_AFTER_NAN = 0.8  # of the weights that were perturbed when the output became NaN


def on_cpu(module: nn.Module) -> nn.Module:
    """Return `module`, or its copy on the CPU, to run made-up input.

    Such input can hold a bad index. On a CPU that is an exception. On CUDA it is a device assert,
    which ends all use of the GPU in the process.
    """
    if all(x.is_cpu for x in (*module.parameters(), *module.buffers())):
        return module
    return copy_instance(module, to_cpu=True).cpu()


def weights_to_perturb(module: nn.Module) -> list[torch.Tensor]:
    """List the weights that training can change, and those of the last layer."""
    weights: list[torch.Tensor] = [p for p in module.parameters() if is_ordinary_float(p)]
    if not any(weight.requires_grad for weight in weights):
        return weights
    last = _last_layer(module)
    return [weight for weight in weights if weight.requires_grad or weight in last]


def perturbed(
    weights: Sequence[torch.Tensor], gains: Sequence[float], seed: int
) -> contextlib.AbstractContextManager[None]:
    """Add noise to weights for a while, so that each layer amplifies by about its gain."""
    rng = np.random.default_rng(seed)

    def noisy(weight: torch.Tensor, gain: float) -> torch.Tensor:
        # Repeating a short draw is much faster than drawing for a large layer.
        noise = rng.standard_normal(min(weight.numel(), _NOISE_LENGTH), "f")
        if noise.size < weight.numel():
            noise = np.resize(noise, weight.numel())
        step = torch.from_numpy(noise.reshape(weight.shape)).to(weight)
        fan_in = math.prod(weight.shape[1:]) or 1
        return weight.detach().add(step, alpha=gain / math.sqrt(fan_in))

    return holding(weights, map(noisy, weights, gains))


def under_stress(
    module: nn.Module, X: Nested, main: Callable[[Nested], torch.Tensor] = main_output
) -> Iterator[torch.Tensor]:
    """Yield the module's main output for weights far from its own.

    The second output mirrors the first: the noise is the same, with the other sign in the last
    layer. So these two mostly show both ends of the last activation.
    """
    weights = weights_to_perturb(module)
    if not weights:
        yield from _for_other_inputs(module, X, main)
        return
    last = _last_layer(module)
    rng = np.random.default_rng(0)
    gain = _GAIN
    share = 1.0  # of the weights that are perturbed

    def run(gains: list[float], seed: int) -> torch.Tensor | None:
        with ignoring_errors(), perturbed(weights, gains, seed), torch.no_grad():
            output = with_gradients_if_needed(call, module, map_tensors(torch.clone, X))
            values = main(output).clone()  # it may be a view of a weight
            return None if values.isnan().any() else values
        return None

    count = 0
    for seed in range(2 * _PERTURBATIONS):
        gains = [gain if rng.random() < share else 0.0 for _ in weights]
        values = run(gains, seed)
        if values is None:  # an overflow, or the root of a negative weight
            gain /= 2
            share *= _SHARE_AFTER_NAN
            continue
        yield values
        count += 1
        if count == 1:
            pairs = zip(weights, gains, strict=True)
            mirrored = run([-own if weight in last else own for weight, own in pairs], seed)
            if mirrored is not None and not mirrored.equal(values):
                yield mirrored
        if count == _PERTURBATIONS:
            return


def _for_other_inputs(
    module: nn.Module, X: Nested, main: Callable[[Nested], torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Stress a module that has no weights by noise on its input."""
    rng = np.random.default_rng(0)

    def noisy(x: torch.Tensor) -> torch.Tensor:
        x = x.detach().to("cpu", copy=True)
        if not x.is_floating_point():
            return x
        return x + _GAIN * torch.from_numpy(rng.standard_normal(x.shape, "f")).to(x)

    for _ in range(_PERTURBATIONS):
        values = None
        with ignoring_errors(), torch.no_grad():
            values = main(call(on_cpu(module), map_tensors(noisy, X)))
        if values is not None and not values.isnan().any():
            yield values


def _last_layer(module: nn.Module) -> set[torch.Tensor]:
    """Return the weights of the layer that was defined last, which is mostly the head."""
    for layer in reversed(list(module.modules())):
        if own := list(layer.parameters(recurse=False)):
            return set(own)
    return set()
