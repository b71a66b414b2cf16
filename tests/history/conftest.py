import pytest

from netwrap import History


@pytest.fixture
def history():
    return History(
        [
            {"epoch": 1, "train_loss": 0.9, "valid_loss": 0.8, "lr": 0.1},
            {"epoch": 2, "train_loss": 0.5, "valid_loss": 0.4, "lr": 0.1, "note": "x"},
            {"epoch": 3, "train_loss": 0.3, "valid_loss": None, "lr": 0.1},
        ]
    )
