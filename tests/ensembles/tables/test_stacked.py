import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from netwrap import TabularMLP, TabularRegressor
from netwrap._ensembles.tables.stacked import StackedMembers
from tests.ensembles.tables.support import QUICK, X_NEW, X, Y


@pytest.mark.cpu
@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=3), st.lists(st.sampled_from([1, 3, 40]), max_size=3))
def test_the_outputs_are_those_of_each_module(is_plain, cardinalities):
    if not is_plain and not cardinalities:
        return
    plain = np.flatnonzero(is_plain).tolist()
    modules = [TabularMLP(len(is_plain), cardinalities, 2, plain_features=plain) for _ in range(3)]
    for parameter in nn.ModuleList(modules).eval().parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    numbers = torch.randn(5, len(is_plain))
    categories = (torch.rand(5, len(cardinalities)) * torch.tensor(cardinalities)).long()
    expected = torch.stack([module(numbers, categories) for module in modules])
    stacked = StackedMembers(modules, numbers, categories)
    assert stacked.is_usable and stacked.is_of(modules)
    torch.testing.assert_close(stacked.outputs(numbers, categories), expected)


@pytest.fixture(scope="module")
def fitted():
    return TabularRegressor(**QUICK).fit(X, Y)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, module: model.estimators_.pop(),
        lambda model, module: nn.init.ones_(module.layers[-1].bias),
        lambda model, module: module.load_state_dict(model.estimators_[1].module_.state_dict()),
        lambda model, module: module.layers.__setitem__(1, nn.Tanh()),
        lambda model, module: module.layers.register_forward_hook(lambda _, x, y: y + 1),
    ],
)
def test_a_changed_member_is_noticed(fitted, change):
    model = copy.deepcopy(fitted)
    before = model.predict(X_NEW[:3])
    change(model, model.estimators_[0].module_)
    after = model.predict(X_NEW[:3])
    np.testing.assert_allclose(after, model.predict(X_NEW)[:3], atol=1e-5)
    assert abs(after - before).max() > 1e-4
