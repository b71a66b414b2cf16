"""One seed for a whole fit.

Each epoch seeds the generators afresh from the fit's seed and its own number. So the seed is
all the random state there is to store, and a split run draws what an unbroken one draws.
"""

import contextlib
import random
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch

SPLIT = 0  # the stream of the validation split; epochs count from 1


def draw_seed(random_state: Any) -> int:
    """Turn `random_state` into a seed; `None` draws one from torch's global generator."""
    if random_state is None:
        return int(torch.randint(2**31, (), device="cpu"))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
        return int(random_state)
    raise ValueError(
        "random_state must be None, an integer from 0 to 2**32 - 1 or a numpy RandomState, got "
        f"{random_state!r}."
    )


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the generators that modules, datasets and callbacks draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def enter_stream(
    seed: int, stream: int, device: torch.device, rank: int = 0
) -> np.random.Generator:
    """Seed the global generators for one worker; return a generator that all workers share."""
    shared = np.random.Generator(np.random.PCG64(np.array((seed, stream), np.uint32)))
    seed_globals((int(shared.bit_generator.random_raw()) + rank) % 2**32, device)
    return shared


@contextlib.contextmanager
def preserved_generators(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were found."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
