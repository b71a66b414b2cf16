import copy
import pickle

import pytest

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Callback, LRScheduler
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_hooks_run_in_order_and_stop_is_a_flag(blobs):
    class Log(Callback):
        def __init__(self):
            self.calls = []

    def logger(name):
        def hook(self, ctx, *_):
            self.calls.append(name)
            if name == "on_step_end":
                ctx.stop()

        return hook

    for name in [name for name in vars(Callback) if name.startswith("on_")]:
        setattr(Log, name, logger(name))
    net = classifier(callbacks=[Log()], accumulate_batches=2, batch_size=32).fit(*blobs)
    expected = """fit_setup train_begin epoch_begin batch_begin forward_end loss_computed batch_end
        batch_begin forward_end loss_computed grad_computed step_end batch_end steps_pause
        valid_batch_end valid_end epoch_end train_end"""
    assert net.callbacks_["Log"].calls == [f"on_{name}" for name in expected.split()]


@pytest.mark.parametrize("inherited", [False, True])
@pytest.mark.parametrize(
    ("method", "advice"),
    [
        ("initialize", "Use on_train_begin"),
        ("on_epoch_start", "mean 'on_epoch_begin'"),
        ("on_epoc_end", "mean 'on_epoch_end'"),
        ("epoch_end", "mean 'on_epoch_end'"),
        ("on_validation_epoch_end", "The hooks are"),
        ("on_after_backward", "The hooks are"),
    ],
)
def test_a_hook_that_no_fit_calls_is_refused(blobs, method, advice, inherited):
    kind = type("Stale", (Callback,), {method: lambda self, *args: None})
    kind = type("Child", (kind,), {}) if inherited else kind
    net = classifier(callbacks=[kind()], max_epochs=1)
    with pytest.raises(ValueError, match=f"No fit calls .*{method}.*{advice}.*unused_method"):
        net.fit(*blobs)
    assert net.set_params(skip_checks=["unused_method"]).fit(*blobs).n_iter_ == 1


class Ported(NeuralNetClassifier):
    def infer(self, x, **fit_params):
        return self.module_(2 * x)


class Extended(NeuralNetClassifier):
    def get_dataset(self, X, y=None):
        return super().get_dataset(2 * X, y)


def net_with(method):
    return type("Ported", (NeuralNetClassifier,), {method: lambda self, *args: None})


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (Ported, "Use compute_loss"),
        (Extended, "Use a Dataset"),
        (net_with("get_iterator"), "Use a DataLoader"),
        (net_with("validation_step"), "Use valid_step"),
        (net_with("initialize_optimizer"), "a function as `optimizer`"),
        (net_with("on_epoch_begin"), "Hooks belong to a netwrap.callbacks.Callback"),
        (net_with("on_grad_computed"), "Hooks belong to a netwrap.callbacks.Callback"),
    ],
)
def test_another_librarys_method_on_the_net_is_refused(blobs, kind, advice):
    with pytest.raises(ValueError, match=f"{advice}.*unused_method"):
        kind(max_epochs=1).fit(*blobs)


def test_a_net_with_an_unused_method_still_loads_and_predicts(blobs, path):
    net = Ported(max_epochs=1, skip_checks=["unused_method"]).fit(*blobs)
    net.save(path)
    assert (Ported().load(path).predict(blobs[0]) == net.predict(blobs[0])).all()


@pytest.mark.filterwarnings("error::netwrap.NetwrapWarning")
def test_helpers_of_ones_own_pass(blobs):
    class Watch(Callback):
        on_train = True  # no method

        def on_epoch_end(self, ctx):
            self.on_epoch(ctx)

        def on_epoch(self, ctx):
            ctx.history.record("seen", True)

        def on_improvement(self):
            """For other callbacks to call."""

    class Net(NeuralNetClassifier):
        def infer(self, X, **options):
            return self.predict(X, **options)

        def valid_step(self, batch):
            return self.validation_step(batch)

        def validation_step(self, batch):
            return self.compute_loss(batch)

    assert Net(callbacks=[Watch()], max_epochs=1).fit(*blobs).history_[-1, "seen"]


class Count(Callback):
    """Counts in one of its parameters."""

    def __init__(self, by=1, total=0):
        self.by = by
        self.total = total

    def on_epoch_end(self, ctx):
        self.total += self.by


def pickled(net):
    return pickle.loads(pickle.dumps(net))


@pytest.mark.parametrize("before", [copy.copy, pickled])
@pytest.mark.parametrize("after", [copy.copy, copy.deepcopy, pickled])
def test_a_warm_start_runs_what_was_set_on_a_callback_object(blobs, before, after):
    net = before(classifier(callbacks=[Count()], max_epochs=2, warm_start=True).fit(*blobs))
    net.callbacks[0].set_params(by=10)
    net = after(net).fit(*blobs)
    assert net.callbacks_["Count"].total == 2 + 20
    net.callbacks[0].by = 100
    assert net.fit(*blobs).callbacks_["Count"].total == 22 + 200
    net.callbacks_["Count"].set_params(by=0)
    assert net.fit(*blobs).callbacks_["Count"].total == 222
    net.callbacks[0] = Count(by=3)
    assert net.fit(*blobs).callbacks_["Count"].total == 6


def test_a_schedulers_argument_can_be_set_on_the_object(blobs):
    decay = LRScheduler("ExponentialLR", gamma=0.1)
    net = classifier(callbacks=[decay], max_epochs=2, warm_start=True).fit(*blobs)
    decay.set_params(gamma=0.5)
    assert net.fit(*blobs).history_[:, "lr"] == pytest.approx([0.03, 0.003, 0.03, 0.015])
