import copy
import datetime
import os
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from torch import nn

from netwrap import NeuralNet, NeuralNetRegressor
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, LRScheduler, WeightAveraging
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Keeper(Callback):
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize("route", ["save", "pickle", "joblib", "deepcopy"])
def test_a_fitted_net_survives_and_goes_on_training(blobs, path, route):
    callbacks = [
        LRScheduler("StepLR", step_size=3),
        EarlyStopping(restore_best=False),
        WeightAveraging(),
        Checkpoint(path.parent, monitor="valid_loss"),
    ]
    net = classifier(callbacks=callbacks, module__dropout=0.2, max_epochs=4, scoring="accuracy")
    whole = clone(net).fit(*blobs)
    net.set_params(max_epochs=2, warm_start=True).fit(*blobs)
    if route == "save":
        net.save(path)
        twin = clone(net).load(path)
    elif route == "joblib":
        twin = joblib.load(joblib.dump(net, path)[0])
    else:
        twin = copy.deepcopy(net) if route == "deepcopy" else pickle.loads(pickle.dumps(net))
    before = net.predict_proba(blobs[0])
    assert twin.history_ == net.history_
    assert np.array_equal(twin.predict_proba(blobs[0]), before)
    assert np.array_equal(weights(twin.fit(*blobs).module_), weights(whole.module_))
    assert np.array_equal(net.predict_proba(blobs[0]), before)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "sí", "yes"]),
        np.array(["a", "b", "c"], object),
        np.array([-1, 1, 7], np.int8),
        np.array([True, False, True]),
        np.array([1.0, 2.0, 3.0]),
        np.eye(3, dtype=int),
    ],
)
def test_labels_and_feature_names(blobs, path, labels):
    frame = pd.DataFrame(blobs[0], columns=list("abcde"))
    net = classifier(max_epochs=1).fit(frame, labels[blobs[1]])
    net.save(path)
    loaded = classifier().load(path)
    np.testing.assert_array_equal(loaded.classes_, net.classes_, strict=True)
    np.testing.assert_array_equal(loaded.predict(frame), net.predict(frame), strict=True)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[list("edcba")])


@pytest.mark.parametrize("shape", [(300,), (300, 1)])
def test_a_regressor_keeps_its_units_and_shape(blobs, path, shape):
    net = NeuralNetRegressor(max_epochs=1).fit(blobs[0], (1e4 + 50 * blobs[1]).reshape(shape))
    net.save(str(path))
    predicted = NeuralNetRegressor().load(str(path)).predict(blobs[0])
    np.testing.assert_array_equal(predicted, net.predict(blobs[0]), strict=True)


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def parametrized():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))


@pytest.mark.parametrize(
    "params",
    [
        {"module": lazy},
        {"module": parametrized},
        {"module": stack, "optimizer": torch.optim.LBFGS, "optimizer__max_iter": 2},
        {"module": stack, "optimizer": torch.optim.SGD, "optimizer__momentum": np.float32(0.5)},
        {"module": stack, "lr": np.float64(0.01), "param_groups": [("*.bias", {"lr": 0.1})]},
        {"module": stack, "precision": "64"},
        {"module": stack, "criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))},
    ],
)
def test_components_of_all_sorts_go_on_exactly(blobs, path, params):
    net = NeuralNet(**{"criterion": nn.CrossEntropyLoss, "max_epochs": 1, "lr": 0.01} | params)
    net.fit(*blobs).save(path)
    loaded = clone(net).load(path)
    for each in (net, loaded):
        each.partial_fit(*blobs)
    assert np.array_equal(weights(loaded.module_), weights(net.module_))


def test_lbfgs_goes_on_after_a_pickle(blobs):
    net = classifier(optimizer=torch.optim.LBFGS, optimizer__max_iter=2, max_epochs=1).fit(*blobs)
    twin = pickle.loads(pickle.dumps(net)).partial_fit(*blobs)
    assert np.array_equal(weights(twin.module_), weights(net.partial_fit(*blobs).module_))


def test_a_callback_s_state_comes_back(blobs, path):
    records = np.array([(1, 2.5)], [("count", "i4"), ("mean", "f8")])
    value = {1: [np.float32(0.5), np.datetime64("2020-01-01")], "records": records, "text": b"x"}
    classifier(callbacks=[Keeper(value)], max_epochs=1).fit(*blobs).save(path)
    found = classifier(callbacks=[Keeper()]).load(path).callbacks_["Keeper"].value
    assert found == value and found["records"]["mean"] == 2.5


def test_state_that_could_not_be_loaded_is_refused_and_the_old_file_stays(blobs, path):
    net = classifier(callbacks=[Keeper(1)], max_epochs=1).fit(*blobs)
    net.save(path)
    net.callbacks_["Keeper"].value = datetime.date(2020, 1, 1)
    with pytest.raises(TypeError, match="datetime.date"):
        net.save(path)
    assert os.listdir(path.parent) == ["net.pt"]
    assert clone(net).load(path).callbacks_["Keeper"].value == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (classifier(module__hidden=(8,)), "size mismatch"),
        (classifier(module__hidden=(16, 16)), "layers"),
        (classifier(module__activation=nn.Tanh), "Tanh"),
        (classifier(precision="64"), "set precision"),
        (classifier(optimizer=torch.optim.SGD), "Adam.*SGD"),
        (classifier(param_groups=[("*.bias", {"lr": 0.1})]), "param_groups"),
        (NeuralNetRegressor(module__hidden=(16,)), "NeuralNetRegressor"),
    ],
)
def test_another_architecture_is_refused_and_changes_nothing(blobs, path, other, message):
    classifier(max_epochs=1).fit(*blobs).save(path)
    other = clone(other).set_params(max_epochs=1).fit(*blobs)
    before = weights(other.module_)
    with pytest.raises(ValueError, match=f"(?s)another architecture.*{message}"):
        other.load(path)
    assert np.array_equal(weights(other.module_), before)


def test_groups_of_other_parameters_are_refused(blobs, path):
    classifier(stack(), max_epochs=1, param_groups=[("0.*", {"lr": 0.1})]).fit(*blobs).save(path)
    with pytest.raises(ValueError, match="param_groups"):
        classifier(stack(), param_groups=[("2.*", {"lr": 0.1})]).load(path)


def test_loading_leaves_the_module_passed_and_the_generator_alone(blobs, path):
    module = stack()
    classifier(module, max_epochs=1).fit(*blobs).save(path)
    before, generator = weights(module), torch.get_rng_state()
    classifier(module).load(path)
    assert np.array_equal(weights(module), before) and torch.get_rng_state().equal(generator)


def test_the_loading_estimator_s_own_settings_take_over(blobs, path):
    net = classifier(max_epochs=1).fit(*blobs)
    net.save(path)
    assert classifier(lr=0.5).load(path).partial_fit(*blobs).history_[:, "lr"] == [0.03, 0.5]
    assert classifier(lr=None).load(path).partial_fit(*blobs).history_[:, "lr"] == [0.03, 0.03]


@pytest.mark.cuda
def test_a_gpu_fit_loads_and_unpickles_on_the_cpu(blobs, path):
    callbacks = [WeightAveraging(), LRScheduler("StepLR", step_size=1)]
    net = classifier(device="cuda", callbacks=callbacks).fit(*blobs)
    net.save(path)
    assert b"cuda:0" not in pickle.dumps(net)
    loaded = classifier(device="cpu", callbacks=callbacks).load(path)
    np.testing.assert_allclose(
        loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]), atol=1e-5
    )


def test_an_option_of_a_group_that_is_set_otherwise_takes_over(blobs, path):
    def net(rate):
        return classifier(param_groups=[("*.bias", {"lr": rate})], max_epochs=1)

    net(0.1).fit(*blobs).save(path)
    groups = net(0.5).load(path).optimizer_.param_groups
    assert sorted(group["lr"] for group in groups) == [0.03, 0.5]
