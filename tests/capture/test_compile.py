"""compile=True against compile=False, which other tests hold against plain PyTorch.

Most tests replace the compiler by `replayed`, which runs the very function that would be compiled.
That exercises recording, guards and updates at no cost; the tests at the end use Inductor itself.
"""

import collections
import copy
import cProfile
import functools
import itertools
import math
import os
import pickle
import random
import subprocess
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR, StepLR

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetGAN
from netwrap._capture import compiler, recording
from netwrap._capture.captured_step import CapturedStep
from netwrap.callbacks import Callback, Freeze, LRScheduler
from tests.capture.sequence_models import SEQUENCE_MODELS, sequences

pytestmark = pytest.mark.filterwarnings(
    "error:compile=True", "error:.*lr_scheduler", "ignore::sklearn.exceptions.ConvergenceWarning"
)

BASE = {"max_epochs": 3, "batch_size": 64, "precision": "64", "random_state": 0, "device": "cpu"}
FULL_STEPS = 3 * 4  # of a fit on `blobs`; each epoch ends in a short batch


def counting(monkeypatch, compile_function):
    counts = types.SimpleNamespace(compilations=0, runs=0, recordings=0)
    run, record, repeat = recording.Recording.run, CapturedStep._verify, recording.Run.step

    def counted_compile(*args):
        counts.compilations += 1
        return compile_function(*args)

    def counted_run(self, call):
        counts.runs += 1
        return run(self, call)

    def counted_repeat(self, batch):
        output = repeat(self, batch)
        counts.runs += output is not None
        return output

    def counted_record(*args):
        counts.recordings += 1
        return record(*args)

    monkeypatch.setattr(CapturedStep, "_verify", counted_record)
    monkeypatch.setattr(compiler, "compile_function", counted_compile)
    monkeypatch.setattr(recording.Recording, "run", counted_run)
    monkeypatch.setattr(recording.Run, "step", counted_repeat)
    return counts


@pytest.fixture
def replayed(monkeypatch):
    monkeypatch.setattr(compiler, "_programs", collections.OrderedDict())
    return counting(monkeypatch, lambda function, *_: function)


@pytest.fixture
def inductor(monkeypatch):
    return counting(monkeypatch, compiler.compile_function)


def classifier(module=None, kind=NeuralNetClassifier, **params):
    small = {"module__hidden": (8,)} if module is None else {}
    return kind(module, **{**BASE, **small, "lr": 0.02, **params})


def assert_same(net, reference, tolerance=1e-9):
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    close(net.module_.state_dict(), reference.module_.state_dict())
    close(net.optimizer_.state_dict()["state"], reference.optimizer_.state_dict()["state"])
    for name in reference.history_[-1].keys() - {"dur"}:
        close(net.history_[:, name], reference.history_[:, name])


def fit_both(make, *data, warns=None, tolerance=1e-9, **arguments):
    """Fit with and without compiling, and expect equal models and one warning or none."""
    reference = make().fit(*data, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "compile=True")
        net = make().set_params(compile=True).fit(*data, **arguments)
    messages = [str(each.message) for each in caught if "compile=True" in str(each.message)]
    assert len(messages) == (warns is not None), messages
    assert warns is None or warns in messages[0]
    assert_same(net, reference, tolerance)
    return net


def regularized():
    return nn.Sequential(
        nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


class Custom(nn.Module):
    """Two layers, with `middle(self, hidden)` between them."""

    scale = 1.0

    def __init__(self, middle, **attributes):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(5, 8), nn.Linear(8, 3), middle
        for name, value in copy.deepcopy(attributes).items():
            setattr(self, name, value)

    def forward(self, X):
        return self.last(self.middle(self, self.first(X)).tanh())


def custom(middle, **attributes):
    return lambda: Custom(middle, **attributes)


class AtSteps(Callback):
    """Calls `action(module, ctx)` in the middle of an epoch."""

    def __init__(self, action, steps=(7,)):
        self.action, self.steps = action, steps

    def on_batch_begin(self, ctx, batch):
        if ctx.step in self.steps:
            self.action(ctx.modules["module"], ctx)


# What is captured.

GROUPS = [("*.bias", {"lr": 0.1, "weight_decay": 0})]


@pytest.mark.parametrize(
    "params",
    [
        {"optimizer": SGD},
        {"optimizer": SGD, "optimizer__momentum": 0.9, "optimizer__dampening": 0.3},
        {"optimizer": SGD, "optimizer__momentum": 0.9, "optimizer__nesterov": True},
        {"optimizer": SGD, "optimizer__weight_decay": 0.1, "optimizer__maximize": True},
        {"optimizer": Adam, "optimizer__weight_decay": 0.1, "optimizer__betas": (0.5, 0.6)},
        {"optimizer": Adam, "optimizer__amsgrad": True, "optimizer__betas": (0.5, 0.6)},
        {"optimizer": Adam, "optimizer__fused": False, "optimizer__eps": 0.01},
        {"optimizer": AdamW, "optimizer__weight_decay": 0.3, "param_groups": GROUPS},
        {"clip_grad_norm": 0.2},
        {"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}, "criterion__label_smoothing": 0.1},
        {"callbacks": [LRScheduler(OneCycleLR, step_every="step", max_lr=0.1)]},
        {"optimizer": SGD, "callbacks": [LRScheduler(StepLR, step_every="step", step_size=4)]},
        {"scoring": "accuracy", "validate_every_steps": 2, "valid_split": 0.1},
    ],
    ids=lambda params: " ".join(params),
)
def test_whole_step_equals_the_uncompiled_one(replayed, blobs, params):
    fit_both(lambda: classifier(regularized, **params), *blobs)
    assert replayed.compilations == 1
    assert replayed.recordings <= 3
    assert replayed.runs >= FULL_STEPS - 1  # an optimizer's first step creates its state


def test_steady_steps_run_none_of_the_modules_python(replayed, blobs):
    classifier(regularized, compile=True, scoring="accuracy", max_epochs=5).fit(*blobs)
    assert replayed.recordings == 2


def test_sample_weights_and_extra_entries(replayed, blobs):
    class Reporting(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return {"loss": super().get_loss(y_pred, batch), "size": y_pred.abs().mean(), "two": 2}

    weight = np.random.default_rng(0).uniform(0.1, 2, 300)
    net = fit_both(lambda: classifier(kind=Reporting), *blobs, sample_weight=weight)
    assert net.history_[-1, "train_two"] == 2
    assert replayed.runs == FULL_STEPS - 1


def test_ignored_weights_are_still_an_error(replayed, blobs):
    class Ignoring(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y)

    with pytest.raises(ValueError, match=r"never reads batch\.weight"):
        classifier(kind=Ignoring, compile=True).fit(*blobs, sample_weight=np.arange(1, 301))


def test_a_loss_without_trainable_parameters_is_still_an_error(replayed, blobs):
    class Detached(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return y_pred.detach().sum()

    with pytest.raises(ValueError, match="no trainable parameter"):
        classifier(kind=Detached, compile=True).fit(*blobs)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def accumulating_constant(module, hidden):
    total = torch.tensor(1.0, dtype=hidden.dtype)
    total += hidden.mean().detach()
    return hidden * total


def lazily_cached(module, hidden):
    if module.cache is None:
        module.cache = torch.linspace(1, 2, 8)
    return hidden * module.cache


@pytest.mark.parametrize(
    "module",
    [
        custom(lambda m, h: Reversed.apply(h)),
        custom(lambda m, h: h * m.mask, mask=torch.arange(8.0)),
        custom(lambda m, h: h + torch.randn_like(h) * m.training),
        custom(lambda m, h: h[:, torch.arange(7, -1, -1)]),
        custom(lambda m, h: h, unused=nn.Linear(2, 2)),
        custom(lambda m, h: h @ m.first.weight @ m.first.weight.T),
        custom(lambda m, h: m.cell(h[:, :, None])[0][:, -1], cell=nn.GRU(1, 8, batch_first=True)),
        custom(accumulating_constant),
        custom(lazily_cached, cache=None),
    ],
)
def test_unusual_modules_are_captured(replayed, blobs, module):
    fit_both(lambda: classifier(module, optimizer=AdamW), *blobs)
    assert replayed.runs == FULL_STEPS - 1


def test_dict_input_and_nested_output(replayed, blobs):
    class Fields(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.table = nn.Linear(5, 3), nn.Embedding(4, 3)

        def forward(self, values, tokens):
            return {"logits": self.dense(values) + self.table(tokens), "more": (values, None)}

    class Looking(Callback):
        def on_batch_end(self, ctx, batch, output):
            assert torch.equal(output["y_pred"]["more"][0], batch.X["values"])

    X = {"values": blobs[0], "tokens": np.arange(300) % 4}
    fit_both(lambda: classifier(Fields, callbacks=[Looking()]), X, blobs[1])
    assert replayed.runs == FULL_STEPS - 1


def test_hooks_after_the_step_see_the_clipped_gradients(replayed, blobs):
    class Norm(Callback):
        def on_step_end(self, ctx, optimizer_name):
            if ctx.step % 5 == 4:
                ctx.history.record("norm", ctx.modules["module"][0].weight.grad.norm().item())

    fit_both(lambda: classifier(callbacks=[Norm()], clip_grad_norm=0.1), *blobs)


def test_a_new_closure_for_every_batch(replayed, blobs):
    class Noisy(NeuralNetClassifier):
        def train_step(self, batch):
            noise = torch.from_numpy(np.random.normal(size=batch.X.shape))
            return self.optimize(lambda b: F.cross_entropy(self.module_(b.X + noise), b.y), batch)

    fit_both(lambda: classifier(kind=Noisy), *blobs)
    assert (replayed.compilations, replayed.runs) == (1, FULL_STEPS - 1)


def test_both_optimizers_of_a_gan(replayed, blobs):
    fit_both(lambda: NeuralNetGAN(module__hidden=(8,), critic__hidden=(8,), **BASE), blobs[0])
    assert replayed.compilations == 2
    assert replayed.recordings <= 6


def test_an_optimizer_that_starts_on_a_short_batch_compiles_the_full_ones(replayed, blobs):
    class Late(NeuralNetGAN):
        def train_step(self, batch):
            output = self.optimize(self._critic_loss, batch, optimizer="critic_optimizer")
            if batch.n_rows < 64 or len(self.history_) > 1:
                output = self.optimize(self.compute_loss, batch)
            return {"loss": output["loss"]}

    fit_both(lambda: Late(module__hidden=(8,), critic__hidden=(8,), **BASE), blobs[0])
    # The critic's first step is its optimizer's own; the generator has two epochs of full batches.
    assert replayed.runs == (FULL_STEPS - 1) + 2 * 4


def test_the_guard_does_not_wander_from_the_step_into_the_fits_data(replayed):
    X = np.random.default_rng(0).normal(size=(30_000, 5))  # too large to watch
    module = custom(lambda module, hidden: hidden + 0 * hidden.data)
    fit_both(lambda: classifier(module, max_epochs=1, batch_size=6000), X, np.arange(30_000) % 3)
    assert replayed.runs == 5 - 1


def test_mixed_precision(replayed, blobs):
    fit_both(lambda: classifier(precision="bf16-mixed", optimizer=SGD), *blobs, tolerance=1e-4)
    assert replayed.runs == FULL_STEPS


# What is compiled only once.


def test_new_hyperparameters_folds_and_clones_share_one_program(replayed, blobs):
    net = classifier(compile=True, clip_grad_norm=1.0)
    cross_val_score(net, *blobs, cv=3, error_score="raise")
    settings = {"lr": 0.5, "optimizer__weight_decay": 0.1, "clip_grad_norm": 0.1, "random_state": 1}
    fit_both(lambda: clone(net).set_params(compile=False, **settings), *blobs)
    assert replayed.compilations == 1


def test_the_cache_keeps_the_programs_used_last(replayed, blobs, monkeypatch):
    monkeypatch.setattr(compiler, "_MAX_PROGRAMS", 2)
    for width, expected in [(2, 1), (3, 2), (2, 2), (4, 3), (2, 3), (3, 4)]:
        classifier(module__hidden=(width,), compile=True, max_epochs=1).fit(*blobs)
        assert replayed.compilations == expected


def test_modules_that_differ_only_in_code_share_no_program(replayed, blobs):
    for middle in (lambda m, h: h.relu(), lambda m, h: h.sigmoid(), lambda m, h: h * 2):
        fit_both(functools.partial(classifier, custom(middle)), *blobs)
    assert replayed.compilations == 3


# Python state that changes during a fit.

SETTINGS = types.ModuleType("settings")
FACTOR = 1.0


def set_global(module, ctx):
    global FACTOR
    FACTOR = 3.0


def reload_optimizer(module, ctx):
    state = copy.deepcopy(ctx.optimizers["optimizer"].state_dict())
    state["state"][0]["exp_avg"].zero_()
    ctx.optimizers["optimizer"].load_state_dict(state)


def replace_moment(module, ctx):
    state = ctx.optimizers["optimizer"].state[module.first.weight]
    state["exp_avg"] = torch.zeros_like(state["exp_avg"])


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 1.0


def setting(name, value):
    return lambda module, ctx: setattr(module, name, value)


def unchanged(module, hidden):
    return hidden


CHANGES = {
    "attribute": (custom(lambda m, h: h * m.factor, factor=1.0), setting("factor", 3.0)),
    "new attribute": (custom(lambda m, h: h * m.scale), setting("scale", 3.0)),
    "class attribute": (custom(lambda m, h: h * m.scale), lambda m, c: setattr(Custom, "scale", 3)),
    "computed name": (
        custom(lambda m, h: h * getattr(m, f"factor{h.ndim}"), factor2=1.0),
        setting("factor2", 3.0),
    ),
    "function": (custom(unchanged), setting("middle", lambda m, h: h.relu())),
    "global": (custom(lambda m, h: h * FACTOR), set_global),
    "python module": (
        custom(lambda m, h: h * SETTINGS.factor),
        lambda m, c: setattr(SETTINGS, "factor", 3.0),
    ),
    "nested item": (
        custom(lambda m, h: h * m.config["a"][0], config={"a": [1.0]}),
        lambda m, c: m.config["a"].__setitem__(0, 3.0),
    ),
    "slot": (
        custom(lambda m, h: h * m.box.value, box=Slotted()),
        lambda m, c: setattr(m.box, "value", 3.0),
    ),
    "array": (
        custom(lambda m, h: h * float(m.array[0]), array=np.ones(1)),
        lambda m, c: m.array.fill(3),
    ),
    "tensor in place": (
        custom(lambda m, h: h * m.mask, mask=torch.ones(8)),
        lambda m, c: m.mask.mul_(3),
    ),
    "tensor replaced": (
        custom(lambda m, h: h * m.mask, mask=torch.ones(8)),
        setting("mask", torch.arange(8.0)),
    ),
    "weights assigned": (
        custom(unchanged),
        lambda m, c: setattr(m.first.weight, "data", m.first.weight.data * 3),
    ),
    "dropout rate": (regularized, lambda m, c: setattr(m[3], "p", 0.6)),
    "eval mode": (regularized, lambda m, c: m[1].eval()),
    "frozen": (custom(unchanged), lambda m, c: m.first.requires_grad_(False)),
    "forward hook": (
        custom(unchanged),
        lambda m, c: m.first.register_forward_hook(lambda layer, args, output: output * 3),
    ),
    "tensor hook": (custom(unchanged), lambda m, c: m.first.weight.register_hook(torch.neg)),
    "criterion": (
        custom(unchanged),
        lambda m, c: setattr(c.modules["criterion"], "label_smoothing", 0.3),
    ),
    "optimizer loaded": (custom(unchanged), reload_optimizer),
    "optimizer cleared": (custom(unchanged), lambda m, c: c.optimizers["optimizer"].state.clear()),
    "optimizer state replaced": (custom(unchanged), replace_moment),
    "optimizer option": (
        custom(unchanged),
        lambda m, c: c.optimizers["optimizer"].param_groups[0].update(maximize=True),
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_takes_effect_at_the_next_step(replayed, blobs, monkeypatch, case):
    module, action = CHANGES[case]

    def make(steps=(7,)):
        monkeypatch.setitem(globals(), "FACTOR", 1.0)
        monkeypatch.setattr(Custom, "scale", 1.0)
        monkeypatch.setattr(SETTINGS, "factor", 1.0, raising=False)
        return classifier(module, callbacks=[AtSteps(action, steps)])

    net = fit_both(make, *blobs)
    assert replayed.runs >= FULL_STEPS - 2
    assert replayed.recordings <= 4  # two at the start, and two after the change
    assert net.history_[-1, "train_loss"] != pytest.approx(
        make(steps=()).fit(*blobs).history_[-1, "train_loss"], rel=1e-6
    )


def test_a_captured_variable_that_changes(replayed, blobs):
    def make():
        factor = 1.0

        def change(module, ctx):
            nonlocal factor
            factor = 3.0

        return classifier(custom(lambda m, h: h * factor), callbacks=[AtSteps(change)])

    fit_both(make, *blobs)


def test_a_loss_weight_annealed_by_epoch_compiles_once(replayed, blobs):
    class Annealed(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch) + 0.1 * len(self.history_) * y_pred.abs().mean()

    fit_both(lambda: classifier(kind=Annealed, max_epochs=8), *blobs)
    assert (replayed.compilations, replayed.runs) == (1, 8 * 4 - 1)


def test_unfreezing(replayed, blobs):
    fit_both(lambda: classifier(callbacks=[Freeze("0.*", until_epoch=2)]), *blobs)
    assert replayed.compilations == 2


def test_a_value_that_changes_at_every_step_ends_compiling(replayed, blobs):
    anneal = AtSteps(lambda m, ctx: setattr(m, "scale", 1 + ctx.step / 9), range(99))
    make = functools.partial(classifier, custom(lambda m, h: h * m.scale), callbacks=[anneal])
    fit_both(lambda: make(max_epochs=5), *blobs, warns="change at every step")


def test_the_graphs_of_one_fit_are_bounded(replayed, blobs):
    anneal = AtSteps(lambda m, ctx: setattr(m[3], "p", ctx.step / 99), range(5, 99, 5))
    make = functools.partial(classifier, regularized, callbacks=[anneal], max_epochs=9)
    fit_both(make, *blobs, warns="6 graphs")
    assert replayed.compilations == 6


def test_the_audit_finds_what_the_guard_cannot_see(replayed, blobs, monkeypatch):
    monkeypatch.setattr("netwrap._capture.inductor._VERIFY_EVERY", 6)
    monkeypatch.setattr(math, "factors", [1.0], raising=False)
    change = AtSteps(lambda m, c: math.factors.append(3.0))
    module = custom(lambda m, h: h * math.factors[-1])
    with pytest.raises(ValueError, match="up to 6 steps used its old value.*compile=False"):
        classifier(module, callbacks=[change], compile=True).fit(*blobs)
    assert classifier(module, callbacks=[change]).fit(*blobs).score(*blobs) > 0.9


def test_what_a_cuda_graph_takes_as_static_keeps_its_address(blobs, monkeypatch):
    addresses = set()

    def graph(function, examples, static):
        def run(inputs):
            held.append(inputs.copy())  # so that no address is used again
            addresses.add(tuple(inputs[index].data_ptr() for index in static))
            return function(inputs)

        return run

    held, counts = [], counting(monkeypatch, graph)
    monkeypatch.setattr(compiler, "_programs", collections.OrderedDict())
    monkeypatch.setattr("netwrap._capture.inductor._VERIFY_EVERY", 3)
    module = custom(lambda m, h: 0.5 * h + torch.tensor(1.0))
    classifier(module, compile=True).fit(*blobs)
    assert counts.recordings > 3 and counts.compilations == 1
    assert [len(each) for each in addresses] == [4 * 4]  # each weight, and Adam's three tensors


# What cannot be captured.


def carrying(module, hidden):
    hidden = hidden + module.carried
    module.carried = hidden.detach().mean(0)
    return hidden


def counting_calls(module, hidden):
    module.calls += 1
    return hidden * (1 if module.calls < 9 else 3)


def binarized(module, hidden):
    hidden = hidden.clone()
    hidden.data = hidden.data.sign()
    return hidden


def renormed(module, hidden):
    module.last.weight.data = module.last.weight.data.renorm(2, 0, 0.5)
    return hidden


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (custom(lambda m, h: h if h.sum() > 0 else -h), "reads a tensor's values"),
        (custom(lambda m, h: h if h.sum().tolist() > 0 else -h), "(tolist)"),
        (custom(lambda m, h: h * float(h.detach().numpy().std())), "(numpy)"),
        (custom(lambda m, h: h + h[h > 0].mean()), "shapes that depend"),
        (custom(lambda m, h: h * 2 if random.random() < 0.2 else h), "random numbers"),
        (custom(lambda m, h: h * 2 if np.random.rand() < 0.2 else h), "random numbers"),
        (
            custom(lambda m, h: h * 2 if m.rng.random() < 0.2 else h, rng=np.random.default_rng(0)),
            "a Generator",
        ),
        (
            custom(lambda m, h: h + torch.rand(8, generator=m.rng), rng=torch.Generator()),
            "random numbers",
        ),
        (custom(lambda m, h: h * (time.time() > 0)), "calls time()"),
        (custom(lambda m, h: print(end="") or h), "calls print()"),
        (custom(lambda m, h: h * next(m.values), values=iter([1] * 8 + [3] * 99)), "iterator"),
        (custom(carrying, carried=torch.zeros(8)), "tensor that it replaces"),
        (custom(counting_calls, calls=0), "it changes 'calls'"),
        (custom(lambda m, h: m.log.append(1) or h, log=[]), "side effect"),
        (custom(renormed), ".data"),
        (custom(lambda m, h: h @ torch.eye(8).to(h).to_sparse().to_dense()), "sparse"),
    ],
)
def test_steps_that_no_graph_can_repeat_run_uncompiled(replayed, blobs, module, reason):
    fit_both(lambda: classifier(module), *blobs, warns=reason)
    assert replayed.compilations == 0


def test_values_that_leave_a_tensor_unseen_are_never_frozen(replayed, blobs):
    module = custom(lambda m, h: h * torch.tensor([h.detach().std()]))
    with pytest.warns(UserWarning, match="uncompiled"):
        net = classifier(module, compile=True, max_epochs=5).fit(*blobs)
    assert_same(net, classifier(module, max_epochs=5).fit(*blobs))


def test_state_carried_in_a_closure(replayed, blobs):
    class Carrying(NeuralNetClassifier):
        def train_epoch(self, batches):
            carried = torch.zeros(3, dtype=torch.float64)

            def loss(batch):
                nonlocal carried
                output = self.module_(batch.X) + carried
                carried = output.detach().mean(0)
                return F.cross_entropy(output, batch.y)

            return {"loss": float(sum(self.optimize(loss, batch)["loss"] for batch in batches))}

    fit_both(lambda: classifier(kind=Carrying), *blobs, warns="captured variable")


def test_a_forward_hook_of_a_callback_runs_at_every_step(replayed, blobs):
    class Counting(Callback):
        calls = 0

        def on_forward_end(self, ctx, batch, y_pred):
            self.calls += 1

    net = fit_both(lambda: classifier(callbacks=[Counting()]), *blobs, warns="Counting runs")
    assert net.callbacks_["Counting"].calls == 15


def test_an_lstm_is_compiled_by_its_formula(replayed, blobs):
    cell = nn.LSTM(1, 8, batch_first=True)
    module = custom(lambda m, h: m.cell(h[:, :, None])[0][:, -1], cell=cell)
    make = functools.partial(classifier, module, precision="32")
    assert fit_both(make, *blobs, tolerance=1e-5).plan_["how"] == "compiled"


def test_a_result_may_be_given_other_data(replayed, blobs):
    assert fit_both(lambda: classifier(custom(binarized)), *blobs).plan_["how"] == "compiled"


def test_a_compiled_step_that_differs_is_taken_back(replayed, blobs, monkeypatch):
    def miscompile(function, *_):
        return lambda inputs: function([x.flip(0) if x.shape == (64, 5) else x for x in inputs])

    monkeypatch.setattr(compiler, "compile_function", miscompile)
    fit_both(lambda: classifier(regularized), *blobs, warns="differs from the step itself")


def test_an_outer_autocast_is_reported(replayed, blobs):
    with torch.autocast("cpu", cache_enabled=False):
        fit_both(lambda: classifier(precision="32"), *blobs, warns="autocast", tolerance=1e-4)


def test_varying_batch_sizes_are_reported(replayed, blobs):
    batches = [list(range(*bounds)) for bounds in itertools.pairwise([0, 50, 110, 180, 300])]
    fit_both(
        lambda: classifier(loader__batch_sampler=batches, batch_size=128),
        *blobs,
        warns="size varies",
    )


class Halving(Callback):
    def on_grad_computed(self, ctx, optimizer_name):
        ctx.modules["module"][0].weight.grad.mul_(0.5)


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"optimizer": torch.optim.RMSprop}, "RMSprop is not"),
        ({"optimizer": torch.optim.LBFGS, "optimizer__max_iter": 2}, "LBFGS is not"),
        ({"optimizer": SGD, "accumulate_batches": 3, "clip_grad_norm": 0.5}, "accumulate_batches"),
        ({"optimizer": SGD, "accumulate_batches": 2, "class_weight": {0: 5}}, "accumulate_batches"),
        ({"optimizer": SGD, "callbacks": [Halving()]}, "a callback has on_grad_computed"),
    ],
)
def test_forward_and_backward_compile_without_the_update(replayed, blobs, params, reason):
    fit_both(lambda: classifier(regularized, **params), *blobs, warns=f"not the update: {reason}")
    assert replayed.runs >= FULL_STEPS


def test_a_failing_compiler_is_tried_once(replayed, blobs, monkeypatch):
    def failing(*_):
        torch.rand(1)
        raise RuntimeError("out of order")

    counts = counting(monkeypatch, failing)
    for _ in range(2):
        fit_both(lambda: classifier(regularized), *blobs, warns="RuntimeError: out of order")
    assert counts.compilations == 1


def test_a_running_profiler_goes_on(replayed, blobs):
    with cProfile.Profile() as profile:
        classifier(compile=True).fit(*blobs)
    names = [getattr(entry.code, "co_name", "") for entry in profile.getstats()]
    assert "check_result" in names


# With Inductor. Tests in one process share their programs, and the compiler's start-up.
ONE_PROCESS = pytest.mark.xdist_group("inductor")


def real(**params):
    settings = {"precision": "32", "optimizer": AdamW, "clip_grad_norm": 0.5}
    return classifier(regularized, **{**settings, "param_groups": GROUPS, **params})


@ONE_PROCESS
def test_inductor_tracks_the_uncompiled_step_and_compiles_once(inductor, blobs):
    net = fit_both(real, *blobs, tolerance=1e-4)
    schedule = LRScheduler(OneCycleLR, step_every="step", max_lr=0.1)
    fit_both(lambda: real(callbacks=[schedule]), blobs[0][:200], blobs[1][:200], tolerance=1e-4)
    assert inductor.compilations <= 1
    assert inductor.runs == FULL_STEPS - 1 + 3 * 3 - 1
    restored = pickle.loads(pickle.dumps(net))
    np.testing.assert_array_equal(restored.predict_proba(blobs[0]), net.predict_proba(blobs[0]))


@ONE_PROCESS
def test_a_split_run_equals_an_unbroken_one_and_files_load_either_way(inductor, blobs, tmp_path):
    real(compile=True, max_epochs=1).fit(*blobs).save(tmp_path / "compiled")
    resumed = real(compile=True, max_epochs=2, warm_start=True).load(tmp_path / "compiled")
    unbroken = real(compile=True).fit(*blobs)
    assert_same(resumed.fit(*blobs), unbroken, tolerance=0)

    real(max_epochs=1).fit(*blobs).save(tmp_path / "plain")
    for name, compiles in [("compiled", False), ("plain", True)]:
        net = real(compile=compiles, max_epochs=2, warm_start=True).load(tmp_path / name)
        assert_same(net.fit(*blobs), unbroken, tolerance=1e-4)
    assert inductor.compilations <= 1


@pytest.mark.slow
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_still_an_error(inductor, blobs, label):
    X, y = blobs[0], blobs[1].copy()
    y[200] = label
    net = real(kind=NeuralNet, criterion=nn.CrossEntropyLoss, shuffle=False, compile=True)
    with pytest.raises(RuntimeError, match="outside 0 to 2"):
        net.fit(X, y)


@ONE_PROCESS
def test_inductor_updates_in_place_and_returns_fresh_tensors():
    def function(tensors):
        total, value = tensors
        return [total.add_(value) * 2, value.view(1, 2)]

    total, value = torch.zeros(2), torch.tensor([1.0, 2.0])
    compiled = compiler.compile_function(function, [total, value], [0])
    first, second = compiled([total, value]), compiled([total, value])
    assert total.tolist() == [2, 4]
    assert [each.tolist() for each in (*first, second[0])] == [[2, 4], [[1, 2]], [4, 8]]
    with pytest.raises((AssertionError, RuntimeError)):
        compiled([torch.zeros(1), value])


@pytest.mark.slow
def test_inductor_without_the_update(inductor, blobs):
    make = functools.partial(classifier, optimizer=torch.optim.RMSprop, accumulate_batches=2)
    fit_both(make, *blobs, warns="not the update")
    assert inductor.runs == FULL_STEPS


def convolutional():
    layers = nn.Conv2d(1, 4, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    image = nn.Linear(5, 25), nn.Unflatten(1, (1, 5, 5))
    return nn.Sequential(*image, *layers, nn.Flatten(), nn.Linear(16, 3))


def attending():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(
        nn.Linear(5, 12), nn.Unflatten(1, (3, 4)), layer, nn.Flatten(), nn.Linear(12, 3)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "params", "tolerance"),
    [
        (convolutional, {"optimizer": SGD, "optimizer__momentum": 0.9}, 1e-9),
        (attending, {"optimizer": SGD, "precision": "32"}, 1e-4),
        (regularized, {"optimizer__amsgrad": True, "class_weight": "balanced"}, 1e-9),
        (None, {"optimizer": SGD, "precision": "bf16-mixed"}, 2e-2),
    ],
)
def test_inductor_on_more_modules(inductor, blobs, module, params, tolerance):
    fit_both(lambda: classifier(module, **params), *blobs, tolerance=tolerance)
    assert inductor.runs >= FULL_STEPS - 1


@pytest.mark.slow
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_inductor_on_networks_for_sequences(inductor, name):
    make = functools.partial(classifier, SEQUENCE_MODELS[name], optimizer=SGD, precision="32")
    assert fit_both(make, *sequences(), tolerance=1e-4).plan_["how"] == "compiled"


@pytest.mark.slow
def test_inductor_on_a_gan(inductor, blobs):
    settings = {"module__hidden": (8,), "critic__hidden": (8,), **BASE}
    fit_both(lambda: NeuralNetGAN(**settings), blobs[0], tolerance=1e-7)
    assert inductor.compilations == 2


@pytest.mark.slow
def test_without_a_cpp_compiler(tmp_path):
    code = (
        "import netwrap, numpy; X = numpy.eye(3).repeat(9, 0); y = X.argmax(1);"
        "print(netwrap.NeuralNetClassifier(compile=True, device='cpu').fit(X, y).score(X, y))"
    )
    environment = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "1.0"
    assert done.stderr.count("uncompiled: the compiler failed") == 1
    assert "C++ compiler" in done.stderr


@pytest.mark.cuda
@pytest.mark.hardware
def test_inductor_on_a_gpu_runs_cuda_graphs(inductor, blobs):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    skipped = counters["inductor"]["cudagraph_skips"]
    for seed in (0, 1):  # the second net has the first one's program, and other tensors
        fit_both(
            functools.partial(classifier, device="cuda", random_state=seed), *blobs, tolerance=1e-7
        )
    assert counters["inductor"]["cudagraph_skips"] == skipped
    assert any(get_manager(torch.cuda.current_device()).roots.values())
    assert inductor.runs == FULL_STEPS - 1
