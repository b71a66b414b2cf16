import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap import pack_sequences, pad_sequences
from tests.data.support import Pairs
from tests.support import Spy, classifier, seen


class Recurrent(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.rnn, self.head = nn.GRU(in_features, 8, batch_first=True), nn.Linear(8, out_features)

    def forward(self, sequences):
        return self.head(self.rnn(sequences)[1][-1])


@pytest.mark.parametrize("collate", [pack_sequences, pad_sequences])
def test_sequences_of_unequal_length_are_rows(collate, blobs):
    X, y = blobs
    sequences = [np.tile(row.astype(float), (1 + i % 4, 1)) for i, row in enumerate(X)]
    net = classifier(Recurrent, loader__collate_fn=collate, callbacks=[Spy()], max_epochs=12)
    for data in ((sequences, y), (Pairs(sequences, y),)):
        assert net.fit(*data).score(*data) > 0.95
        assert [batch.n_rows for batch in seen(net)[:3]] == [128, 128, 44]


SEQUENCES, LABELS = [np.full((1 + i % 3, 2), i / 9, "f") for i in range(9)], np.arange(9) % 2


@pytest.mark.parametrize("join", [pad_sequences, pack_sequences])
def test_a_collate_fn_that_sorts_is_refused_where_the_order_counts(join):
    def pairs(items):
        return join(sorted(items, key=lambda item: -len(item[0])))

    net = classifier(Recurrent, max_epochs=1)
    net.set_params(loader__collate_fn=lambda rows: join(sorted(rows, key=len)))
    with pytest.raises(ValueError, match="sorts the rows.*collate_order"):
        net.fit(SEQUENCES, LABELS)
    dataset = Pairs(SEQUENCES, LABELS)
    net.set_params(loader__collate_fn=pairs).fit(dataset).score(dataset)  # labels move along
    for rows in dataset, DataLoader(dataset, 4, collate_fn=pairs):
        with pytest.raises(ValueError, match="sorts the rows.*collate_order"):
            net.predict(rows)


@pytest.mark.parametrize(
    "collate", [functools.partial(pack_sequences), lambda x: torch.ones(len(x), 1, 2)]
)
def test_a_collate_fn_that_keeps_the_order_passes(collate):
    net = classifier(Recurrent, loader__collate_fn=collate, max_epochs=1).fit(SEQUENCES, LABELS)
    assert net.predict_proba(SEQUENCES)[:1] == pytest.approx(
        net.predict_proba(SEQUENCES[:1]), abs=1e-6
    )


def test_padding_keeps_fractions_and_pads_each_field():
    pad = functools.partial(pad_sequences, padding_value=-1)
    batch = pad([{"a": [1, 2], "n": 5}, {"a": [0.5], "n": 6}])
    assert batch["a"].tolist() == [[1, 2], [0.5, -1]] and batch["n"].tolist() == [5, 6]
    assert pad([[], [3]]).tolist() == [[-1], [3]] and pad([[], [3]]).dtype == torch.int64
