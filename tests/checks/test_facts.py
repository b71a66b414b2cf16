import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor, model_selection, pack_sequences
from tests.data.support import Pairs
from tests.fixtures.make_format_1 import FOLDER, case
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


# The types in which a module takes whole numbers

IDS = np.random.default_rng(0).integers(6, size=(120, 2))
Y = IDS[:, 0] % 2
LOOKUPS = {
    "layer": lambda self, ids: self.layer(ids),
    "function": lambda self, ids: F.embedding(ids, self.layer.weight),
    "index": lambda self, ids: self.table[ids],
    "one_hot": lambda self, ids: F.one_hot(ids, 6).float() @ self.table,
    "select": lambda self, ids: self.table.index_select(0, ids.flatten()).view(len(ids), -1, 2),
}


class Lookup(nn.Module):
    def __init__(self, how="index"):
        super().__init__()
        self.how, self.table = how, nn.Parameter(torch.zeros(6, 2))
        self.layer = nn.Embedding(6, 2) if how in ("layer", "function") else None

    def forward(self, ids):
        return LOOKUPS[self.how](self, ids)[:, 0]


@pytest.mark.parametrize("how", LOOKUPS)
@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.float64])
@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: {"ids": X}, Pairs])
def test_whole_numbers_reach_any_lookup(how, dtype, wrap, path):
    X, net = wrap(IDS.astype(dtype)), classifier(Lookup, module__how=how, lr=0.3, max_epochs=3)
    expected = clone(net).set_params(input_dtype="keep").fit(IDS, Y).predict_proba(IDS)
    net.fit(X, Y).save(path)
    for each in (net, clone(net).load(path), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(each.predict_proba(X), expected)


@pytest.mark.parametrize("value", [1.5, np.nan, 2.0**24 + 1])
@pytest.mark.parametrize("dtype", [int, float])
def test_what_is_no_index_is_never_truncated(value, dtype):
    net = classifier(Lookup, allow_nan=True).fit(IDS.astype(dtype), Y)
    np.testing.assert_array_equal(net.predict(IDS * 1.0), net.predict(IDS))
    spoiled = np.r_[IDS[1:], [[value, 0]]]
    for call in (net.predict, lambda X: net.fit(X, Y)):
        with pytest.raises(ValueError, match="whole numbers"):
            call(spoiled)


def test_an_ordinal_encoder_feeds_an_embedding():
    X, net = np.array(list("abcdef"))[IDS], classifier(Lookup, module__how="layer", lr=0.3)
    assert make_pipeline(OrdinalEncoder(), net).fit(X, Y).score(X, Y) == 1
    packed = model_selection.cross_validate(net, IDS * 1.0, Y, scoring="neg_log_loss")
    expected = cross_val_score(net, IDS, Y, scoring="neg_log_loss")
    np.testing.assert_allclose(packed["test_score"], expected, atol=1e-4)


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(2, 2), nn.Embedding(6, 2)

    def forward(self, counts, city, day, price):
        return self.linear(counts) + self.table(city) + self.table(day) + price[:, None]


@pytest.mark.parametrize("dtype", [np.uint8, float])
@pytest.mark.parametrize("wrap", [dict, lambda X: tuple(X.values())])
def test_each_field_gets_the_type_that_it_needs(dtype, wrap):
    right = {"counts": IDS * 1.0, "city": IDS[:, 0], "day": IDS[:, 1], "price": Y * 1.0}
    expected = classifier(Shop, input_dtype="keep").fit(right, Y)
    given = {key: value.astype(dtype) for key, value in right.items()}
    net = classifier(Shop).fit(wrap(given), Y)
    later = {"counts": IDS / 3, "price": Y / 3}
    np.testing.assert_array_equal(
        net.predict_proba(wrap(given | later)), expected.predict_proba(right | later)
    )


def test_packed_sequences_of_float_codes():
    class Last(nn.Embedding):
        def forward(self, packed):
            return super().forward(nn.utils.rnn.pad_packed_sequence(packed)[0][0])

    rows = [row[: 1 + i % 2] * 1.0 for i, row in enumerate(IDS)]
    net = classifier(Last(6, 2), loader__collate_fn=pack_sequences, lr=0.3)
    assert net.fit(rows, Y).score(rows, Y) == 1


def test_a_table_of_ids_and_numbers_is_refused_with_a_remedy():
    class Mixed(Shop):
        casts = False

        def forward(self, X):
            ids, numbers = (X[:, 0].long(), X.float()) if self.casts else (X[:, 0], X)
            return self.table(ids) + self.linear(numbers)

    with pytest.raises(ValueError, match=r"input_dtype.*\.long\(\)"):
        classifier(Mixed).fit(IDS, Y)
    Mixed.casts = True
    net = classifier(Mixed, lr=0.3, max_epochs=20).fit(IDS, Y)
    assert net.score(IDS, Y) == net.score(IDS + [0, 0.01], Y) == 1


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [int, float])
def test_another_fault_shows_as_itself(dtype):
    with pytest.raises(IndexError, match="out of"):
        classifier(Lookup).fit((IDS + 6).astype(dtype), Y)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        classifier(nn.Linear(3, 2)).fit(IDS.astype(dtype), Y)


def test_counts_reach_a_module_that_embeds_something_else():
    class Positions(Shop):
        def forward(self, X):
            return self.linear(X) + self.table(torch.arange(2, device=X.device)).sum(0)

    nets = [classifier(Positions).fit(X, Y) for X in (IDS, IDS * 1.0)]
    np.testing.assert_array_equal(*(net.predict_proba(IDS) for net in nets))


def test_an_own_step_decides():
    class Pair(Lookup):
        def forward(self, left, right):
            return self.table[left] + self.table[right]

    class Net(NeuralNet):
        def compute_loss(self, batch):
            return {"loss": F.cross_entropy(self.module_(*batch.X.T), batch.y)}

    net = Net(Pair, lr=0.1).fit(IDS, Y)
    assert net.history_[-1, "train_loss"] < 0.6


def test_trials_leave_no_trace():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LazyLinear(2), nn.LazyLinear(2)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, X, ids):
            self.calls += 1
            return self.second(self.first(X.mul_(2)) + torch.eye(6, 2, device=X.device)[ids])

    nets = [classifier(Restless, input_dtype=rule) for rule in ("auto", "keep")]
    for net, dtype in zip(nets, (float, int), strict=True):
        net.fit((IDS / 3, IDS[:, 0].astype(dtype)), Y)
    np.testing.assert_array_equal(*(weights(net.module_) for net in nets))


@pytest.mark.parametrize(
    ("input_dtype", "embeds", "wrap", "expected"),
    [
        ("auto", False, lambda X: X, torch.float32),
        ("auto", True, lambda X: X, torch.int64),
        ("auto", False, lambda X: {"X": X}, torch.int32),
        ("auto", True, lambda X: {"X": X}, torch.int64),
        ("keep", False, lambda X: X, torch.int32),
        ("float", True, lambda X: (X,), torch.float32),
    ],
)
def test_a_module_that_takes_any_type(input_dtype, embeds, wrap, expected):
    class Module(nn.Linear):
        def forward(self, X):
            self.saw = X.dtype
            looked_up = F.embedding(X.long() % 2, self.weight).sum(1) if embeds else 0
            return super().forward(X.float()) + looked_up

    net = classifier(Module(2, 2), input_dtype=input_dtype).fit(wrap(IDS.astype(np.int32)), Y)
    assert net.module_.saw == expected


# Chunks grow past the batch size only where that changes no result


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.head, self.lstm = mix, nn.Linear(5, 3), nn.LSTM(5, 5)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, X):
        return self.head(X + self.mix(self, X))


def first_chunk(net, X):
    return len(next(net.forward_iter(X)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda self, X: (X @ X.T).softmax(1) @ X,
        lambda self, X: F.batch_norm(X, None, None, training=True),
        lambda self, X: self.lstm(X)[0],
        lambda self, X: self.gate * X.mean(0),
        lambda self, X: X / len(X),
    ],
)
@pytest.mark.cpu
def test_a_module_that_mixes_rows_predicts_in_training_batches(mix, blobs, path):
    net = classifier(Mixing(mix), max_epochs=1, shuffle=False).fit(*blobs)
    with torch.no_grad():
        expected = torch.cat([net.module_(x) for x in torch.tensor(blobs[0]).split(128)])
    net.save(path)
    for each in (net, clone(net).load(path)):
        torch.testing.assert_close(each.forward(blobs[0]), expected)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(16), nn.LayerNorm(16), nn.Dropout()])
def test_a_module_that_treats_rows_alone_gets_large_chunks(layer, blobs, path):
    net = classifier(stack(middle=[layer]), max_epochs=1).fit(*blobs)
    net.save(path)
    assert first_chunk(net, blobs[0]) == first_chunk(clone(net).load(path), blobs[0]) == 300


def test_what_was_never_checked_does_not_grow(blobs, tmp_path):
    net = classifier(max_epochs=1).fit(*blobs)
    net.module_ = Mixing(lambda self, X: X.mean(0)).eval()
    assert first_chunk(net, blobs[0]) == 128
    old, (X, _) = case("classifier", tmp_path)
    old.load(FOLDER / "classifier.pt").set_params(batch_size=4)
    assert first_chunk(old, X) == 4


def contrastive(output, y):
    return F.cross_entropy(output @ y.T, torch.arange(len(y), device=y.device))


class Contrastive(NeuralNet):
    def get_loss(self, y_pred, batch):
        return contrastive(y_pred, batch.y)


class Whole(NeuralNet):
    def compute_loss(self, batch):
        return {"loss": contrastive(self.module_(batch.X), batch.y)}


@pytest.mark.parametrize(
    "net",
    [
        NeuralNet(criterion=contrastive),
        NeuralNetRegressor(criterion=lambda output, y: (output - y).square().sum()),
        NeuralNetRegressor(criterion=lambda output, y: (output - y).square().mean().sqrt()),
        Contrastive(),
        Whole(),
    ],
)
def test_a_loss_that_compares_rows_is_measured_in_training_batches(net, blobs):
    X, y = blobs[0], blobs[0][:, :3]
    loss = net.set_params(max_epochs=1, batch_size=32).fit(X, y).evaluate(X, y)["loss"]
    assert loss == net.set_params(predict_batch_size=32).evaluate(X, y)["loss"]


def test_a_mean_over_rows_is_measured_in_large_chunks(blobs):
    sizes = []

    def pinball(output, y):
        sizes.append(len(y))
        return torch.maximum(0.9 * (y - output), 0.1 * (output - y)).mean()

    net = NeuralNetRegressor(stack(), criterion=pinball, max_epochs=1)
    net.fit(blobs[0], blobs[0][:, :3]).evaluate(blobs[0], blobs[0][:, :3])
    assert sizes[-1] == 300


def test_a_loss_may_differentiate_by_the_input():
    class Slope(NeuralNet):
        def compute_loss(self, batch):
            X = batch.X.requires_grad_()
            y_pred = self.module_(X)
            (slope,) = torch.autograd.grad(y_pred.sum(), X, create_graph=True)
            return {"loss": F.mse_loss(slope, batch.y), "y_pred": y_pred}

    X, y = np.linspace(-1, 1, 50)[:, None], np.full((50, 1), 2.0)
    net = Slope(nn.Linear, valid_split=0.2, lr=0.1, max_epochs=5).fit(X, y)
    expected = (net.module_.weight.item() - 2) ** 2
    assert net.history_[-1, "valid_loss"] == pytest.approx(expected, 1e-4)
    assert net.score(X, y) == pytest.approx(-expected, 1e-4)


@pytest.mark.cpu
def test_a_module_may_differentiate_by_the_input(blobs):
    class Forces(nn.Linear):
        def forward(self, X):
            energy = super().forward(X.requires_grad_()).square().sum() / 2
            return torch.autograd.grad(energy, X, create_graph=True)[0]

    X = blobs[0]
    net = NeuralNetRegressor(Forces, scoring="r2", max_epochs=2).fit(X, X)
    W, b = (p.detach().numpy() for p in net.module_.parameters())
    np.testing.assert_allclose(net.predict(X), (X @ W.T + b) @ W, atol=1e-5)
