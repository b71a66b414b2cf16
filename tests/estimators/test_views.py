"""Fitted attributes are views of one model."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.utils.data import IterableDataset

from netwrap import Component, History, NeuralNet, NeuralNetClassifier
from netwrap.callbacks import Callback
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_an_unfitted_net_has_none_of_them():
    for name in ("module_", "criterion_", "optimizer_", "history_", "callbacks_", "n_features_in_"):
        assert not hasattr(classifier(), name)
    with pytest.raises(NotFittedError):
        classifier().module_  # noqa: B018


def test_an_assigned_module_is_the_model_everywhere(blobs, tmp_path):
    good, net = classifier().fit(*blobs), classifier(lr=0.0, max_epochs=1).fit(*blobs)
    net.module_ = copy.deepcopy(good.module_)
    net.save(tmp_path / "net.pt")
    for same in (net, classifier().load(tmp_path / "net.pt"), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(same.predict_proba(blobs[0]), good.predict_proba(blobs[0]))
        assert same.evaluate(*blobs) == good.evaluate(*blobs)


def test_an_assigned_criterion_is_the_loss_everywhere(blobs):
    net = classifier(max_epochs=1).fit(*blobs)
    net.criterion_ = nn.CrossEntropyLoss(label_smoothing=0.5)
    expected = net.criterion_(net.forward(blobs[0]), torch.tensor(blobs[1]))
    assert net.evaluate(*blobs)["loss"] == pytest.approx(expected.item())


def test_a_copy_can_take_another_module_without_changing_the_original(blobs):
    net = classifier(stack()).fit(*blobs)
    before, twin = net.predict_proba(blobs[0]), copy.copy(net)
    twin.module_ = stack()
    np.testing.assert_array_equal(net.predict_proba(blobs[0]), before)
    assert not np.allclose(twin.predict_proba(blobs[0]), before)


def test_history_and_features_can_be_set(blobs):
    net = classifier().fit(pd.DataFrame(blobs[0], columns=list("abcde")), blobs[1])
    net.history_ = net.history_[:2]
    del net.feature_names_in_
    assert isinstance(net.history_, History) and not hasattr(net, "feature_names_in_")
    assert net.partial_fit(*blobs).n_iter_ == 3


def test_a_subclass_gets_views_of_its_own_components(blobs):
    class Two(NeuralNetClassifier):
        components = {"aux": Component("aux_optimizer")}

        def __init__(self, aux=None, **kwargs):
            super().__init__(**kwargs)
            self.aux = aux

    assert Two(max_epochs=1).fit(*blobs).aux_ is None
    net = Two(stack(), max_epochs=1).fit(*blobs)
    assert net.aux_optimizer_.param_groups[0]["params"] == list(net.aux_.parameters())


def test_a_fit_that_fails_before_its_first_step_leaves_the_earlier_model(blobs):
    class Refuse(Callback):
        def on_epoch_begin(self, ctx):
            raise OSError("no")

    net = classifier().fit(*blobs)
    module, before = net.module_, weights(net.module_)
    with pytest.raises(OSError):
        net.set_params(callbacks=[Refuse()]).fit(blobs[0][:, :3], blobs[1])
    assert net.module_ is module and net.n_features_in_ == 5 and net.n_iter_ == 8
    np.testing.assert_array_equal(weights(module), before)


def test_an_assigned_module_may_return_probabilities(blobs):
    net = classifier(stack()).fit(*blobs)
    expected = net.predict_proba(blobs[0])
    net.module_ = nn.Sequential(net.module_, nn.Softmax(1))
    np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=1e-6)
    assert net.output_ == "probabilities" and net.partial_fit(*blobs).score(*blobs) > 0.95


def new_head(net):
    net.module_[2] = nn.Linear(16, 3)
    return net.module_[2].weight


def new_parameter(net):
    net.module_[0].weight = nn.Parameter(torch.randn(16, 5))
    return net.module_[0].weight


def new_layer(net):
    return net.module_.append(nn.Linear(3, 3))[-1].weight


def new_module(net):
    net.module_ = stack()
    return net.module_[0].weight


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("via", [lambda net: net, copy.deepcopy], ids=["at once", "copied"])
@pytest.mark.parametrize("change", [new_head, new_parameter, new_layer, new_module])
def test_what_is_put_into_a_fitted_module_trains(blobs, change, via, optimizer):
    groups = [("*bias", {"lr": 0.0})]
    net = classifier(stack(), optimizer=optimizer, param_groups=groups).fit(*blobs)
    new = change(net)
    name = next(name for name, each in net.module_.named_parameters() if each is new)
    before = {key: value.cpu().clone() for key, value in net.module_.state_dict().items()}
    after = via(net).partial_fit(*blobs).module_.state_dict()
    assert not after[name].cpu().equal(before[name])
    assert all(after[key].cpu().equal(before[key]) for key in after if key.endswith("bias"))


def test_the_other_layers_keep_their_optimizer_state(blobs, tmp_path):
    net = classifier(stack(), max_epochs=2).fit(*blobs)
    head = new_head(net)
    net.save(tmp_path / "net.pt")
    state, loaded = net.partial_fit(*blobs).optimizer_.state, classifier(stack())
    assert (state[net.module_[0].weight]["step"], state[head]["step"], len(state)) == (9, 3, 4)
    loaded.load(tmp_path / "net.pt").partial_fit(*blobs)
    np.testing.assert_allclose(weights(loaded.module_), weights(net.module_), atol=1e-6)


def test_a_layer_that_a_callback_puts_in_trains(blobs):
    head = nn.Linear(16, 3)

    class Replace(Callback):
        def on_epoch_begin(self, ctx):
            if ctx.epoch == 2:
                ctx.modules["module"][2] = copy.deepcopy(head)

    net = classifier(stack(), callbacks=[Replace()], max_epochs=2).fit(*blobs)
    assert not net.module_[2].weight.cpu().equal(head.weight)


def test_an_assigned_optimizer_takes_the_steps(blobs):
    net = classifier(stack()).fit(*blobs)
    before = net.module_[0].weight.clone(), net.module_[2].weight.clone()
    net.optimizer_ = torch.optim.SGD(net.module_[2].parameters(), lr=1.0)
    net.partial_fit(*blobs)
    assert net.module_[0].weight.equal(before[0]) and not net.module_[2].weight.equal(before[1])


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 2)

    def forward(self, ids):
        return self.table(ids).sum(1)


@pytest.mark.parametrize("via", [lambda net: net, copy.deepcopy], ids=["at once", "copied"])
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("kind", [NeuralNetClassifier, NeuralNet])
def test_an_assigned_module_gets_whole_numbers_in_its_own_type(kind, dtype, via):
    X, y = np.arange(24).reshape(8, 3).astype(dtype) % 8, np.arange(8) % 2
    net = kind(nn.Linear(3, 2), max_epochs=1, device="cpu").fit(X, y)
    for module, cast in ((Embedded(), torch.long), (nn.Linear(3, 2), torch.float)):
        net.module_ = module
        net = via(net)
        torch.testing.assert_close(net.forward(X), module(torch.tensor(X).to(cast)))
        net.partial_fit(X, y)


def test_a_module_that_has_not_run_is_tried_before_it_is_measured(blobs):
    X, y = blobs
    expected = nn.CrossEntropyLoss()(stack()(torch.tensor(X).float()), torch.tensor(y)).item()
    nets = [classifier(stack(nn.Softmax(1)), classes=[0, 1, 2]).initialize()]
    for first, second in (([], [nn.Softmax(1)]), ([nn.Softmax(1)], [])):
        nets.append(NeuralNet(stack(*first), max_epochs=1).fit(X, y))
        nets[-1].module_ = stack(*second)
    assert [net.evaluate(X, y)["loss"] for net in nets] == pytest.approx([expected] * 3, 1e-5)


class Fixed(nn.Module):
    """Has no parameters, like a quantized layer."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("weight", layer.weight.detach())
        self.register_buffer("bias", layer.bias.detach())

    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("in_place", [False, True])
def test_a_module_that_cannot_train_still_predicts_and_pickles(blobs, in_place):
    net = classifier(stack()).fit(*blobs)
    trained, expected = copy.deepcopy(net.module_), net.predict(blobs[0])
    module = net.module_ if in_place else copy.deepcopy(trained)
    module[0], module[2] = Fixed(module[0]), Fixed(module[2])
    net.module_ = module
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).predict(blobs[0]), expected)
    with pytest.raises(ValueError, match="nothing to train"):
        net.partial_fit(*blobs)
    net.module_ = trained
    assert net.partial_fit(*blobs).score(*blobs) > 0.95


def test_a_module_in_a_compiled_wrapper_is_saved_under_its_own_names(blobs, tmp_path):
    net = classifier(stack()).fit(*blobs)
    expected = weights(net.module_)
    net.module_ = torch.compile(net.module_, backend="eager")
    net.save(tmp_path / "net.pt")
    loaded = classifier(stack()).load(tmp_path / "net.pt")
    np.testing.assert_array_equal(weights(loaded.module_), expected)


@pytest.mark.parametrize("drop", [delattr, lambda net, name: setattr(net, name, None)])
def test_the_training_state_can_be_dropped(blobs, drop, tmp_path):
    net = classifier(stack()).fit(*blobs)
    size, expected = len(pickle.dumps(net)), net.predict_proba(blobs[0])
    for name in ("optimizer_", "callbacks_", "history_"):
        drop(net, name)
    net.save(tmp_path / "net.pt")
    assert len(pickle.dumps(net)) < size and net.optimizer_ is None
    for same in (pickle.loads(pickle.dumps(net)), classifier(stack()).load(tmp_path / "net.pt")):
        np.testing.assert_allclose(same.predict_proba(blobs[0]), expected, atol=1e-6)
        assert same.partial_fit(*blobs).n_iter_ == 1


class OwnState(NeuralNetClassifier):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "connection"}


@pytest.mark.cpu
def test_a_subclass_may_pickle_its_plain_attributes(blobs):
    net = OwnState(max_epochs=1).fit(*blobs)
    net.connection = lambda: None
    for same in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert same.evaluate(*blobs) == net.evaluate(*blobs) and not hasattr(same, "connection")


def test_a_subclass_that_hides_the_parameters_is_told_to_pass_them_on(blobs):
    class Narrow(NeuralNetClassifier):
        def __init__(self, lr=0.1):
            super().__init__(lr=lr)

    class Wide(NeuralNetClassifier):
        def __init__(self, lr=0.1, **kwargs):
            super().__init__(lr=lr, **kwargs)

    with pytest.raises(TypeError, match=r"Narrow.__init__ must take \*\*kwargs"):
        Narrow().fit(*blobs)
    assert Wide(max_epochs=1).fit(*blobs).n_iter_ == 1


@pytest.mark.parametrize("kind", [NeuralNetClassifier, NeuralNet])
def test_trying_a_module_takes_no_rows_from_a_stream(blobs, kind):
    class Once(IterableDataset):
        def __init__(self):
            self.rows = zip(torch.tensor(blobs[0]).float(), torch.tensor(blobs[1]), strict=True)

        def __iter__(self):
            return self.rows

    def net():
        return kind(stack(), batch_size=32).initialize(y=blobs[1])

    np.testing.assert_allclose(net().predict(Once()), net().predict(blobs[0]), atol=1e-5)
    assert net().evaluate(Once()) == pytest.approx(net().evaluate(*blobs))


def test_a_validation_step_of_ones_own_may_be_all_that_can_call_the_module(blobs):
    class Own(NeuralNet):
        def valid_step(self, batch):
            return {"loss": self.module_["inner"](batch.X).mean()}

    loss = Own(nn.ModuleDict({"inner": stack()})).initialize().evaluate(blobs[0])["loss"]
    assert loss == pytest.approx(stack()(torch.tensor(blobs[0]).float()).mean().item(), abs=1e-6)
