"""The state of a random generator that a module or callback holds, as plain data."""

import json
import random

import numpy as np
import torch
from sklearn.utils import check_random_state


def kind_of(value: object) -> str | None:
    """Name the algorithm of a generator. The global ones do not count: each epoch seeds them."""
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return f"torch on {value.device.type}"
    if isinstance(value, np.random.Generator):
        return type(value.bit_generator).__name__
    if isinstance(value, np.random.RandomState) and value is not check_random_state(None):
        return "RandomState"
    return "Random" if type(value) is random.Random else None


def state_of(generator: object) -> str:
    """Return a generator's state as JSON."""
    state: object
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        assert isinstance(generator, random.Random)
        state = generator.getstate()
    return json.dumps(state, default=lambda array: array.tolist())


def set_state(generator: object, text: str) -> None:
    """Give a generator what `state_of` returned for one of its kind."""
    state = json.loads(text)
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        assert isinstance(generator, random.Random)
        version, numbers, next_gaussian = state
        generator.setstate((version, tuple(numbers), next_gaussian))
