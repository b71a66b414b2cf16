"""`to_module` and `encode`."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from netwrap import NeuralNetClassifier, NeuralNetEnsemble, NeuralNetGAN, pad_sequences
from tests.export import cases
from tests.export.cases import CASES, LABELS, TABLE, TOKENS, assert_same, called


@pytest.mark.parametrize("name", CASES)
def test_the_module_gives_what_the_method_gives(name):
    net, X = CASES[name]()
    for method in cases.methods(net):
        module = net.to_module(method)
        assert not any(layer.training for layer in module.modules())
        for some in (cases.rows(X, [0]), X):
            assert_same(called(module, net.encode(some)), cases.expected(net, some, method))


def test_larger_images_keep_their_shape_or_are_refused_as_by_predict():
    (net, X), larger = CASES["denoiser"](), np.tile(cases.IMAGES, (2, 2))
    assert_same(net.to_module()(net.encode(larger)), net.predict(larger))
    cases.quietly_fitted(net.set_params(scale_target=True), X, X[:, 0])
    with pytest.raises(ValueError, match="scale_target"):
        net.to_module()(net.encode(larger))


def test_an_output_that_is_wider_than_the_targets_is_not_cut_into_rows():
    net, X = cases.regressor(nn.Linear(5, 2), criterion=lambda out, y: out.square().mean())
    with pytest.raises(ValueError, match=r"rows of shape \(2,\)"):
        net.to_module()(net.encode(X))


def test_gradients_are_in_the_units_of_the_target():
    net, X = cases.regressor(nn.Linear(5, 1), y=1e9 + 50 * TABLE[:, 0], scale_target=True)
    inputs = net.encode(X).requires_grad_()
    net.to_module()(inputs).sum().backward()
    slopes = net.module_.weight.detach().cpu() * 50 * TABLE[:, 0].std()
    np.testing.assert_allclose(inputs.grad, slopes.expand(60, 5), rtol=1e-4)


def test_the_module_and_the_net_do_not_touch_each_other():
    net, X = cases.regressor(cases.Squeezed, scale_target=True)
    module, inputs, before = net.to_module(), net.encode(X), net.predict(X)
    net.partial_fit(X, TABLE[:, 1])
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(twin(inputs), before)
    after = net.predict(X)
    module.train().requires_grad_(False)(inputs)
    np.testing.assert_array_equal(net.predict(X), after)
    assert not np.allclose(before, after) and net.module_.linear.weight.requires_grad


def test_encode_casts_as_predict_does_and_copies():
    net, X = CASES["tuple"]()
    user, amounts = net.encode(X)
    assert (user.dtype, amounts.dtype) == (torch.int64, torch.float32)
    np.testing.assert_array_equal(user, TOKENS[:, 0])
    net, X = cases.classifier(X=TABLE.astype(np.float32))
    assert not np.shares_memory(net.encode(X).numpy(), X)


def test_encode_takes_every_kind_of_input_in_order():
    net, _ = cases.classifier(batch_size=16, predict_batch_size=7)
    dataset = TensorDataset(torch.tensor(TABLE), torch.zeros(60))
    for X in (TABLE.tolist(), sp.csr_matrix(TABLE), dataset, DataLoader(dataset, 8, shuffle=True)):
        np.testing.assert_array_equal(net.encode(X), TABLE.astype(np.float32))
    with pytest.raises(ValueError, match="X has 4 features"):
        net.encode(TABLE[:, :4])


def test_encode_pads_all_rows_alike():
    net, X = CASES["attention"]()
    assert torch.equal(net.set_params(batch_size=2).encode(X), pad_sequences(X))
    with pytest.raises(ValueError, match="cannot be joined"):
        net.encode(DataLoader(X, 2, collate_fn=pad_sequences))
    assert net.encode(DataLoader(X, len(X), collate_fn=pad_sequences)).shape == (60, 6)


def test_an_ensemble_on_a_table_refuses_the_inputs_of_one_member():
    ensemble, X = CASES["table ensemble"]()
    module, (numbers, categories) = ensemble.to_module("predict_proba"), ensemble.encode(X)
    assert_same(module(categories=categories, numbers=numbers), ensemble.predict_proba(X))
    with pytest.raises(ValueError, match="2 members"):
        module(*ensemble.estimators_[0].encode(X))


def test_a_tuple_of_one_array_is_one_argument():
    net, X = cases.classifier(nn.Linear(5, 3), X=(TABLE,))
    assert_same(called(net.to_module("predict_proba"), net.encode(X)), net.predict_proba(X))


def test_a_net_that_has_seen_no_rows_must_find_out_what_its_output_is():
    module = nn.Sequential(nn.Linear(5, 3), nn.Softmax(1))
    net = NeuralNetClassifier(module).initialize(y=LABELS)
    with pytest.raises(ValueError, match="Call predict once"):
        net.to_module("predict_proba")
    net.predict(TABLE)
    inputs = net.encode(TABLE)
    assert_same(net.to_module("predict_proba")(inputs), module(inputs).detach().numpy())


def test_a_method_that_the_estimator_lacks_is_refused():
    with pytest.raises(ValueError, match=r"one of \['predict'\].*got 'predict_proba'"):
        cases.regressor()[0].to_module("predict_proba")
    with pytest.raises(ValueError, match="got 'predict_quantiles'"):
        cases.regressor()[0].to_module("predict_quantiles")
    with pytest.raises(ValueError, match="got 'fit'"):
        CASES["ensemble"]()[0].to_module("fit")
    for unfitted in (NeuralNetClassifier(), NeuralNetEnsemble(NeuralNetClassifier())):
        with pytest.raises(NotFittedError):
            unfitted.to_module()
        with pytest.raises(NotFittedError):
            unfitted.encode(TABLE)


def test_an_overridden_method_is_refused_and_can_be_applied_afterwards():
    net, X = cases.fitted(cases.Doubled, TABLE, TABLE[:, 0])
    with pytest.raises(ValueError, match="Doubled's own predict.*overridden_method"):
        net.to_module()
    module = net.set_params(skip_checks=["overridden_method"]).to_module()
    assert_same(2 * module(net.encode(X)), net.predict(X))


class Sharpened(NeuralNetClassifier):
    def predict_proba(self, X):
        squares = super().predict_proba(X) ** 2
        return squares / squares.sum(1, keepdims=True)


def test_only_an_override_on_the_way_to_the_method_counts():
    net, X = cases.fitted(Sharpened, TABLE, LABELS)
    assert_same(net.to_module()(net.encode(X)), cases.expected(net, X, "predict"))
    ensemble, _ = cases.ensemble(Sharpened, TABLE, LABELS)
    with pytest.raises(ValueError, match="Sharpened's own predict_proba"):
        ensemble.to_module()


def test_a_gan_gives_its_generator_in_the_units_of_the_rows():
    gan, _ = cases.fitted(NeuralNetGAN, 100 + TABLE, None, latent_dim=4)
    with pytest.raises(ValueError, match=r"one of \['sample'\]"):
        gan.to_module()
    noise = torch.randn(9, 4, generator=torch.Generator().manual_seed(3))
    assert_same(gan.to_module("sample")(gan.encode(noise)), gan.sample(9, random_state=3))
