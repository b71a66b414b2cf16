import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "cartpole.py"


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_the_agent_balances_the_pole(seed):
    example = runpy.run_path(str(EXAMPLE))
    agent = example["train"](seed)
    rewards = agent.history_[:, "reward"]
    assert rewards[0] < 50 and rewards[-1] >= 300
    assert agent.history_[:, "steps"] == [round(10 * reward) for reward in rewards]
    np.random.seed(0)
    torch.manual_seed(0)
    assert example["play"](agent.module_, 100 if seed else 20)[1] > 195


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 80
