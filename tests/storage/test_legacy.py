"""Old names, added parameters and old folder names. test_released.py opens the stored data."""

import importlib
import json
import pickle
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import netwrap
from netwrap._model import parameters
from netwrap._storage import file, legacy
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, LRScheduler
from netwrap.callbacks._identity import fit_keys
from tests.fixtures import defaults, kinds, stored
from tests.fixtures.make_format_1 import (
    FOLDER,
    KINDS,
    SAVED_EPOCHS,
    TOTAL_EPOCHS,
    case,
    optimizers,
    outputs,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_a_first_file_predicts_and_goes_on_as_when_it_was_written(
    kind, tmp_path, weighing_by_batch
):
    (net, data), expected = case(kind, tmp_path), np.load(FOLDER / f"{kind}.npz")
    assert net.load(FOLDER / f"{kind}.pt").n_iter_ == SAVED_EPOCHS
    np.testing.assert_allclose(outputs(net, data), expected["saved"], rtol=1e-4, atol=1e-5)
    net.set_params(skip_checks=["gan_monitor"])  # the stored GAN's Checkpoint monitors its loss
    net.set_params(warm_start=True, max_epochs=TOTAL_EPOCHS - SAVED_EPOCHS).fit(*data)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers(net)]
    np.testing.assert_allclose(rates, expected["rates"])
    if kind != "gan":  # its noise may differ between versions of torch
        np.testing.assert_allclose(outputs(net, data), expected["continued"], rtol=1e-3, atol=1e-4)


same_bytecode = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the folders' names hash bytecode"
)
X = np.arange(8.0).reshape(4, 2)


class Keys(Callback):
    run_stage = "report"

    def on_train_begin(self, ctx):
        self.keys = fit_keys(ctx)


def keys_of(kind=netwrap.NeuralNetRegressor, callbacks=(), X=X, **params):
    net = kind(max_epochs=1, random_state=0, callbacks=[*callbacks, Keys()], **params)
    return net.fit(X, np.arange(4.0)).callbacks_["Keys"].keys


@pytest.mark.parametrize("old", legacy.MOVED)
def test_each_moved_name_is_found(old):
    module, _, name = f"netwrap.{old}".rpartition(".")
    found = getattr(importlib.import_module(module), name)
    if legacy.MOVED[old] is not legacy.RECORD:
        assert f"{found.__module__}.{found.__name__}" == f"netwrap.{legacy.MOVED[old]}"
    elif isinstance(found, type):  # it may be a class of today, which must take any attributes
        assert not hasattr(found, "__setstate__") and hasattr(object.__new__(found), "__dict__")


def test_no_name_in_a_real_module_is_replaced(monkeypatch):
    real = types.ModuleType("netwrap._training.model")
    real.Model = dict
    monkeypatch.setitem(sys.modules, real.__name__, real)
    legacy.serve_old_names()
    assert real.Model is dict and real.Progress.__name__ == "Progress"
    assert not hasattr(real, "Other")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("netwrap._never_there")


@same_bytecode
def test_a_subclass_finds_the_checkpoint_folder_of_format_1(tmp_path):
    class Mine(netwrap.NeuralNetRegressor):
        pass

    callbacks = [Checkpoint(tmp_path), Keys()]
    net = Mine(max_epochs=1, random_state=0, callbacks=callbacks).fit(X, X[:, 0])
    assert net.callbacks_["Keys"].keys[-1] == "d70c12b309b678b8"  # as the release named it


def test_an_instance_of_the_table_module_finds_the_folder_of_format_2():
    module = netwrap.TabularMLP(1, [5], 1, hidden=(2,))
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.fill_(0.5)
    rows = {"numbers": np.ones((4, 1), "float32"), "categories": np.arange(4)[:, None]}
    assert keys_of(module=module, X=rows)[1] == "406b0958a69865aa-4790d183970b"


@same_bytecode
def test_a_checkpoint_of_format_2_is_still_compared_with_what_the_code_computes(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stored.FOLDER / "format_2" / "kinds" / "checkpoints", "checkpoints")
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: x.tanh())
    with pytest.warns(netwrap.NetwrapWarning, match="no longer computes"):
        net = kinds.case("regressor", with_checkpoint=True).fit()
    assert net.callbacks_["Checkpoint"].resumed_from_ is None


def test_arguments_and_earlier_state_of_callbacks_are_in_a_folders_name():
    def schedule(gamma):
        return LRScheduler("StepLR", step_size=1, gamma=gamma)

    class Mine(Callback):
        def __init__(self, first, second):
            self._first, self._second = first, second

    net = netwrap.NeuralNetRegressor(max_epochs=1, callbacks=[schedule(0.5)]).fit(X, X[:, 0])
    used = net.callbacks_["LRScheduler"]
    callbacks = (schedule(0.5), schedule(0.9), used, Mine(None, 1), Mine(1, None))
    assert len({keys_of(callbacks=[each])[0] for each in callbacks}) == len(callbacks)


@pytest.fixture
def add_parameter(monkeypatch):
    """Give the regressor and `EarlyStopping` a parameter `toy`, as a later release might."""
    stock_defaults = legacy.stock_defaults

    def add(default):
        monkeypatch.setattr(
            legacy, "stock_defaults", lambda x: {**stock_defaults(x), "toy": default}
        )
        monkeypatch.setattr(parameters, "stock_defaults", legacy.stock_defaults)

    return add


def keys_with_toy(monkeypatch, value):
    params = netwrap.callbacks.Context.params.fget
    with monkeypatch.context() as patch:
        with_toy = property(lambda ctx: {**params(ctx), "toy": value})
        patch.setattr(netwrap.callbacks.Context, "params", with_toy)
        return keys_of()


def test_an_added_parameter_needs_no_migration(add_parameter, monkeypatch):
    content, before = pickle.dumps(netwrap.NeuralNetRegressor(max_epochs=1)), keys_of()
    ensemble = pickle.dumps(netwrap.TabularRegressor())
    add_parameter(1)
    assert pickle.loads(content).toy == pickle.loads(ensemble).toy == 1
    assert keys_with_toy(monkeypatch, 1) == before
    assert set(keys_with_toy(monkeypatch, 2)).isdisjoint(before)


def test_a_callback_that_gains_a_parameter_keeps_its_folder(add_parameter):
    def keys(**attributes):
        callback = EarlyStopping("train_loss")
        vars(callback).update(attributes)
        return keys_of(callbacks=[callback])

    before = keys()
    add_parameter(1)
    assert keys(toy=1) == before and set(keys(toy=2)).isdisjoint(before)


def test_old_data_keeps_its_meaning_when_a_default_changes(add_parameter, monkeypatch):
    content, before = pickle.dumps(netwrap.NeuralNetRegressor(max_epochs=1)), keys_of()
    add_parameter(2)
    monkeypatch.setattr(legacy, "FIRST_DEFAULTS", [("NeuralNet*", "toy", 1)])
    assert pickle.loads(content).toy == 1
    assert keys_with_toy(monkeypatch, 1) == before
    assert set(keys_with_toy(monkeypatch, 2)).isdisjoint(before)


def test_an_old_file_gets_the_first_default(monkeypatch):
    monkeypatch.setattr(legacy, "FIRST_DEFAULTS", [("NeuralNetRegressor", "skip_checks", "all")])
    assert netwrap.load(stored.FOLDER / "format_2" / "kinds" / "regressor.pt").skip_checks == "all"


def test_no_default_has_changed_unnoticed():
    now = defaults.first_defaults()
    for path in stored.FOLDER.glob("*/defaults.json"):
        changed = [key for key, then in json.loads(path.read_text()).items() if now[key] != then]
        assert changed == [], "Keep the earlier defaults of these in legacy.FIRST_DEFAULTS."


def test_the_steps_lead_to_the_current_format():
    state = file.read(stored.FOLDER / "format_1" / "stored" / "regressor.pt")
    assert state["netwrap_format"] == file.FORMAT_VERSION


def test_an_old_pickle_with_a_scheduler_inside_another_gets_its_state():
    schedule = LRScheduler("StepLR", step_size=1)
    # From another device, the pickled state would be a copy of the net's.
    net = netwrap.NeuralNetRegressor(max_epochs=1, callbacks=[schedule], device="cpu")
    state = net.fit(X, X[:, 0]).__reduce_ex__(4)[2]
    inner = lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 7)
    callback = net.callbacks_["LRScheduler"]
    callback.state_dict()["scheduler"]["after"] = inner
    state["_stored"]["netwrap_format"] = 2
    legacy.upgrade_pickle(type(net), state)
    assert callback.state_dict()["scheduler"]["after"] == inner.state_dict()
