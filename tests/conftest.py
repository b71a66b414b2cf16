import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simulated_device

torch.set_num_threads(1)
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    for kind in ("cuda", "mps"):
        if item.get_closest_marker(kind) and not getattr(torch, kind).is_available():
            pytest.skip(f"needs a {kind} device")
    if item.get_closest_marker("hardware") and simulated_device.KIND:
        pytest.skip("needs more than the simulated device has")
    if item.get_closest_marker("cpu") and torch.cuda.is_available():
        pytest.skip("assumes that device='auto' is the CPU")


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on the tests before it."""
    seed_everything()


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def blobs():
    """300 rows, 5 float32 features, 3 classes that are easy to tell apart."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(300) % 3)
    return (3 * np.eye(3, 5)[y] + 0.6 * rng.normal(size=(300, 5))).astype(np.float32), y


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.pt"
