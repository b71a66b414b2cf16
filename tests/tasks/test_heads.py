import collections
import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import model_selection
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, Rows
from netwrap.callbacks import EarlyStopping
from netwrap.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from tests.support import weights
from tests.tasks.test_positions import Items

CRITERIA = {"kind": nn.CrossEntropyLoss, "price": nn.MSELoss}
Pair = collections.namedtuple("Pair", CRITERIA)


class Shop(nn.Module):
    def __init__(self, in_features=5, out_features=None, last=torch.clone, pack=dict):
        super().__init__()
        sizes = out_features or {"kind": 3, "price": 1}
        self.trunk, self.last, self.pack = nn.Linear(in_features, 16), last, pack
        self.kind, self.price = nn.Linear(16, sizes["kind"]), nn.Linear(16, sizes["price"])

    def forward(self, X):
        hidden = F.relu(self.trunk(X))
        return self.pack(kind=self.last(self.kind(hidden)), price=self.price(hidden))


@pytest.fixture
def data(blobs):
    return blobs[0], {"kind": blobs[1], "price": blobs[0][:, 3] * 2.0}


def net(module=Shop, **params):
    return NeuralNet(
        module, **{"criterion": CRITERIA, "max_epochs": 3, "lr": 0.03, "random_state": 0} | params
    )


def softmax(logits):
    return logits.softmax(1)


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"pack": Pair}, {"last": softmax}])
@pytest.mark.parametrize("form", [dict, Rows, pd.DataFrame, "records", "dataset"])
def test_it_equals_a_plain_loop(data, form, options):
    (X, y), module, weight = data, Shop(**options), np.arange(300) % 4 + 0.5
    reference = copy.deepcopy(module)
    reference.last, reference.pack = torch.clone, dict
    optimizer, shares = (
        torch.optim.Adam(reference.parameters(), 0.03),
        torch.tensor(weight / weight.sum()),
    )
    for _ in range(3):
        optimizer.zero_grad()
        output = reference(torch.tensor(X))
        kind = (
            shares
            @ F.cross_entropy(output["kind"], torch.tensor(y["kind"]), reduction="none").double()
        )
        price = shares @ (output["price"][:, 0] - torch.tensor(y["price"])).square().double()
        (kind + 0.25 * price).backward()
        optimizer.step()
    fitted = net(module, loss_weights={"price": 0.25}, batch_size=None)
    if form == "dataset":
        fitted.fit(Items((x, {k: y[k][i] for k in y}, weight[i]) for i, x in enumerate(X)))
    else:
        fitted.fit(X, pd.DataFrame(y).to_records(False) if form == "records" else form(y), weight)
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)
    found = [fitted.history_[-1, f"train_{name}loss"] for name in ("", "kind_", "price_")]
    assert found == pytest.approx([x.item() for x in (kind + 0.25 * price, kind, price)], 1e-3)


def test_each_head_has_its_own_mean_where_labels_are_ignored(data):
    X, y = data
    y = {**y, "kind": np.where(np.arange(300) < 170, -100, y["kind"])}
    fitted = net(loss_weights={"kind": 2}).fit(X, y)
    output = fitted.forward(X)
    kind = F.cross_entropy(output["kind"], torch.tensor(y["kind"])).item()
    price = F.mse_loss(output["price"][:, 0], torch.tensor(y["price"])).item()
    expected = {"loss": 2 * kind + price, "kind_loss": kind, "price_loss": price}
    assert fitted.set_params(predict_batch_size=50).evaluate(X, y) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.BCEWithLogitsLoss])
def test_whole_numbers_are_classes_only_for_a_loss_of_classes(data, criterion):
    X, y = data[0], {**data[1], "price": (data[0][:, 0] > 1).astype(int)}
    assert net(criterion={**CRITERIA, "price": criterion}).fit(X, y).predict(X)["price"].shape == (
        300,
        1,
    )


def test_settings_monitors_files_and_pickles(data, path):
    params = {"criterion__kind__weight": torch.tensor([1.0, 2, 3]), "module__last": softmax}
    fitted = net(**params, callbacks=[EarlyStopping("valid_price_loss")]).fit(*data)
    assert fitted.criterion_["kind"].weight.tolist() == [1, 2, 3]
    fitted.save(path)
    for twin in (net(**params).load(path), pickle.loads(pickle.dumps(fitted))):
        assert twin.evaluate(*data) == pytest.approx(fitted.evaluate(*data))
        assert twin.predict(data[0])["kind"].shape == (300, 3)
    row = fitted.set_params(loss_weights={"kind": 0}).partial_fit(*data).history_[-1]
    assert row["train_loss"] == pytest.approx(row["train_price_loss"])


def test_dict_targets_in_cross_validation(data):
    X, y = data
    folds = model_selection.KFold(3).split(X)
    parts = [[(X[rows], {k: v[rows] for k, v in y.items()}) for rows in pair] for pair in folds]
    expected = [net().fit(*train).score(*test) for train, test in parts]
    assert cross_val_score(net(), X, y, cv=3) == pytest.approx(expected)
    for form in (Rows, pd.DataFrame):
        assert model_selection.cross_val_score(net(), X, form(y), cv=3) == pytest.approx(expected)
    first = net().fit(*parts[0][0]).predict(parts[0][1][0])["price"]
    np.testing.assert_allclose(cross_val_predict(net(), X, y, cv=3)["price"][:100], first)
    search = GridSearchCV(net(), {"lr": [0.03, 0.0]}, cv=3).fit(X, y)
    assert search.best_score_ == pytest.approx(np.mean(expected))


def test_a_subclass_may_add_to_the_heads_or_combine_them_otherwise(data):
    class Added(NeuralNet):
        def get_loss(self, y_pred, batch):
            losses = super().get_loss(y_pred, batch)
            return {**losses, "loss": losses["loss"] + 1}

    row = Added(Shop(), criterion=CRITERIA, max_epochs=1).fit(*data).history_[-1]
    assert row["train_loss"] == pytest.approx(row["train_kind_loss"] + row["train_price_loss"] + 1)

    class Tenfold(NeuralNet):
        def get_loss(self, y_pred, batch):
            losses = super().get_loss(y_pred, batch)
            return {**losses, "loss": 10 * losses["kind_loss"]}

    y = {**data[1], "kind": np.where(np.arange(300) % 7 < 3, -100, data[1]["kind"])}
    row = Tenfold(Shop(), criterion=CRITERIA, max_epochs=1).fit(data[0], y).history_[-1]
    assert row["train_loss"] == pytest.approx(10 * row["train_kind_loss"])


def test_a_subclass_may_read_more_targets_but_needs_one_for_each_head(data):
    class Masked(NeuralNet):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch)["loss"] * batch.y["mask"].mean()

    X, y = data
    masked = Masked(Shop(), criterion=CRITERIA, max_epochs=1)
    assert masked.fit(X, {**y, "mask": np.zeros(300)}).history_[-1, "train_loss"] == 0
    with pytest.raises(ValueError, match="has the heads"):
        masked.fit(X, y["price"])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"criterion": {"kind": nn.CrossEntropyLoss}}, "just those names"),
        ({"module": None}, "returns a dict"),
        ({"loss_weights": {"cost": 1}}, "no such head"),
        ({"loss_weights": {"price": -1}}, "0 or more"),
        ({"module": nn.Linear(5, 3)}, "dict with the head 'kind'"),
        ({"criterion__weight": None}, "criterion__<head>__weight"),
        ({"criterion__price__reduction": "sum"}, "must be a mean"),
        ({"module__out_features": {"kind": 3, "price": 2}}, r"'price'.*\(128, 2\).*\(128,\)"),
    ],
)
def test_what_cannot_work_is_refused(data, params, message):
    with pytest.raises(ValueError, match=message):
        net(**params).fit(*data)


def test_class_numbers_in_floats_are_named():
    X, y = np.eye(5), pd.DataFrame({"kind": [0.0, 1, 2, 1, 0], "price": 1.0})
    net = NeuralNet(Shop(), criterion=CRITERIA, max_epochs=1)
    with pytest.raises(ValueError, match=r"Head 'kind'.* astype\(int\)"):
        net.fit(X, y)
    net.fit(X, y.astype({"kind": int}))
