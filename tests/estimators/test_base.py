"""Shared parameters and continued fits."""

import copy
import inspect
import pickle

import pytest

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback
from tests.support import Spy, classifier, noisy, seen, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("kind", [NeuralNetClassifier, NeuralNetRegressor])
def test_shared_parameters_have_the_same_defaults(kind):
    own, base = (inspect.signature(each).parameters for each in (kind, NeuralNet))
    shared = own.keys() & base.keys()
    assert len(shared) >= 25 and all(own[name].default == base[name].default for name in shared)


@pytest.mark.parametrize(
    "carry", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_split_run_equals_an_unbroken_one(carry, blobs):
    whole = noisy(max_epochs=5).fit(*blobs)
    split = carry(noisy(max_epochs=2, warm_start=True).fit(*blobs)).fit(*blobs).partial_fit(*blobs)
    assert (weights(split.module_) == weights(whole.module_)).all()
    assert split.history_[:, "valid_loss"] == whole.history_[:, "valid_loss"]
    assert split.set_params(warm_start=False).fit(*blobs).n_iter_ == 2


def test_a_continued_fit_takes_a_new_lr_and_refuses_a_new_module(blobs):
    net = classifier(warm_start=True, max_epochs=1, param_groups=[("*.bias", {"lr": 0.5})])
    net.fit(*blobs).set_params(lr=0.002).fit(*blobs).set_params(lr=None).fit(*blobs)
    assert net.history_[:, "lr"] == [0.03, 0.002, 0.001]
    assert net.optimizer_.param_groups[1]["lr"] == 0.5
    with pytest.raises(ValueError, match="module__hidden changed"):
        net.set_params(module__hidden=(4,)).fit(*blobs)


def test_partial_fit_makes_one_pass_and_keeps_all_classes(blobs):
    X, y = blobs
    net = classifier(callbacks=[Spy()]).partial_fit(X[y > 0], y[y > 0], classes=[0, 1, 2])
    assert net.classes_.tolist() == [0, 1, 2] and sum(b.n_rows for b in seen(net)) == 200
    with pytest.raises(ValueError, match=r"not in classes_: \[3\]"):
        net.partial_fit(X, y + 1)
    assert net.partial_fit(X, y).n_iter_ == 2


def test_ctrl_c_propagates_and_leaves_the_net_usable(blobs):
    class CtrlC(Callback):
        def on_batch_end(self, ctx, batch, output):
            if ctx.step == 20:
                raise KeyboardInterrupt

    net = classifier(module__dropout=0.2, callbacks=[CtrlC()], warm_start=True)
    with pytest.raises(KeyboardInterrupt):
        net.fit(*blobs)
    assert net.n_iter_ == 6 and not net.module_.training and net.score(*blobs) > 0.95
    assert net.fit(*blobs).history_[:, "epoch"] == list(range(1, 15))
