import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetClassifier, NeuralNetRegressor, NeuralNetTransformer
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


def attend(X, *args, **kwargs):
    tokens = X[:, None, :, None]
    return X + F.scaled_dot_product_attention(tokens, tokens, tokens, *args, **kwargs).flatten(1)


# Each is first as a slip has it, and then as eval mode should.
SLIPS = {
    "function": (F.dropout, lambda X: X),
    "in place": (lambda X: F.dropout(X.mul_(2), 0.3, inplace=True), lambda X: 2 * X),
    "channels": (lambda X: F.dropout1d(X[..., None])[..., 0], lambda X: X),
    "builtin": (lambda X: torch.dropout(X, p=0.5, train=True), lambda X: X),
    "attention": (lambda X: attend(X, dropout_p=0.5), attend),
    "attention by position": (lambda X: attend(X, None, 0.5), attend),
}


class Slipping(nn.Linear):
    def __init__(self, kind="function", out_features=3):
        super().__init__(5, out_features)
        self.kind = kind

    def forward(self, X):
        return super().forward(SLIPS[self.kind][0](X))


@pytest.mark.cpu
@pytest.mark.parametrize("kind", SLIPS)
def test_dropout_that_ignores_eval_mode_is_off_outside_training(kind, blobs, path):
    X, y = blobs
    net = classifier(Slipping(kind), max_epochs=2).fit(X, y, X_val=X, y_val=y)
    with torch.no_grad():
        expected = F.linear(SLIPS[kind][1](torch.tensor(X)), net.module_.weight, net.module_.bias)
    loss = F.cross_entropy(expected, torch.tensor(y)).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(loss, 1e-5)
    net.save(path)
    for each in (net, pickle.loads(pickle.dumps(net)), classifier(Slipping(kind)).load(path)):
        state = torch.get_rng_state()
        for _ in range(2):  # the first call decides, and the second knows
            torch.testing.assert_close(each.forward(X), expected)
            assert each.evaluate(X, y)["loss"] == pytest.approx(loss, 1e-5)
        assert torch.equal(torch.get_rng_state(), state)
        assert not torch.equal(each.forward(X, dropout=True), each.forward(X, dropout=True))


def test_it_stays_on_in_training(blobs):
    X, y = blobs
    plain = nn.Sequential(nn.Dropout(), Slipping())
    module = copy.deepcopy(plain[1])
    plain[1].__class__ = nn.Linear
    slipping, right = (classifier(each, valid_split=0.2).fit(X, y) for each in (module, plain))
    np.testing.assert_allclose(weights(slipping.module_), weights(right.module_), atol=1e-5)


def test_a_valid_step_of_ones_own_runs_once_a_batch_and_without_noise(blobs):
    losses = []

    class Noting(NeuralNetClassifier):
        def valid_step(self, batch):
            losses.append(F.cross_entropy(self.module_(batch.X), batch.y))
            return losses[-1]

    net = Noting(Slipping(), lr=0.0, predict_batch_size=300, random_state=0)
    for _ in range(3):
        net.partial_fit(*blobs, X_val=blobs[0], y_val=blobs[1])
    assert len(losses) == 3 and len(set(map(float, losses))) == 1


def test_a_transformers_rows_and_scores_have_no_noise(blobs):
    net = NeuralNetRegressor(Slipping(out_features=5), max_epochs=2, random_state=0)
    transformer = NeuralNetTransformer(net, target="X").fit(blobs[0])
    for method in (transformer.transform, transformer.score_samples):
        np.testing.assert_array_equal(method(blobs[0]), method(blobs[0]))


class Sampling(Slipping):
    def forward(self, X):
        logits = super().forward(X) if self.kind else F.linear(X, self.weight, self.bias)
        return logits + torch.randn_like(logits)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["function", None])
def test_other_sampling_draws_what_the_module_alone_would(kind, blobs):
    net = classifier(Sampling(kind), predict_batch_size=150).fit(*blobs)
    torch.manual_seed(1)
    found = torch.cat([net.forward(blobs[0]), net.forward(blobs[0])])
    torch.manual_seed(1)
    noise = torch.cat([torch.randn(150, 3) for _ in range(4)])
    logits = F.linear(torch.tensor(blobs[0]), net.module_.weight, net.module_.bias)
    torch.testing.assert_close(found, logits.repeat(2, 1) + noise)


class MonteCarlo(nn.Dropout):
    def forward(self, X):
        return F.dropout(X, self.p, training=True)


class AlwaysDropping(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].train()
        return self


def test_dropout_that_is_meant_to_stay_on_does(blobs):
    for net in (
        classifier(nn.Sequential(MonteCarlo(), nn.Linear(5, 3))),
        classifier(AlwaysDropping(nn.Dropout(), nn.Linear(5, 3))),
        classifier(Slipping(), skip_checks=["eval_dropout"]),
    ):
        net.fit(*blobs)
        assert not torch.equal(net.forward(blobs[0]), net.forward(blobs[0]))


def test_an_ordinary_module_runs_once_and_on_torchs_fast_paths(blobs):
    calls = []

    def note(module, args):
        calls.append(torch.overrides.has_torch_function(args))

    net = classifier(Mixed, module__kind="attention", max_epochs=1).fit(*blobs)
    net.module_.register_forward_pre_hook(note)
    net.predict(blobs[0][:1])
    net.predict(blobs[0][:1])
    assert calls == [False, False]
