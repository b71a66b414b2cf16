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
_SEED_LIMIT = 2**32  # NumPy's global generator takes only seeds below it
_DRAWN_SEED_LIMIT = 2**31  # a drawn seed fits the default integer of every platform


@dataclass
class _States:
    """A snapshot of the global generators of a device. NumPy's and Python's count as the CPU's."""

    of_torch: torch.Tensor
    of_numpy: Any = None
    of_python: Any = None


@dataclass
class _Saved:
    """The user's states of a device's generators, while `preserved_generators` blocks are open."""

    states: _States
    threads: list[int] = field(default_factory=list)  # the thread of each open block


_saved: dict[torch.device, _Saved] = {}
_lock = threading.RLock()

# A forked child would wait for ever for a lock that is held by a thread that it lacks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def draw_seed(random_state: object) -> int:
    """Turn `random_state` into a seed; `None` draws one from torch's global generator."""
    if random_state is None:
        return _draw_from_users_generator()
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(_DRAWN_SEED_LIMIT))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < _SEED_LIMIT:
        return int(random_state)
    raise ValueError(
        "random_state must be None, an integer from 0 to 2**32 - 1 or a numpy RandomState, got "
        f"{random_state!r}."
    )


def _draw_from_users_generator() -> int:
    with _lock:
        saved = _saved.get(_CPU)
        if saved is None or threading.get_ident() in saved.threads:
            return int(torch.randint(_DRAWN_SEED_LIMIT, (), device="cpu"))
        # A fit in another thread has seeded the global generator, and could make it repeat.
        generator = torch.Generator().set_state(saved.states.of_torch)
        seed = torch.randint(_DRAWN_SEED_LIMIT, (), device="cpu", generator=generator)
        saved.states.of_torch = generator.get_state()
        return int(seed)


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the generators that modules, datasets and callbacks draw from."""
    # Not `torch.manual_seed`, which is slow and also seeds the devices that the fit leaves alone.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device.type != "cpu":
        set_torch_state(device, torch.Generator(device).manual_seed(seed).get_state())


def enter_stream(
    seed: int, stream: int, device: torch.device, rank: int = 0
) -> np.random.Generator:
    """Seed the global generators for one worker; return a generator that all workers share.

    A `stream` is the number of an epoch, or `SPLIT`.
    """
    # Every epoch comes here. For speed, this takes raw bits and goes without `default_rng`.
    bits = np.random.PCG64(np.array((seed, stream), np.uint32))
    workers_seed = (int(bits.random_raw()) + rank) % _SEED_LIMIT
    seed_globals(workers_seed, device)
    return np.random.Generator(bits)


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
        saved = _saved.setdefault(device, _Saved(states))
        saved.threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            saved.threads.remove(thread)
            if not saved.threads:
                # Only the first block has seen the user's states, and it need not end last.
                states = _saved.pop(device).states
            _set_states(device, states)


def _get_states(device: torch.device) -> _States:
    if device.type != "cpu":
        return _States(torch_state(device))
    return _States(torch_state(device), np.random.get_state(legacy=False), random.getstate())


def _set_states(device: torch.device, states: _States) -> None:
    set_torch_state(device, states.of_torch)
    if device.type == "cpu":
        np.random.set_state(states.of_numpy)
        random.setstate(states.of_python)


def torch_state(device: torch.device) -> torch.Tensor:
    """Return the state of torch's global generator for a device."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_torch_state(device: torch.device, state: torch.Tensor) -> None:
    """Put back what `torch_state` returned."""
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
