import random

import numpy as np
import pytest
import torch

from netwrap._model.seeds import enter_stream
from tests.support import noisy, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_one_seed_fixes_all_and_leaves_the_global_generators(blobs):
    def seed_all():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed_all()
    expected = draws()
    seed_all()
    first = noisy().fit(*blobs)
    assert draws() == expected
    assert (weights(noisy().fit(*blobs).module_) == weights(first.module_)).all()
    assert (weights(noisy(random_state=1).fit(*blobs).module_) != weights(first.module_)).all()


def test_without_a_seed_torch_manual_seed_rules(blobs):
    def fitted():
        return weights(noisy(random_state=None).fit(*blobs).module_)

    torch.manual_seed(3)
    first, second = fitted(), fitted()
    torch.manual_seed(3)
    assert (fitted() == first).all() and (first != second).all()


@pytest.mark.parametrize(("seed", "stream"), [(0, 0), (0, 1), (7, 200), (2**32 - 1, 3)])
def test_the_streams_are_those_that_stored_checkpoints_expect(seed, stream):
    expected = np.random.default_rng((seed, stream))
    first = int(expected.bit_generator.random_raw()) % 2**32
    assert enter_stream(seed, stream, torch.device("cpu")).random() == expected.random()
    assert torch.initial_seed() == first
