"""Default fits replay small steps, and give the very bits of fits that do not."""

import copy
import datetime
import functools
import itertools
import logging
import random
import sys

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from netwrap import NeuralNetClassifier, NeuralNetGAN, NeuralNetRegressor
from netwrap._capture import passes, replay
from netwrap._training import capturing
from netwrap.callbacks import Callback, EarlyStopping, Freeze, LRScheduler
from tests.capture.sequence_models import SEQUENCE_MODELS, sequences
from tests.capture.test_compile import (
    assert_same,
    attending,
    classifier,
    convolutional,
    counting,
    custom,
    regularized,
)
from tests.random_modules import BLOCKS, Assembled
from tests.support import weights

pytestmark = pytest.mark.filterwarnings(
    "error:compile=True", "ignore::sklearn.exceptions.ConvergenceWarning"
)

REPLAYED = 3 * 4 - 3  # the full batches of a fit on `blobs`, less those that are looked at
SETTINGS = {"factor": 1.0}
CALLS = 0


@pytest.fixture
def fit_both(monkeypatch):
    """Fit without and with replays, expect equal bits, and return both nets and the replays."""
    counts = counting(monkeypatch, None)
    monkeypatch.setattr(capturing, "is_traced", lambda: False)  # as under coverage

    def fit(make, *data, **arguments):
        nets = []
        for fewest in (sys.maxsize, 5):
            monkeypatch.setattr(replay, "_FEWEST_STEPS", fewest)
            nets.append(make().set_params(precision="32").fit(*data, **arguments))
        assert_same(*nets, tolerance=0)
        return *nets, max(counts.runs - 1, 0)  # one run is only compared

    return fit


def test_a_default_fit_gives_a_plain_loops_bits_and_runs_little_python(blobs, monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(5, 16), nn.Linear(16, 3)

        def forward(self, X):
            return self.head(F.relu(self.hidden(X)))

    monkeypatch.setattr(capturing, "is_traced", lambda: False)
    module, counts = Net(), counting(monkeypatch, None)
    options = {"max_epochs": 20, "batch_size": 32, "shuffle": False, "device": "cpu", "lr": 0.01}
    net = NeuralNetClassifier(module, **options).fit(*blobs)
    optimizer = torch.optim.Adam(module.parameters(), 0.01, fused=True)
    batches = list(zip(*(torch.from_numpy(each).split(32) for each in blobs), strict=True))
    for X, y in batches * 20:
        optimizer.zero_grad()
        F.cross_entropy(module(X), y).backward()
        optimizer.step()
    torch.testing.assert_close(net.module_.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert counts.runs == 20 * 9 - 2


@pytest.mark.parametrize(
    "params",
    [
        {"module": regularized, "clip_grad_norm": 0.1},
        {"module": attending, "optimizer": torch.optim.RMSprop},
        {"module": convolutional, "optimizer": torch.optim.SGD, "optimizer__momentum": 0.9},
        {"module": custom(lambda m, h: 0.3 * h + torch.randn_like(h) / 7)},
        {"module": custom(lambda m, h: h.clone().unsqueeze_(1).squeeze_(1) + h.detach())},
        {"class_weight": {0: 2, 1: 1, 2: 0.5}, "criterion__label_smoothing": 0.1},
        {"callbacks": [LRScheduler("OneCycleLR", "step", max_lr=0.1)]},
        {"callbacks": [LRScheduler("ExponentialLR", gamma=0.5), EarlyStopping()], "batch_size": 56},
    ],
    ids=lambda params: " ".join(params),
)
def test_everyday_steps_are_replayed(fit_both, blobs, params):
    assert fit_both(lambda: classifier(**params), *blobs)[2] == REPLAYED


@pytest.mark.parametrize("block", BLOCKS)
def test_every_kind_of_block_gives_the_same_bits(fit_both, blobs, block):
    X = np.c_[blobs[0][:, :4], blobs[1]]
    replays = fit_both(lambda: classifier(Assembled, module__blocks=[block]), X, blobs[1])[2]
    assert replays == REPLAYED


def test_several_inputs_and_weights(fit_both, blobs):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(3, 1), nn.Linear(5, 1)

        def forward(self, codes, numbers):
            return self.table(codes) + self.linear(numbers)

    def make():
        return NeuralNetRegressor(Wide, max_epochs=3, batch_size=64, random_state=0, device="cpu")

    X, weights = {"numbers": blobs[0], "codes": blobs[1]}, np.linspace(1, 2, 300)
    assert fit_both(make, X, blobs[0][:, 0], sample_weight=weights)[2] == REPLAYED


def count_in_attribute(module, hidden):
    module.calls += module.training
    return hidden * (1 + (module.calls > 8))


def count_in_global(module, hidden):
    globals()["CALLS"] = CALLS + module.training
    return hidden


def count_by_name(module, hidden):
    setattr(module, "".join("calls"), float(module.training))
    return hidden


def count_some_batches(module, hidden):
    if hidden[0, 0] > 0:
        module.calls += 1
    return hidden


def log(module, hidden):
    logging.getLogger(__name__).debug("a step")
    return hidden


def fresh_generator(module, hidden):
    return hidden if np.random.default_rng().random() < 2 else -hidden


@pytest.mark.parametrize(
    "middle",
    [
        count_in_attribute,
        count_in_global,
        count_by_name,
        count_some_batches,
        log,
        fresh_generator,
        lambda m, h: h * (1 + (next(m.counter) > 12)),
        lambda m, h: h * (1 + (random.random() < 0.1)),
        lambda m, h: h * (1 + (np.random.rand() < 0.1)),
        lambda m, h: h * (1 + (torch.rand(()) < 0.5).item()),
        lambda m, h: h * (datetime.datetime.now().year > 0),
        lambda m, h: m.norm(h if h.sum() > 0 else -h),
        lambda m, h: m.norm(h - h[h > 0].mean()),
    ],
)
def test_other_steps_run_their_code_once_each(fit_both, blobs, middle):
    def make():
        return classifier(
            custom(middle, calls=0, norm=nn.BatchNorm1d(8), counter=itertools.count())
        )

    reference, net, replays = fit_both(make, *blobs)
    assert (replays, net.module_.calls) == (0, reference.module_.calls)


@pytest.mark.parametrize(("change", "replays"), [("mul_", REPLAYED), ("unsqueeze_", 0)])
def test_a_module_that_changes_its_input(fit_both, blobs, change, replays):
    class InPlace(nn.Linear):
        def forward(self, X):
            return super().forward(getattr(X, change)(2).flatten(1))

    assert fit_both(lambda: classifier(InPlace), *blobs)[2] == replays


def test_gaps_in_the_input(fit_both, blobs):
    class Filling(nn.Linear):
        def forward(self, X):
            return super().forward(X.nan_to_num())

    X = np.where(blobs[0] > 3, np.nan, blobs[0])
    assert fit_both(lambda: classifier(Filling, allow_nan=True), X, blobs[1])[2] == REPLAYED


def test_a_loss_that_follows_the_epoch(fit_both, blobs):
    class Annealed(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch) / max(len(self.history_), 1)

    fit_both(lambda: classifier(kind=Annealed, max_epochs=8, batch_size=32), *blobs)


def test_a_global_that_a_stock_callback_changes(fit_both, blobs):
    def rate(step):
        SETTINGS["factor"] = 1.0 + (step > 6)
        return 1.0

    def make():
        SETTINGS["factor"], schedule = 1.0, LRScheduler("LambdaLR", "step", lr_lambda=rate)
        return classifier(custom(lambda m, h: h * SETTINGS["factor"]), callbacks=[schedule])

    assert 0 < fit_both(make, *blobs)[2] < REPLAYED


def test_unfreezing(fit_both, blobs):
    def make():
        return classifier(regularized, callbacks=[Freeze("0.*", until_epoch=2)], max_epochs=4)

    assert fit_both(make, *blobs)[2] > REPLAYED


def on(hook, act):
    """Make a callback of the user's that acts on the context once, after the fourth step."""

    def method(self, ctx, *_):
        if ctx.step >= 4 and not hasattr(self, "done_"):
            self.done_ = True
            act(ctx)

    return type("Own", (Callback,), {hook: method})()


def module_of(ctx):
    return ctx.modules["module"]


def assign_data(ctx):
    weight = module_of(ctx).last.weight
    weight.data = weight.data * 0.5


def reload_optimizer(ctx):
    optimizer = ctx.optimizers["optimizer"]
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg"].zero_()
    optimizer.load_state_dict(state)


ACTS = {
    "nothing": lambda ctx: None,
    "an attribute": lambda ctx: setattr(module_of(ctx), "factor", 3.0),
    "a weight in place": lambda ctx: module_of(ctx).last.weight.detach().mul_(0.5),
    "a weight's data": assign_data,
    "a hook": lambda ctx: module_of(ctx).last.register_forward_hook(lambda _, x, y: 2 * y),
    "a gradient hook": lambda ctx: module_of(ctx).last.weight.register_hook(torch.sign),
    "freezing": lambda ctx: module_of(ctx).last.requires_grad_(False),
    "the criterion": lambda ctx: setattr(ctx.modules["criterion"], "label_smoothing", 0.2),
    "the betas": lambda ctx: ctx.optimizers["optimizer"].param_groups[0].update(betas=(0.5, 0.6)),
    "the optimizer's state": reload_optimizer,
    "the generator": lambda ctx: torch.manual_seed(5),
    "a prediction": lambda ctx: ctx.predict_proba(np.ones((64, 5), "f")),
}


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_batch_begin", "on_batch_end", "on_step_end"])
@pytest.mark.parametrize("act", ACTS)
def test_what_a_callback_of_the_users_changes_takes_effect(fit_both, blobs, act, hook):
    def make():
        module = custom(lambda m, h: F.dropout(m.factor * h, 0.2, m.training), factor=1.0)
        return classifier(module, callbacks=[on(hook, ACTS[act])], max_epochs=4)

    _, net, replays = fit_both(make, *blobs)
    assert net.plan_["how"] == "replayed" and replays >= 16 - 6


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (torch, "sin", torch.cos),
        (F, "gelu", F.silu),
        (F, "elu", lambda x, *_: x.tanh()),
        (nn.ELU, "forward", lambda self, x: x.tanh()),
    ],
)
def test_a_callback_may_even_patch_torch(fit_both, blobs, owner, name, replacement):
    module = custom(lambda m, h: m.act(torch.nn.functional.gelu(torch.sin(h))), act=nn.ELU())
    with pytest.MonkeyPatch.context() as patch:

        def make():
            patch.undo()
            patching = on("on_batch_end", lambda ctx: patch.setattr(owner, name, replacement))
            return classifier(module, callbacks=[patching], max_epochs=4)

        assert fit_both(make, *blobs)[2] > 16 // 2


@pytest.mark.parametrize("zeroes", [False, True])
def test_a_tensor_that_the_user_trains_keeps_getting_gradients(fit_both, blobs, zeroes):
    class Stepping(Callback):
        def on_step_end(self, ctx, name):
            gate = module_of(ctx).gate
            gate.detach().sub_(0.1 * gate.grad)
            gate.grad = gate.grad.zero_() if zeroes else None

    module = custom(lambda m, h: h * m.gate, gate=torch.ones(8, requires_grad=True))
    *nets, replays = fit_both(lambda: classifier(module, callbacks=[Stepping()]), *blobs)
    assert replays == 0 and torch.equal(*(net.module_.gate for net in nets))


def test_an_own_step_with_a_closure_and_a_gradient_penalty(fit_both, blobs):
    class Penalized(NeuralNetClassifier):
        def train_step(self, batch):
            factor = 1.0 if self.n_iter_ < 3 else 2.0

            def loss(batch):
                X = batch.X.clone().requires_grad_()
                value = F.cross_entropy(self.module_(X), batch.y)
                (slope,) = torch.autograd.grad(value, X, create_graph=True)
                return value + factor * slope.square().sum()

            return self.optimize(loss, batch)

    assert fit_both(lambda: classifier(kind=Penalized, max_epochs=4), *blobs)[2] >= 16 - 2 * 3


def test_a_callback_may_keep_outputs_and_gradients(fit_both, blobs):
    class Keeping(Callback):
        def on_train_begin(self, ctx):
            self.kept_ = []

        def on_batch_end(self, ctx, batch, output):
            self.kept_.append([output, [p.grad for p in module_of(ctx).parameters()]])

    *nets, replays = fit_both(lambda: classifier(regularized, callbacks=[Keeping()]), *blobs)
    assert replays == REPLAYED
    torch.testing.assert_close(*(net.callbacks_["Keeping"].kept_ for net in nets), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: DataLoader(rows, 64, True)])
@pytest.mark.parametrize("kind", [TensorDataset, StackDataset])
def test_datasets_and_loaders(fit_both, blobs, kind, wrap):
    data = wrap(kind(*map(torch.from_numpy, blobs)))
    assert fit_both(lambda: classifier(regularized), data)[2] == REPLAYED


def test_a_tensor_dataset_trains_as_its_arrays_do(blobs):
    dataset = TensorDataset(*map(torch.from_numpy, blobs))
    assert_same(classifier(regularized).fit(dataset), classifier(regularized).fit(*blobs), 0)


@pytest.mark.parametrize("weighted", [False, True])
def test_accumulation(fit_both, blobs, weighted):
    weights = np.linspace(1, 3, 300) if weighted else None
    make = functools.partial(classifier, regularized, accumulate_batches=3, batch_size=60)
    assert fit_both(make, *blobs, sample_weight=weights)[2] == 3 * 5 - 3


@pytest.mark.parametrize("optimizer", [schedulefree.AdamWScheduleFree, torch.optim.LBFGS])
def test_other_optimizers(fit_both, blobs, optimizer):
    assert fit_both(lambda: classifier(optimizer=optimizer), *blobs)[2] >= REPLAYED


def test_a_gans_two_steps(monkeypatch, blobs):
    nets = []
    for fewest in (sys.maxsize, 5):
        monkeypatch.setattr(replay, "_FEWEST_STEPS", fewest)
        nets.append(NeuralNetGAN(max_epochs=4, batch_size=60, random_state=0).fit(blobs[0]))
    assert [net.plan_["how"] for net in nets] == ["plain", "replayed"]
    assert_same(*nets, tolerance=0)
    torch.testing.assert_close(*(net.critic_.state_dict() for net in nets), rtol=0, atol=0)


def test_a_few_recurring_shapes(fit_both, blobs):
    X, y = map(torch.from_numpy, blobs)
    sizes = [20, 30, 10] * 5
    batches = [rows.tolist() for rows in torch.arange(300).split(sizes)]
    loader = DataLoader(TensorDataset(X, y), batch_sampler=batches)
    assert fit_both(lambda: classifier(batch_size=128, max_epochs=4), loader)[2] >= 60 - 3 * 5


def sampled(module, hidden):
    posterior = Normal(hidden, F.softplus(hidden) + module.floor)
    return posterior.rsample() + kl_divergence(posterior, Normal(0, 1)) + posterior.log_prob(hidden)


def test_distributions(fit_both, blobs):
    assert (
        fit_both(lambda: classifier(custom(sampled, floor=torch.ones(()))), *blobs)[2] == REPLAYED
    )


def test_a_distribution_still_checks_its_arguments(fit_both, blobs):
    turning = on("on_epoch_end", lambda ctx: module_of(ctx).floor.fill_(-9))
    net = classifier(custom(sampled, floor=torch.ones(())), callbacks=[turning])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="parameter scale"):
        patch.setattr(replay, "_FEWEST_STEPS", 5)
        net.fit(*blobs)


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_networks_for_sequences(fit_both, name):
    _, net, replays = fit_both(lambda: classifier(SEQUENCE_MODELS[name]), *sequences())
    assert replays == REPLAYED, net.plan_


def test_a_replay_that_differs_is_dropped(fit_both, blobs, monkeypatch):
    def faulty_pass(tape):
        tanh = torch.ops.aten.tanh.out
        return passes.replace_kernels(tape, lambda kernel: torch.sin if kernel is tanh else kernel)

    monkeypatch.setattr(passes, "use_python_bindings", faulty_pass)
    assert fit_both(lambda: classifier(custom(lambda m, h: h)), *blobs)[2] == 0


def test_no_replay_around_compiled_code(fit_both, blobs):
    squash = torch.compile(lambda hidden: hidden.sin(), backend="eager")
    assert fit_both(lambda: classifier(custom(lambda m, h: squash(h))), *blobs)[2] == 0


class Counted(nn.Linear):
    calls = 0

    def forward(self, X):
        type(self).calls += self.training
        return super().forward(X) * min(1, self.calls / 10)


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.head, self.read = nn.Linear(5, 3), read

    def forward(self, X):
        return self.head(self.read(X))


def under_weight_norm():
    Counted.calls = 0
    return nn.utils.parametrizations.weight_norm(Counted(5, 3))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "module",
    [
        lambda: Reading(lambda X: X / torch.FloatTensor([X.abs().max()])),
        lambda: Reading(lambda X: X * torch.LongTensor([X[0].argmax()])),
        lambda: Reading(lambda X: torch.cat(X.tensor_split(X[:1].argmax(1), 1)[::-1], 1)),
        under_weight_norm,
    ],
)
def test_values_that_leave_no_operation_are_not_frozen(fit_both, blobs, module):
    assert fit_both(lambda: classifier(module), *blobs)[2] == 0


@pytest.mark.cpu
def test_a_loss_may_follow_the_history(fit_both, blobs):
    class Ramped(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch) + self.n_iter_ * y_pred.square().mean()

    assert fit_both(lambda: Ramped(max_epochs=3, batch_size=16, random_state=0), *blobs)[2] > 0


@pytest.mark.cpu
def test_a_closure_that_nothing_leads_to_runs_at_every_step(fit_both, blobs):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(1) or x, lambda x: x):
        assert fit_both(classifier, *blobs)[2] == 0


def test_a_debugger_that_uses_monitoring_sees_every_step(blobs, monkeypatch):
    if not hasattr(sys, "monitoring"):
        pytest.skip("needs Python 3.12")
    monitoring, tool, steps = sys.monitoring, sys.monitoring.DEBUGGER_ID, []

    class Net(nn.Linear):
        def forward(self, X):
            return super().forward(X)

    def on_call(code, offset):
        steps.append(sys._getframe(1).f_locals["self"].training)

    monkeypatch.setattr(replay, "_FEWEST_STEPS", 5)
    monitoring.use_tool_id(tool, "a debugger")
    try:
        monitoring.register_callback(tool, monitoring.events.PY_START, on_call)
        monitoring.set_local_events(tool, Net.forward.__code__, monitoring.events.PY_START)
        classifier(Net).fit(*blobs)
    finally:
        monitoring.register_callback(tool, monitoring.events.PY_START, None)
        monitoring.free_tool_id(tool)
    assert sum(steps) >= 3 * 5


@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_run_over_several_epochs_notices_the_epoch(blobs, batch_size):
    class Warmed(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch) * (1 if len(self.history_) < 100 else 0)

    def fitted(kind, **params):
        settings = {"optimizer": torch.optim.SGD, "batch_size": batch_size, "random_state": 0}
        return kind(lr=0.01, **settings, **params).fit(*blobs)

    expected = fitted(NeuralNetClassifier, max_epochs=99, callbacks=[Callback()])
    np.testing.assert_array_equal(
        weights(fitted(Warmed, max_epochs=150).module_), weights(expected.module_)
    )
    whole = fitted(NeuralNetClassifier, max_epochs=150)
    by_epoch = fitted(NeuralNetClassifier, max_epochs=150, callbacks=[Callback()])
    assert whole.plan_["how"] == "replayed"
    assert whole.history_[:, "train_loss"] == by_epoch.history_[:, "train_loss"]
