"""One seed for a whole fit.

Each epoch seeds the generators afresh from the fit's seed and its own number. So the seed is
all the random state there is to store, and a split run draws what an unbroken one draws.
"""

import contextlib
import os
import random
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch

SPLIT = 0  # the stream of the validation split; epochs count from 1

_CPU = torch.device("cpu")


@dataclass
class _States:
    """A snapshot of the global generators of a device. NumPy's and Python's count as the CPU's."""

    of_torch: torch.Tensor
    of_numpy: Any = None
    of_python: Any = None


@dataclass
class _Loan:
    """The user's states of a device's generators, and the thread of each block that uses them."""

    states: _States
    threads: list[int] = field(default_factory=list)


_loans: dict[torch.device, _Loan] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child would wait for ever for a thread that it lacks
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def draw_seed(random_state: Any) -> int:
    """Turn `random_state` into a seed; `None` draws one from torch's global generator."""
    if random_state is None:
        return _draw_from_users_generator()
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32:
        return int(random_state)
    raise ValueError(
        "random_state must be None, an integer from 0 to 2**32 - 1 or a numpy RandomState, got "
        f"{random_state!r}."
    )


def _draw_from_users_generator() -> int:
    with _lock:
        loan = _loans.get(_CPU)
        if loan is None or threading.get_ident() in loan.threads:
            return int(torch.randint(2**31, (), device="cpu"))
        # A fit in another thread has seeded the global generator, and could make it repeat.
        generator = torch.Generator().set_state(loan.states.of_torch)
        seed = torch.randint(2**31, (), device="cpu", generator=generator)
        loan.states.of_torch = generator.get_state()
        return int(seed)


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
    """Leave the global generators as they were found, also if blocks in several threads overlap."""
    on_device = contextlib.nullcontext() if device.type == "cpu" else _preserved(device)
    with _preserved(_CPU), on_device:
        yield


@contextlib.contextmanager
def _preserved(device: torch.device) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        states = _get_states(device)
        loan = _loans.setdefault(device, _Loan(states))
        loan.threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            loan.threads.remove(thread)
            if not loan.threads:
                # Only the first block has seen the user's states, and it need not end last.
                states = _loans.pop(device).states
            _set_states(device, states)


def _get_states(device: torch.device) -> _States:
    if device.type != "cpu":
        return _States(torch.get_device_module(device).get_rng_state(device))
    return _States(torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate())


def _set_states(device: torch.device, states: _States) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states.of_torch, device)
        return
    torch.set_rng_state(states.of_torch)
    np.random.set_state(states.of_numpy)
    random.setstate(states.of_python)
