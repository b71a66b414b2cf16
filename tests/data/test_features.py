import pandas as pd
import pytest
import torch
from torch import nn

from tests.data.support import COLUMNS
from tests.support import classifier


def test_frames_in_a_dict_are_checked_by_their_key(blobs):
    class Two(nn.Linear):
        def forward(self, a, b):
            return super().forward(torch.cat([a, b], 1))

    frame, y = pd.DataFrame(blobs[0], columns=COLUMNS), blobs[1]
    a, b = frame[["a", "b"]], frame[["c", "d", "e"]]
    net = classifier(Two(5, 3)).fit({"a": a, "b": b}, y)
    assert net.score({"b": b, "a": a}, y) == net.score({"a": a, "b": b}, y)
    with pytest.raises(ValueError, match="Out of place"):
        net.predict({"a": a[["b", "a"]], "b": b.to_numpy()})
