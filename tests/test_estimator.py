"""Parameters, seeds, continued fits, validation, hooks and subclassing."""

import copy
import functools
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV, PredefinedSplit, TimeSeriesSplit, cross_val_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from netwrap import Component, Infer, NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback
from tests.support import Spy, classifier, seen, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("kind", [NeuralNetClassifier, NeuralNetRegressor])
def test_shared_parameters_have_the_same_defaults(kind):
    own, base = (inspect.signature(each).parameters for each in (kind, NeuralNet))
    shared = own.keys() & base.keys()
    assert len(shared) >= 25 and all(own[name].default == base[name].default for name in shared)


def test_nothing_the_user_passed_is_changed():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 30)), rng.integers(2, size=100)
    module, spy = stack(in_features=30, out_features=2), Spy()
    before = weights(module)
    net = classifier(module, callbacks=[spy], max_epochs=60).fit(X, y)
    assert net.score(X, y) > 0.95 and cross_val_score(net, X, y).mean() < 0.65
    assert (weights(module) == before).all() and module.training and not spy.batches


def test_set_params_only_stores(blobs):
    net = classifier().fit(*blobs)
    expected = net.predict_proba(blobs[0])
    net.set_params(module__hidden=(16,), module__lambda_=1, nonsense=2, precision="64")
    np.testing.assert_array_equal(net.predict_proba(blobs[0]), expected)
    assert clone(net).get_params() == net.get_params()
    with pytest.raises(NotFittedError):
        clone(net).predict(blobs[0])


def test_an_assigned_prefixed_attribute_counts(blobs):
    net = classifier()
    net.module__hidden = (7,)
    assert clone(net).fit(*blobs).module_[0].out_features == 7


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_epoch": 3}, "Did you mean 'max_epochs'"),
        ({"modul__hidden": 3}, "Did you mean 'module__hidden'"),
        ({"module__hiden": 3}, "Did you mean 'module__hidden'"),
        ({"optimizer__weightdecay": 3}, "Did you mean 'optimizer__weight_decay'"),
        ({"loader__num_worker": 3}, "Did you mean 'loader__num_workers'"),
        ({"train_split": None}, "Use 'valid_split'"),
        ({"iterator_train__shuffle": True}, "Use 'shuffle'"),
        ({"iterator_train__num_workers": 1}, "Use 'loader__num_workers'"),
        ({"callbacks": [Spy()], "callbacks__Spi__x": 1}, "Did you mean 'Spy'"),
        ({"callbacks": [Spy()], "callbacks__Spy__x": 1}, "callbacks__Spy__x"),
        ({"module": stack()}, "module is an instance"),
        ({"optimizer__lr": 0.1}, "Both lr"),
        ({"optimizer": "adam"}, "must be a class"),
        ({"max_epochs": -1}, "max_epochs must be a positive integer"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"precision": "8"}, "precision must be"),
        ({"valid_split": 5}, "valid_split must be"),
        ({"device": "xla"}, "not available"),
        ({"param_groups": [("*.bais", {})]}, "matches no parameter.*0.bias"),
        ({"param_groups": [("*.bias", {"decay": 0})]}, "sets 'decay'"),
        ({"scoring": "accuracy", "valid_split": None}, "needs validation data"),
        ({"loader__drop_last": True, "batch_size": 999}, "no batch to train on"),
    ],
)
def test_wrong_parameters_are_refused_in_fit(params, message, blobs):
    net = classifier(**params)
    with pytest.raises(ValueError, match=message):
        net.fit(*blobs)
    assert not hasattr(net, "module_") and not hasattr(net, "n_features_in_")


def test_searching_lr_beside_optimizer_lr_is_an_error(blobs):
    with pytest.raises(ValueError, match="Both lr"):
        GridSearchCV(NeuralNetClassifier(optimizer__lr=0.1), {"lr": [0.1, 0.2]}).fit(*blobs)


def test_sizes_come_from_the_data(blobs):
    def factory(n_inputs, n_classes):
        return nn.Linear(n_inputs, n_classes)

    for net in (
        classifier(nn.Linear),
        classifier(functools.partial(nn.Linear, bias=False)),
        classifier(nn.LazyLinear),
        classifier(
            factory, module__n_inputs=Infer.IN_FEATURES, module__n_classes=Infer.OUT_FEATURES
        ),
    ):
        assert net.fit(*blobs).module_.weight.shape == (3, 5)
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    assert cross_val_score(classifier(lazy), *blobs, cv=2, error_score="raise").min() > 0.95
    assert (
        classifier(nn.Linear, module__out_features=1)
        .fit(blobs[0], blobs[1] > 0)
        .module_.out_features
        == 1
    )


def test_initialize_wraps_a_trained_module(blobs):
    trained = classifier(stack(nn.Softmax(1))).fit(*blobs)
    expected = trained.predict_proba(blobs[0])
    for net in (
        classifier(trained.module_).initialize(*blobs),
        classifier(trained.module_, classes=[0, 1, 2]).initialize(),
    ):
        np.testing.assert_array_equal(net.predict_proba(blobs[0]), expected)
        assert net.n_iter_ == 0


@pytest.mark.parametrize(("n_rows", "epochs"), [(100, 200), (300, 67), (1500, 20)])
def test_auto_epochs(n_rows, epochs):
    X = np.arange(n_rows)[:, None] % 2
    assert classifier(max_epochs="auto").fit(X, X[:, 0]).n_iter_ == epochs


def noisy(**params):
    return classifier(module__dropout=0.3, scoring="accuracy", batch_size=64, **params)


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_one_seed_fixes_all_and_leaves_the_global_generators(blobs):
    def seed_all():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    seed_all()
    expected = draws()
    seed_all()
    first = noisy().fit(*blobs)
    assert draws() == expected
    assert (weights(noisy().fit(*blobs).module_) == weights(first.module_)).all()
    assert (weights(noisy(random_state=1).fit(*blobs).module_) != weights(first.module_)).all()


def test_without_a_seed_torch_manual_seed_rules(blobs):
    def fitted():
        return weights(noisy(random_state=None).fit(*blobs).module_)

    torch.manual_seed(3)
    first, second = fitted(), fitted()
    torch.manual_seed(3)
    assert (fitted() == first).all() and (first != second).all()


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
    net.set_params(module__hidden=(16,)).module_ = copy.deepcopy(net.module_)
    with pytest.raises(ValueError, match="module_ changed"):
        net.fit(*blobs)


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


def test_validation_is_one_forward_pass_for_all_scorers(blobs):
    class Counting(nn.Linear):
        rows = 0

        def forward(self, X):
            self.rows += 0 if torch.is_grad_enabled() else len(X)
            return super().forward(X)

    X, y = blobs
    weight = np.arange(100) % 3
    scoring = {
        "hits": "accuracy",
        "log": "neg_log_loss",
        "other": lambda net, *_, **__: net.score(X[:7], y[:7]),
    }
    net = classifier(Counting, scoring=scoring, max_epochs=2, lr=0.2)
    row = net.fit(
        X[:200], y[:200], X_val=X[200:], y_val=y[200:], sample_weight_val=weight
    ).history_[-1]
    assert net.module_.rows == 2 * (100 + 7) and "predict" not in vars(net)
    assert row["valid_hits"] == accuracy_score(y[200:], net.predict(X[200:]), sample_weight=weight)
    expected = log_loss(y[200:], net.predict_proba(X[200:]), sample_weight=weight)
    assert row["valid_loss"] == pytest.approx(expected, rel=1e-5) == -row["valid_log"]
    assert row["valid_other"] == net.score(X[:7], y[:7])
    assert net.evaluate(X[200:], y[200:], weight)["hits"] == row["valid_hits"]


def test_scores_on_a_dataset_ignore_class_weights(blobs):
    dataset = TensorDataset(*map(torch.tensor, blobs))
    net = classifier(class_weight={0: 0, 1: 1, 2: 3}).fit(dataset)
    assert net.score(dataset) == net.score(*blobs) < 0.7


def test_rows_are_held_out_only_when_needed_and_as_asked(blobs):
    X, y = blobs
    X[:, 4] = np.arange(300)

    def trained_on(groups=None, **params):
        net = classifier(callbacks=[Spy()], max_epochs=1, **params).fit(X, y, groups=groups)
        return np.sort(torch.cat([batch.X[:, 4] for batch in seen(net)]).int().numpy())

    assert len(trained_on()) == 300
    assert np.bincount(y[trained_on(scoring="accuracy")]).tolist() == [80, 80, 80]
    assert len(trained_on(valid_split=0.5)) == 150
    assert trained_on(valid_split=PredefinedSplit([-1] * 9 + [0] * 291)).tolist() == list(range(9))
    by_group = np.bincount(trained_on(np.arange(300) // 10, valid_split=0.2) // 10)
    assert set(by_group) <= {0, 10} and by_group.sum() == 240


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
    expected = """train_begin epoch_begin batch_begin forward_end batch_end batch_begin forward_end
        grad_computed step_end batch_end valid_end epoch_end train_end"""
    assert net.callbacks_["Log"].calls == [f"on_{name}" for name in expected.split()]


def test_validation_within_an_epoch_and_forward_leave_dropout_on(blobs):
    class Check(Callback):
        def on_batch_begin(self, ctx, batch):
            assert torch.equal(ctx.forward(blobs[0]), ctx.forward(blobs[0]))
            assert all(part.training for part in ctx.modules["module"].modules())

    net = noisy(validate_every_steps=3, callbacks=[Check()], max_epochs=3).fit(*blobs)
    steps = [[each["step"] for each in row] for row in net.history_[:, "validations"]]
    assert steps == [[3], [6], [9, 12]]
    assert (weights(net.module_) == weights(noisy(max_epochs=3).fit(*blobs).module_)).all()


class Student(NeuralNetClassifier):
    components = {"teacher": Component(optimizer=None)}

    def __init__(self, teacher=None, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher

    def get_loss(self, y_pred, batch):
        imitation = F.mse_loss(y_pred, self.teacher_(batch.X))
        return {"loss": imitation, "hard": super().get_loss(y_pred, batch)}


def test_a_subclass_with_a_declared_component(blobs):
    X, y = blobs
    teacher = classifier(module__dropout=0.1).fit(X, y).module_
    net = clone(Student(teacher, lr=0.03, max_epochs=15, valid_split=0.1, module__hidden=(8,)))
    net.fit(X, np.roll(y, 1))
    assert net.score(X, y) > 0.95 and net.module_[0].out_features == 8
    assert (weights(net.teacher_) == weights(teacher)).all() and not net.teacher_.training
    assert {"train_hard", "valid_hard"} <= net.history_[-1].keys()
    built = Student(nn.Linear, teacher__bias=False, max_epochs=1).fit(X, y).teacher_
    assert built.weight.shape == (3, 5) and built.bias is None


def test_an_overridden_epoch_keeps_accumulation(blobs):
    class OwnEpoch(NeuralNetClassifier):
        def train_epoch(self, batches):
            return {"loss": max(self.train_step(batch)["loss"] for batch in batches)}

    params = classifier(accumulate_batches=2, batch_size=64).get_params()
    own, stock = (kind(**params).fit(*blobs) for kind in (OwnEpoch, NeuralNetClassifier))
    assert (weights(own.module_) == weights(stock.module_)).all()
    assert own.history_[0, "train_loss"] > stock.history_[0, "train_loss"]


def test_a_module_that_a_factory_or_a_class_reaches_for_is_not_changed(blobs):
    backbone = stack()

    class Headed(nn.Sequential):
        def __init__(self):
            super().__init__(backbone, nn.Linear(3, 3))

    before = weights(backbone)
    for module in (
        lambda: nn.Sequential(backbone),
        functools.partial(nn.Sequential, backbone),
        Headed,
    ):
        assert classifier(module).fit(*blobs).score(*blobs) > 0.95
        assert (weights(backbone) == before).all()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_instances_that_deepcopy_gets_wrong(blobs):
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = stack(), nn.Linear(3, 3)
            self.body = lambda X: self.layers(X)

        def forward(self, X):
            return self.head(self.body(X))

    for module in (Closing(), torch.jit.script(stack()), nn.utils.weight_norm(nn.Linear(5, 3))):
        net = clone(classifier(module)).fit(*blobs)
        pairs = zip(net.module_.parameters(), module.parameters(), strict=True)
        assert all(old.grad is None and not torch.equal(new, old) for new, old in pairs)


def test_a_time_series_splitter_uses_all_rows(blobs):
    net = classifier(valid_split=TimeSeriesSplit(5), callbacks=[Spy()], max_epochs=1).fit(*blobs)
    assert sum(batch.n_rows for batch in seen(net)) == 250
