"""Packed fits against scikit-learn's own search over the same estimator."""

import pickle
import random

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import model_selection as plain
from sklearn.exceptions import FitFailedWarning
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor, NonFiniteLossError, Rows
from netwrap._packs import eligibility
from netwrap.callbacks import Callback, EarlyStopping, LRScheduler
from netwrap.model_selection import GridSearchCV, cross_validate

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
Y = RNG.permutation(np.arange(70) % 3)
X = 2 * np.eye(3, 6)[Y] + RNG.normal(size=(70, 6))
# 49 rows end in a lone one, and 33 rows take fewer steps than the others.
UNEQUAL = [(np.arange(n), np.arange(55, 70)) for n in (49, 33, 52)]


@pytest.fixture(autouse=True)
def packs_of_two(monkeypatch):
    monkeypatch.setattr(eligibility, "FEWEST_MEMBERS", 2)


def classifier(module=None, estimator=NeuralNetClassifier, **params):
    defaults = {"max_epochs": 3, "batch_size": 16, "precision": "64", "random_state": 0}
    defaults |= {"module__hidden": (7,)} if module is None else {}
    return estimator(module, **{"lr": 0.02, "device": "cpu", **defaults, **params})


def summary(net, X, y):
    """Numbers that differ if anything about the training did."""
    state = [x for each in net.optimizer_.state.values() for x in each.values()]
    tensors = [x.double().flatten() for x in net.module_.state_dict().values()]
    weights = torch.cat(tensors).cpu()
    return {
        "score": net.score(X, y),
        "weights": float(weights @ torch.arange(len(weights)).cos().double()),
        "state": sum(float(x.abs().sum()) for x in state),
        "epochs": net.n_iter_,
        **{name: sum(net.history_[:, name]) for name in ("train_loss", "lr")},
    }


def compare(net, grid, X=X, y=Y, cv=UNEQUAL, atol=1e-6, **params):
    """Assert that both searches agree, and return the packed one."""
    options = {"cv": cv, "scoring": summary, "refit": False, "error_score": "raise"}
    packed = GridSearchCV(net, grid, **options).fit(X, y, **params)
    expected = plain.GridSearchCV(net, grid, **options).fit(X, y, **params).cv_results_
    assert packed.cv_results_.keys() == expected.keys()
    for key in (key for key in expected if key.startswith("split")):
        np.testing.assert_allclose(
            packed.cv_results_[key], expected[key], rtol=atol, atol=atol, err_msg=key
        )
    return packed


def assert_one_pack(search):
    assert {(fit["how"], fit["pack"]) for fit in search.plan_} == {("packed", 0)}, search.plan_


class Residual(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout = dropout
        self.first, self.inner, self.last = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        x = self.norm(self.first(x))
        x = x + F.dropout(self.inner(x).tanh(), self.dropout, self.training)
        return self.last(x), x


def plain_stack():
    frozen = nn.Sequential(nn.Linear(6, 5).requires_grad_(False), nn.ELU(inplace=True), nn.ReLU())
    last = [nn.Linear(5, 4, bias=False), nn.Dropout(0.3), nn.ReLU(), nn.Linear(4, 3), nn.Sigmoid()]
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 6), nn.BatchNorm1d(6), frozen, *last)


def random_searches(test):
    options = st.fixed_dictionaries(
        {"lr": st.lists(st.floats(1e-3, 0.1), min_size=1, max_size=2)},
        optional={
            "optimizer__weight_decay": st.just([0, 0.05]),
            "random_state": st.lists(st.integers(0, 99), min_size=1, max_size=2),
            "clip_grad_norm": st.just([None, 0.3]),
            "max_epochs": st.just([1, 3]),
            "shuffle": st.just([False]),
        },
    )
    return given(
        grid=options,
        sizes=st.lists(st.integers(12, 55), min_size=2, max_size=3),
        batch_size=st.sampled_from([7, 16, 30, None]),
        optimizer=st.sampled_from([SGD, Adam, AdamW]),
        module=st.sampled_from([None, Residual, plain_stack]),
    )(test)


def check_random_search(grid, sizes, batch_size, optimizer, module):
    net = classifier(module, optimizer=optimizer, batch_size=batch_size, max_epochs=2)
    cv = [(np.roll(np.arange(55), n)[:n], np.arange(55, 70)) for n in sizes]
    search = compare(net.set_params(classes=[0, 1, 2]), grid, cv=cv)
    assert all(fit["pack"] == 0 for fit in search.plan_)


@settings(max_examples=12)
@random_searches
def test_random_grids_and_fold_sizes(grid, sizes, batch_size, optimizer, module):
    check_random_search(grid, sizes, batch_size, optimizer, module)


@pytest.mark.slow
@settings(max_examples=100)
@random_searches
def test_many_random_grids_and_fold_sizes(grid, sizes, batch_size, optimizer, module):
    check_random_search(grid, sizes, batch_size, optimizer, module)


@pytest.mark.parametrize(
    "params, grid",
    [
        ({"optimizer": SGD}, {"optimizer__momentum": [0, 0.5, 0.9]}),
        ({"optimizer": SGD, "optimizer__momentum": 0.9}, {"optimizer__nesterov": [False, True]}),
        ({"optimizer": SGD, "optimizer__momentum": 0.9}, {"optimizer__dampening": [0.5]}),
        ({}, {"optimizer__betas": [(0.5, 0.9), (0.9, 0.99)]}),
        ({}, {"optimizer__amsgrad": [False, True]}),
        ({}, {"param_groups": [None, [("*.bias", {"lr": 0.1})]]}),
        ({"optimizer": RMSprop}, {}),
        ({"module__dropout": 0.3, "module__activation": "gelu"}, {"random_state": [0, 1]}),
        ({}, {"class_weight": ["balanced", {0: 3, 1: 1, 2: 0}]}),
        ({"criterion__weight": torch.tensor([1.0, 2, 3])}, {}),
        ({"criterion__label_smoothing": 0.1}, {}),
        ({"criterion__reduction": "sum"}, {}),
        ({"criterion": nn.BCEWithLogitsLoss}, {}),
        ({"criterion": nn.NLLLoss}, {}),
        ({"loader__drop_last": True}, {"max_batches_per_epoch": [None, 1]}),
        ({"valid_split": 0.25, "scoring": "accuracy"}, {}),
    ],
    ids=str,
)
def test_members_differ_and_share_a_pack(params, grid):
    assert_one_pack(compare(classifier(**params), grid))


@pytest.mark.parametrize(
    "scheduler",
    [
        LRScheduler("StepLR", step_size=1, gamma=0.5),
        LRScheduler("OneCycleLR", step_every="step"),
        LRScheduler("CosineAnnealingLR"),
        LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.3),
    ],
    ids=lambda scheduler: scheduler.policy,
)
def test_schedulers(scheduler):
    search = compare(classifier(callbacks=[scheduler]), {"max_epochs": [2, 4]})
    fills_in_length = scheduler.policy in ("OneCycleLR", "CosineAnnealingLR")
    assert search.plan_[0]["how"] == ("packed" if fills_in_length else "shared")


def test_members_stop_at_their_own_epochs_and_shorter_fits_share_the_run():
    net = classifier(Residual, callbacks=[EarlyStopping(patience=1)], module__dropout=0.2)
    search = compare(net, {"lr": [0.01, 0.3], "max_epochs": [9, 3]})
    assert len({search.cv_results_[f"split{i}_test_epochs"][2] for i in range(3)} | {9}) > 2
    assert [fit["how"] for fit in search.plan_[::3]] == ["packed", "shared"] * 2


def test_a_shorter_fit_does_not_inherit_the_error_of_a_longer_one():
    net = classifier(callbacks=[LRScheduler("OneCycleLR", total_steps=3)])
    with pytest.warns(UserWarning), pytest.warns(FitFailedWarning):
        search = GridSearchCV(net, {"max_epochs": [2, 9]}, cv=2).fit(X, Y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [False, True]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.a, self.b, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.b.weight = self.a.weight
        self.squash = lambda x: x.tanh()

    def forward(self, x):
        return self.last(self.b(self.squash(self.a(self.frozen(x))))).softmax(1)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 4, 2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout2d(0.25),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.LazyLinear(3),
    )


def repeated_layer():
    layer = nn.Linear(6, 6, bias=False)
    return nn.Sequential(layer, nn.ReLU(inplace=True), layer, nn.Linear(6, 3))


@pytest.mark.parametrize(
    "module", [Tied, convolutional, repeated_layer, plain_stack, Residual(0.5)]
)
def test_users_modules(module):
    assert_one_pack(compare(classifier(module), {"optimizer__weight_decay": [0.1]}))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(4, 3), nn.Linear(6, 3)

    def forward(self, numbers, ids):
        return {"logits": self.linear(numbers) + self.embedding(ids)}


@pytest.mark.parametrize(
    "net, X, y",
    [
        (classifier(), sp.csr_array(X), np.array(["a", "b", "c"])[Y]),
        (classifier(), X, X[:, :2] > 0),
        (classifier(TwoInputs), Rows({"numbers": X, "ids": np.arange(70) % 4}), Y),
        (classifier(estimator=NeuralNetRegressor), X, 100 * X[:, 0] + 5),
        (classifier(estimator=NeuralNet), X, X),
    ],
    ids=["sparse", "multilabel", "dict", "regression", "autoencoder"],
)
def test_kinds_of_data(net, X, y):
    assert_one_pack(compare(net, {}, X, y))


@pytest.mark.filterwarnings("ignore:The scoring")
def test_sample_weights():
    assert_one_pack(compare(classifier(), {}, sample_weight=np.arange(70) % 5))


def test_a_memory_map_packs_and_a_dataset_does_not(tmp_path):
    np.save(tmp_path / "X.npy", X)  # as joblib hands large arrays to its workers
    assert_one_pack(compare(classifier(), {}, np.load(tmp_path / "X.npy", mmap_mode="r")))
    dataset = Rows(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)))
    assert "dataset" in compare(classifier(), {}, dataset).plan_[0]["why"]


def test_single_precision_agrees_to_rounding():
    assert_one_pack(compare(classifier(precision="32"), {"lr": [0.003, 0.01]}, atol=1e-3))


def test_different_modules_and_losses_get_different_packs():
    grid = {"module__activation": ["relu", "tanh"], "criterion__label_smoothing": [0.0, 0.2]}
    search = compare(classifier(max_epochs=1), grid)
    assert [fit["pack"] for fit in search.plan_] == np.repeat(range(4), 3).tolist()


@pytest.mark.parametrize("module", [None, convolutional])
def test_a_diverging_member_harms_no_other(module):
    net = classifier(module, optimizer=SGD, clip_grad_norm=1e300)
    options = {"cv": 2, "scoring": "neg_log_loss"}
    with pytest.warns(UserWarning), pytest.warns(FitFailedWarning, match="NonFiniteLossError"):
        search = GridSearchCV(net, {"lr": [0.1, 1e300]}, **options).fit(X, Y)
    assert_one_pack(search)
    alone = plain.GridSearchCV(net, {"lr": [0.1]}, **options).fit(X, Y).best_score_
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], [alone, np.nan])
    with pytest.raises(NonFiniteLossError):
        search.set_params(error_score="raise").fit(X, Y)


def test_held_out_rows_do_not_reach_a_member():
    def first_weights(X):
        results = cross_validate(classifier(Residual), X, Y, cv=plain.KFold(3), **options)
        assert results["plan"][0]["how"] == "packed"
        return [net.module_.state_dict() for net in results["estimator"]]

    options = {"return_estimator": True, "return_plan": True}
    before, after = first_weights(X), first_weights(np.where(np.arange(70)[:, None] < 24, 9, X))
    torch.testing.assert_close(before[0], after[0], rtol=0, atol=0)
    assert not torch.equal(before[1]["last.weight"], after[1]["last.weight"])


def test_returned_estimators_own_their_tensors_and_train_on():
    net = classifier(callbacks=[LRScheduler("ExponentialLR", gamma=0.5)], warm_start=True)
    packed, alone = (
        function(net, X, Y, cv=3, return_estimator=True)["estimator"][1]
        for function in (cross_validate, plain.cross_validate)
    )
    assert vars(packed).keys() == vars(alone).keys()
    assert len(pickle.dumps(packed)) < 1.1 * len(pickle.dumps(alone))
    assert not packed.module_.training
    np.testing.assert_allclose(packed.fit(X, Y).predict_proba(X), alone.fit(X, Y).predict_proba(X))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(6, 3), 0
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        return self.linear(self.prepare(x) if self.training else x)

    def prepare(self, x):
        return x


class Counting(Plain):
    def prepare(self, x):
        self.calls += 1
        return x / self.calls


class Replacing(Plain):
    def prepare(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.mean(0)
        return x - self.mean


class Branching(Plain):
    def prepare(self, x):
        return x if x.sum() > 20 else -x


class Noisy(Plain):
    def prepare(self, x):
        return x * torch.poisson(x.abs())


class PythonNoise(Plain):
    def prepare(self, x):
        return x * random.random()


class NumpyNoise(Plain):
    def prepare(self, x):
        return x * np.random.rand()


class ReversingGradients(Plain):
    def forward(self, x):
        output = self.linear(x)
        if output.requires_grad:
            output.register_hook(torch.neg)
        return output


class SeededSetting(Plain):
    def __init__(self):
        super().__init__()
        self.order = torch.randperm(6)

    def prepare(self, x):
        return x[:, self.order]


class Unused(Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


def hooked():
    module = nn.Linear(6, 3)
    module.register_forward_hook(lambda module, args, output: 2 * output)
    return module


class OwnStep(NeuralNetClassifier):
    def train_step(self, batch):
        super().train_step(batch)
        return super().train_step(batch)


class OwnFit(NeuralNetClassifier):
    def fit(self, X, y):
        return super().fit(2 * X, y)


class Rebinding(SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


class StopAtOnce(Callback):
    def on_batch_end(self, ctx, batch, output):
        ctx.stop()


@pytest.mark.parametrize(
    "net, why",
    [
        (classifier(Counting), "changes its attributes"),
        (classifier(Replacing), "replaces a buffer"),
        (classifier(Branching), "data-dependent control flow"),
        (classifier(Noisy), "poisson"),
        (classifier(PythonNoise), "random numbers"),
        (classifier(ReversingGradients), "requires_grad"),
        (classifier(NumpyNoise), "random numbers"),
        (classifier(Unused), "all trainable parameters"),
        (classifier(hooked), "hook"),
        (classifier(estimator=OwnStep), "train_step is overridden"),
        (classifier(estimator=OwnFit), "own fit"),
        (classifier(callbacks=[StopAtOnce()]), "StopAtOnce"),
        (classifier(optimizer=Rebinding), "Rebinding"),
        (classifier(accumulate_batches=2), "accumulate_batches"),
        (classifier(module__hidden=(700, 700), max_epochs=1, batch_size=None), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_packed_runs_one_by_one(net, why):
    search = compare(net.set_params(warm_start=True), {}, cv=UNEQUAL[:2], atol=0)
    assert all(fit["how"] == "one by one" and why in fit["why"] for fit in search.plan_), (
        search.plan_
    )


def test_a_random_state_instance_gives_every_fit_the_same_seed():
    net = classifier(Plain, random_state=np.random.RandomState(0))
    search = compare(net, {"module": [Plain, Counting]})
    assert [fit["how"] for fit in search.plan_[::3]] == ["packed", "one by one"]


class AlwaysDropping(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5))


def test_validation_draws_from_the_members_own_generator():
    net = classifier(AlwaysDropping, valid_split=0.3)
    options = {"cv": UNEQUAL, "scoring": lambda net, X, y: net.history_[-1, "valid_loss"]}
    packed = cross_validate(net, X, Y, return_plan=True, **options)
    assert packed["plan"][0]["how"] == "packed"
    np.testing.assert_allclose(packed["test_score"], plain.cross_val_score(net, X, Y, **options))


def test_an_attribute_that_depends_on_the_seed_is_not_taken_from_another_member():
    search = compare(classifier(SeededSetting), {"random_state": [0, 1]})
    assert [fit["pack"] for fit in search.plan_] == [0, 0, 0, 1, 1, 1]


@pytest.mark.cuda
@pytest.mark.parametrize("module", [None, Residual])
def test_on_a_gpu(module):
    assert_one_pack(compare(classifier(module, device="cuda"), {"clip_grad_norm": [None, 0.5]}))
