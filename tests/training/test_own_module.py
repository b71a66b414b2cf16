import pytest
import torch
from torch import nn

from tests.support import classifier

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings(
        "error::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
    ),
]


class Holding(nn.Module):
    def __init__(self, hold):
        super().__init__()
        self.layers, self.head = hold(nn.Linear(5, 5)), nn.Linear(5, 3)

    def forward(self, X):
        return self.head(self.layers[0](X + X.new_zeros(5, requires_grad=True)))


@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {0: layer}])
def test_weights_that_nothing_trains_warn(hold, blobs):
    with pytest.warns(UserWarning, match="never trained"):
        classifier(Holding(hold), max_epochs=1).fit(*blobs)
    for remedy in (lambda x: nn.ModuleList([x]), lambda x: hold(x.requires_grad_(False))):
        classifier(Holding(remedy), max_epochs=1).fit(*blobs)


class Sequential(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run, self.head = layer, run, nn.LazyLinear(3)

    def forward(self, X):
        return self.head(self.run(self.layer, X).flatten(1))


def steps(X):
    """As many steps as the first look has rows."""
    return X[:, None].expand(-1, 8, -1)


@pytest.mark.parametrize(
    ("layer", "run"),
    [
        (nn.LSTM(5, 4), lambda layer, X: layer(steps(X))[0]),
        (nn.GRU(5, 4, batch_first=True), lambda layer, X: layer(X)[0]),
        (nn.TransformerEncoderLayer(5, 1, 4), lambda layer, X: layer(steps(X))),
    ],
)
def test_a_sequence_that_runs_over_the_rows_warns(layer, run, blobs):
    net = classifier(Sequential(layer, run), max_epochs=1)
    with pytest.warns(UserWarning, match="batch_first=True"):
        net.fit(*blobs)
    net.set_params(shuffle=False).fit(*blobs)


@pytest.mark.parametrize(
    ("layer", "run"),
    [
        (nn.LSTM(5, 4, batch_first=True), lambda layer, X: layer(steps(X))[0]),
        (nn.GRU(5, 4), lambda layer, X: layer(steps(X).transpose(0, 1))[0][-1]),
        (nn.MultiheadAttention(5, 1), lambda layer, X: layer(X, *[torch.eye(5).to(X)] * 2)[0]),
    ],
)
def test_a_sequence_within_each_row_does_not(layer, run, blobs):
    classifier(Sequential(layer, run), max_epochs=1).fit(*blobs)


def test_nor_does_a_batch_that_is_collated_with_time_first(blobs):
    module = Sequential(nn.GRU(5, 4), lambda layer, X: layer(X)[0][-1])
    net = classifier(module, loader__collate_fn=nn.utils.rnn.pad_sequence, max_epochs=1)
    net.fit(list(steps(torch.tensor(blobs[0]))), blobs[1])
