import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import classifier, weights


class Mixed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.head, self.kind = nn.BatchNorm1d(5), nn.Linear(5, 3), kind
        self.register_buffer("offset", torch.ones(5))
        self.layer = nn.Dropout(0.5)
        self.lstm = nn.LSTM(5, 5, 2, dropout=0.5, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(5, 1, 8, 0.5, batch_first=True)

    def forward(self, X):
        X = self.norm(X + self.offset)
        if self.kind == "function":
            X = F.dropout(X, 0.5, self.training)
        elif self.kind == "builtin":
            X = torch.dropout(X, 0.5, train=self.training)
        elif self.kind == "lstm":
            X = self.lstm(X[:, None])[0][:, 0]
        else:
            X = getattr(self, self.kind)(X[:, None].repeat(1, 2, 1))[:, 0]
        return self.head(X)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["layer", "function", "builtin", "lstm", "attention"])
def test_it_draws_what_training_mode_would_with_batch_norm_in_eval_mode(blobs, kind):
    net = classifier(Mixed, module__kind=kind, max_epochs=1).fit(*blobs)
    X, before = blobs[0][:100], weights(net.module_)
    reference = copy.deepcopy(net.module_).train()
    reference.norm.eval()
    torch.manual_seed(1)
    first, second = net.forward(X, dropout=True), next(net.forward_iter(X, dropout=True))
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(first, reference(torch.tensor(X)))
    assert not torch.allclose(first, second) and torch.equal(net.forward(X), net.forward(X))
    assert (weights(net.module_) == before).all()


def test_a_module_without_dropout_is_refused_with_a_remedy(blobs):
    with pytest.raises(ValueError, match="module__dropout"):
        classifier().fit(*blobs).forward(blobs[0], dropout=True)
    net = classifier(module__dropout=0.2).fit(*blobs)
    assert not torch.equal(net.forward(blobs[0], dropout=True), net.forward(blobs[0]))
