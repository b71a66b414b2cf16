"""Predicting changes nothing, and the modes that a user sets are kept."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import (
    NeuralNet,
    NeuralNetClassifier,
    NeuralNetGAN,
    NeuralNetRegressor,
    NeuralNetTransformer,
)
from netwrap.callbacks import Callback, Freeze
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Headed(nn.Module):
    def __init__(self, backbone=None, out_features=3):
        super().__init__()
        self.backbone, self.head = backbone or body(), nn.Linear(8, out_features)

    def forward(self, X):
        return self.head(self.backbone(X))


def body(norm=None):
    return nn.Sequential(nn.Linear(5, 8), norm or nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU())


def modes(module):
    return [layer.training for layer in module.modules()]


CALLS = {
    "predict": lambda net, X, y: net.predict(X),
    "predict_proba": lambda net, X, y: net.predict_proba(X),
    "forward": lambda net, X, y: net.forward(X),
    "forward_iter": lambda net, X, y: next(net.forward_iter(X)),
    "score": lambda net, X, y: net.score(X, y),
    "evaluate": lambda net, X, y: net.evaluate(X, y)["loss"],
}
SWITCHES = {
    "all": lambda module: module.train(),
    "one layer": lambda module: module.backbone[1].train(),
    "all but one": lambda module: module.train().backbone[2].eval(),
}


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("call", CALLS)
def test_predicting_runs_in_eval_mode_and_leaves_all_as_found(blobs, call, switch):
    net, X, y = classifier(Headed, max_epochs=2).fit(*blobs), blobs[0] + 5, blobs[1]
    expected = CALLS[call](net, X, y)
    SWITCHES[switch](net.module_)
    before = weights(net.module_), modes(net.module_), torch.get_rng_state()
    np.testing.assert_array_equal(CALLS[call](net, X, y), expected)
    np.testing.assert_equal((weights(net.module_), modes(net.module_)), before[:2])
    assert torch.get_rng_state().equal(before[2])


@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor, NeuralNetGAN])
def test_every_estimator_predicts_in_eval_mode(blobs, kind):
    X, sizes = blobs[0], {"latent_dim": 5} if kind is NeuralNetGAN else {}
    net = kind(Headed(out_features=5), max_epochs=1, **sizes).fit(X, X)
    expected = net.forward(X)
    net.module_.train()
    assert net.forward(X).equal(expected) and all(modes(net.module_))


def test_a_failed_prediction_gives_the_modes_back(blobs):
    net = classifier(Headed, max_epochs=1).fit(*blobs)
    net.module_.train().head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net.predict(blobs[0])
    assert all(modes(net.module_))


@pytest.mark.parametrize("call", ["predict_proba", "evaluate"])
def test_predicting_in_another_thread_does_not_harm_training(blobs, call):
    X, y = blobs
    net, done, calls = classifier(Headed, max_epochs=1, batch_size=16), threading.Event(), []
    alone = copy.deepcopy(net.fit(X, y))

    def predict():
        while not done.wait(0.001):
            calls.append(CALLS[call](net, 100 + X, y))

    thread = threading.Thread(target=predict)
    thread.start()
    while len(calls) < 5 or net.n_iter_ < 6:
        net.partial_fit(X, y)
        done.wait(0.002)
    done.set()
    thread.join()
    while alone.n_iter_ < net.n_iter_:
        alone.partial_fit(X, y)
    np.testing.assert_array_equal(weights(net.module_), weights(alone.module_))


def test_threads_predict_side_by_side_also_inside_a_fit(blobs):
    meeting = threading.Barrier(2, timeout=10)

    def together(predict):
        threads = [threading.Thread(target=predict, args=[blobs[0][:7]]) for _ in range(2)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        return float(not meeting.broken)

    class Meeting(Headed):
        def forward(self, X):
            if len(X) == 7:
                meeting.wait()
            return super().forward(X)

    net = classifier(Meeting, scoring=lambda net, X, y: together(net.predict), max_epochs=1)
    assert net.fit(*blobs).history_[0, "valid_score"] == together(net.predict) == 1


def features(backbone, X):
    return copy.deepcopy(backbone).cpu().eval()(torch.tensor(X)).detach()


NORMS = {
    "BatchNorm": lambda: nn.BatchNorm1d(8),
    "without weights": lambda: nn.BatchNorm1d(8, affine=False),
    "nested": lambda: nn.Sequential(nn.Sequential(nn.BatchNorm1d(8))),
}


@pytest.mark.parametrize("options", [{}, {"validate_every_steps": 2}, {"whole": True}])
@pytest.mark.parametrize("norm", NORMS)
def test_a_frozen_part_that_came_in_eval_mode_stays_so(blobs, norm, options):
    backbone, options = body(NORMS[norm]()).requires_grad_(False).eval(), dict(options)
    module = Headed(backbone).train(not options.pop("whole", False))
    net = classifier(module.apply(lambda _: backbone.eval()), **options).fit(*blobs)
    net.partial_fit(*blobs)
    assert features(net.module_.backbone, blobs[0]).equal(features(backbone, blobs[0]))


def test_a_part_that_is_frozen_after_a_fit_stays_in_eval_mode(blobs):
    net = classifier(Headed, max_epochs=1).fit(*blobs)
    before = features(net.module_.backbone.requires_grad_(False).eval(), blobs[0])
    assert features(net.partial_fit(*blobs).module_.backbone, blobs[0]).equal(before)


class Modes(Callback):
    def on_batch_end(self, ctx, batch, output):
        ctx.history.record("modes", [layer.training for layer in ctx.modules["module"].backbone])


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda module: module.backbone.requires_grad_(False), [True] * 4),
        (lambda module: module.eval(), [True] * 4),
        (lambda module: module.backbone.eval(), [True] * 4),
        (lambda module: module.backbone[2].eval(), [True, True, False, True]),
    ],
    ids=["frozen in training mode", "all in eval mode", "a trained part", "dropout turned off"],
)
def test_other_parts_train_in_training_mode(blobs, prepare, expected):
    prepare(module := Headed())
    net = classifier(module, callbacks=[Modes()], max_epochs=2).fit(*blobs).partial_fit(*blobs)
    assert net.history_[:, "modes"] == [expected] * 3


@pytest.mark.parametrize("epochs", [[4], [1, 3], [2, 2], [3, 1]])
def test_freeze_thaws_a_part_that_came_frozen(blobs, epochs):
    module, moved = Headed(body().requires_grad_(False).eval()), []

    class Moved(Modes):
        def on_epoch_end(self, ctx):
            now = ctx.modules["module"].backbone[0].weight.cpu()
            moved.append(not now.equal(module.backbone[0].weight))

    net = classifier(module, callbacks=[Freeze("backbone.*", 2), Moved()], warm_start=True)
    for max_epochs in epochs:
        net.set_params(max_epochs=max_epochs).fit(*blobs)
    assert moved == [False, False, True, True]
    assert net.history_[:, "modes"] == [[False] * 4] * 2 + [[True] * 4] * 2
    assert not any(p.requires_grad for p in net.module_.backbone.parameters())


@pytest.mark.parametrize("order", [1, -1])
def test_a_lasting_freeze_outlasts_one_that_thaws(blobs, order):
    module, both = Headed(), [Freeze("backbone.*", 1), Freeze("backbone.0.*")][::order]
    trained = classifier(module, callbacks=both, max_epochs=3).fit(*blobs).module_.cpu()
    assert trained.backbone[0].weight.equal(module.backbone[0].weight)
    assert not trained.backbone[1].weight.equal(module.backbone[1].weight)
    assert all(p.requires_grad for p in trained.parameters())


def test_a_fit_that_waits_for_a_predicting_thread_does_not_hang(blobs, monkeypatch):
    monkeypatch.setattr("netwrap._model.modes._LONGEST_WAIT", 0.05)

    class Asking(Callback):
        def on_epoch_end(self, ctx):
            with ThreadPoolExecutor(1) as pool:
                with pytest.raises(RuntimeError, match="in a callback with ctx.forward"):
                    pool.submit(net.predict, blobs[0]).result()
                ctx.history.record("rows", len(ctx.forward(blobs[0])))

    net = classifier(Headed, callbacks=[Asking()], max_epochs=1)
    assert net.fit(*blobs).history_[0, "rows"] == 300


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["frozen", "exported"])
def test_an_assigned_module_without_modes_predicts(blobs, form):
    net, X = classifier(Headed, max_epochs=1).fit(*blobs), torch.tensor(blobs[0])
    expected = net.predict_proba(X)
    if form == "frozen":
        net.module_ = torch.jit.freeze(torch.jit.script(net.module_))
    else:
        rows = [{0: torch.export.Dim.AUTO}]
        net.module_ = torch.export.export(net.module_, (X,), dynamic_shapes=rows).module()
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-5)


# Dropout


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
