import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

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
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws must not depend on the tests before it."""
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
