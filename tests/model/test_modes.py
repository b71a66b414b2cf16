"""Predicting changes nothing, and the modes that a user sets are kept."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNet, NeuralNetGAN, NeuralNetRegressor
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
