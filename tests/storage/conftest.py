import pytest

from netwrap._training import splitting


@pytest.fixture
def weighing_by_batch(monkeypatch):
    """Let a weight count within its batch, as it did when formats 1 and 2 were written."""
    monkeypatch.setattr(splitting, "mean_training_weight", lambda *args, **kwargs: None)
