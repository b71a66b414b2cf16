"""Which way a default fit takes, that counted work alone decides it, and what `plan_` says."""

import collections
import functools
import math
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import netwrap
from netwrap._capture import compiler
from netwrap._model import parameters
from netwrap._training import capturing
from netwrap._training.step import Stepper
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping
from tests.capture.sequence_models import SEQUENCE_MODELS, sequences
from tests.capture.test_compile import assert_same, classifier, counting, custom, regularized

pytestmark = pytest.mark.filterwarnings(
    "error:compile=True", "ignore::sklearn.exceptions.ConvergenceWarning"
)

BREAK_EVEN = 45  # steps, after which a fit is compiled


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    monkeypatch.setattr(capturing, "is_traced", lambda: False)  # as under coverage


@pytest.fixture
def counts(monkeypatch):
    """Let compiling pay soon. The tape's own function stands in for the compiled one."""
    monkeypatch.setattr(capturing, "steps_to_repay_compiling", lambda tape: BREAK_EVEN)
    monkeypatch.setattr(compiler, "_programs", collections.OrderedDict())
    return counting(monkeypatch, lambda function, *_: function)


def long_fit(module=regularized, **params):
    """Ten steps an epoch, the last on a short batch. The compiled update rounds otherwise."""
    return classifier(module, **{"batch_size": 32, "max_epochs": 12, "precision": "32", **params})


class Interrupt(Callback):
    after = None  # not a parameter, so that the checkpoint's folder stays the same

    def on_epoch_begin(self, ctx):
        if ctx.epoch - 1 == Interrupt.after:
            raise KeyboardInterrupt


def test_a_long_fit_is_compiled_and_equals_a_replayed_one_up_to_rounding(counts, blobs):
    net = long_fit(precision="64").fit(*blobs)
    assert (net.plan_, counts.compilations) == ({"how": "compiled", "why": ""}, 1)
    reference = long_fit(precision="64", compile=False).fit(*blobs)
    assert reference.plan_ == {"how": "replayed", "why": "compile=False"}
    assert_same(net, reference)


def test_a_fit_that_stops_early_never_waits_for_the_compiler(counts, blobs, monkeypatch):
    monkeypatch.setattr(capturing, "steps_to_repay_compiling", lambda tape: 200)
    net = long_fit(max_epochs=500, callbacks=[EarlyStopping(patience=2, min_delta=9)]).fit(*blobs)
    assert (net.plan_["how"], counts.compilations) == ("replayed", 0)


def test_a_short_call_on_a_long_fit_never_waits_for_it_either(counts, blobs):
    net = long_fit().fit(*blobs).partial_fit(*blobs)
    assert net.plan_["how"] == "plain" and counts.compilations == 1


def test_a_fit_that_is_extended_or_continued_equals_an_unbroken_one(counts, blobs, tmp_path):
    unbroken = long_fit(max_epochs=24).fit(*blobs)
    assert_same(long_fit(warm_start=True).fit(*blobs).fit(*blobs), unbroken, tolerance=0)
    for epochs in (2, 12, 23, 24):
        extended = long_fit(max_epochs=epochs, callbacks=[Checkpoint(tmp_path, resume=True)])
        extended.fit(*blobs)
    assert extended.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000023.pt"
    assert_same(extended, unbroken, tolerance=0)


def test_a_resumed_fit_does_not_compile_where_the_unbroken_one_gave_up(counts, blobs, tmp_path):
    class WarmUp(Callback):
        def on_batch_begin(self, ctx, batch):
            ctx.modules["module"].factor = min(max(ctx.step, 5), 20) / 20

    def make(epochs, *callbacks):
        module = custom(lambda m, h: m.factor * h, factor=0.0)
        return long_fit(module, max_epochs=epochs, callbacks=[WarmUp(), *callbacks])

    for epochs in (11, 24):
        net = make(epochs, Checkpoint(tmp_path, resume=True)).fit(*blobs)
    assert net.callbacks_["Checkpoint"].resumed_from_ and counts.compilations == 0
    assert_same(net, make(24).fit(*blobs), tolerance=0)


def test_callbacks_do_not_move_the_change(counts, blobs):
    class Watching(Callback):
        def on_batch_end(self, ctx, batch, output):
            pass

    net = long_fit().fit(*blobs)
    assert_same(net, long_fit(callbacks=[Watching()]).fit(*blobs), tolerance=0)
    with pytest.raises(AssertionError):
        assert_same(net, long_fit(compile=False).fit(*blobs), tolerance=0)


@pytest.mark.parametrize("epochs", [1, 4, 5, 11])
def test_a_fit_resumes_exactly_before_and_after_the_change(
    counts, blobs, tmp_path, monkeypatch, epochs
):
    def make():
        return long_fit(callbacks=[Checkpoint(tmp_path, resume=True), Interrupt()])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Interrupt, "after", epochs)
        make().fit(*blobs)
    resumed = make().fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == f"epoch-{epochs:06}.pt"
    assert resumed.plan_["how"] == "compiled"
    assert_same(resumed, long_fit().fit(*blobs), tolerance=0)


def test_a_folder_of_torchs_kernels_is_found_by_a_default_fit(blobs, tmp_path):
    callbacks = [Checkpoint(tmp_path, resume=True)]
    first = classifier(callbacks=callbacks, compile=False).fit(*blobs)
    resumed = classifier(callbacks=callbacks, max_epochs=4).fit(*blobs)
    assert resumed.history_[:3, "dur"] == first.history_[:, "dur"]


def test_a_stream_of_unknown_length_is_replayed_and_then_compiled(counts, blobs, monkeypatch):
    monkeypatch.setattr(capturing, "steps_to_repay_compiling", lambda tape: 115)

    class Rows(IterableDataset):
        def __iter__(self):
            return zip(*blobs, strict=True)

    hows = [
        long_fit(max_epochs=epochs, batch_size=30).fit(DataLoader(Rows(), 30)).plan_["how"]
        for epochs in (5, 11, 13)
    ]
    assert hows == ["plain", "replayed", "compiled"]


def failing(function, *_):
    raise RuntimeError("no C++ compiler")


def miscompiling(function, *_):
    return lambda inputs: [1.1 * result for result in function(inputs)]


@pytest.mark.parametrize(("fault", "why"), [(failing, "no C++"), (miscompiling, "differs")])
def test_a_compiler_that_fails_costs_only_the_gain(counts, blobs, monkeypatch, fault, why):
    monkeypatch.setattr(compiler, "compile_function", fault)
    net = long_fit().fit(*blobs)
    assert net.plan_["how"] == "replayed" and why in net.plan_["why"]
    assert_same(net, long_fit(compile=False).fit(*blobs), tolerance=0)


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_compiled_steps_go_on_with_the_same_masks(counts, monkeypatch, name):
    make = functools.partial(
        long_fit, SEQUENCE_MODELS[name], precision="64", batch_size=64, lr=1e-3
    )
    net = make(max_epochs=26).fit(*sequences())
    assert net.plan_["how"] == "compiled"
    monkeypatch.setattr(capturing, "steps_to_repay_compiling", lambda tape: math.inf)
    assert_same(net, make(max_epochs=26).fit(*sequences()), tolerance=1e-6)


def test_real_work_is_counted(blobs):
    def break_even(module):
        net = long_fit(module).fit(*blobs)
        assert net.plan_["how"] == "replayed"
        return net._model.progress.break_even["optimizer"][0]

    def wide():
        return nn.Sequential(nn.Linear(5, 800), nn.ReLU(), nn.Linear(800, 800), nn.Linear(800, 3))

    assert 50_000 < break_even(regularized) < break_even(lambda: nn.Linear(5, 3)) < math.inf
    assert break_even(wide) == math.inf


class Midway(Callback):
    def on_forward_end(self, ctx, batch, y_pred):
        pass


@pytest.mark.parametrize(
    ("params", "how", "why"),
    [
        ({}, "replayed", "worth its wait only after"),
        ({"max_epochs": 2}, "plain", "fewer than 100 steps"),
        ({"callbacks": [Midway()]}, "plain", "Midway runs in the middle"),
        ({"module": custom(lambda m, h: h * h.max().item())}, "plain", "reads a tensor's values"),
        ({"precision": "bf16-mixed"}, "replayed", "only compile=True"),
    ],
)
def test_the_plan_says_how_and_why(blobs, path, params, how, why):
    net = long_fit(**params).fit(*blobs)
    assert net.plan_["how"] == how and why in net.plan_["why"]
    if not params:
        net.set_params(module=None, module__hidden=(8,)).fit(*blobs).save(path)
        assert pickle.loads(pickle.dumps(net)).plan_ == netwrap.load(path).plan_ == net.plan_


@pytest.mark.cuda
def test_a_default_fit_on_a_gpu_is_replayed_and_not_compiled(counts, blobs):
    net = long_fit(device="cuda").fit(*blobs)
    assert (net.plan_["how"], counts.compilations) == ("replayed", 0)
    assert_same(net, long_fit(device="cuda", callbacks=[Midway()]).fit(*blobs), tolerance=0)


@pytest.mark.parametrize("compile", ["auto", True])
def test_a_new_parameter_may_act_on_the_gradients(counts, blobs, monkeypatch, compile):
    def finish_with_signs(self, updater):
        for parameter in updater.parameters():
            parameter.grad = torch.sign(parameter.grad.round(decimals=9))

    monkeypatch.setattr(Stepper, "_finish_gradients", finish_with_signs)
    monkeypatch.setitem(parameters.PARAMETERS, "allow_nan", parameters.Parameter())
    make = functools.partial(long_fit, allow_nan=True, precision="64")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*allow_nan acts between")
        net = make(compile=compile).fit(*blobs)
    assert net.plan_["how"] == "compiled"
    assert_same(net, make(callbacks=[Midway()]).fit(*blobs))
