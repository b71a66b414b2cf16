import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.ensemble import BaggingRegressor
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    PredefinedSplit,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.utils.class_weight import compute_sample_weight

from netwrap import NeuralNetRegressor
from netwrap.callbacks import EarlyStopping
from tests.data.support import Pairs, Stream
from tests.support import Spy, classifier, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_weights_follow_their_rows_through_split_and_shuffle(blobs):
    X, y = blobs[0], np.minimum(blobs[1], 1)
    X[:, 4] = weight = np.arange(300) % 7
    net = classifier(class_weight="balanced", valid_split=0.3, callbacks=[Spy()]).fit(
        X, y, np.ones(300)
    )
    by_class = torch.tensor(compute_sample_weight("balanced", y)[[y.argmin(), y.argmax()]]).float()
    for batch in seen(net):
        torch.testing.assert_close(batch.weight, by_class[batch.y])
    for batch in seen(net.set_params(class_weight=None).fit(X, y, weight)):
        assert torch.equal(batch.weight, batch.X[:, 4]) and batch.weight.all()


def test_rows_are_held_out_only_when_needed_and_as_asked(blobs):
    X, y = blobs
    X[:, 4] = np.arange(300)

    def trained_on(groups=None, **params):
        net = classifier(callbacks=[Spy()], max_epochs=1, **params).fit(X, y, groups=groups)
        return np.sort(torch.cat([batch.X[:, 4] for batch in seen(net)]).int().numpy())

    assert len(trained_on()) == 300
    assert np.bincount(y[trained_on(scoring="accuracy")]).tolist() == [80, 80, 80]
    assert len(trained_on(valid_split=0.5)) == 150
    assert trained_on(valid_split=PredefinedSplit([-1] * 20 + [0] * 280)).tolist() == [*range(20)]
    by_group = np.bincount(trained_on(np.arange(300) // 10, valid_split=0.2) // 10)
    assert set(by_group) <= {0, 10} and by_group.sum() == 240


def test_a_time_series_splitter_uses_all_rows(blobs):
    net = classifier(valid_split=TimeSeriesSplit(5), callbacks=[Spy()], max_epochs=1).fit(*blobs)
    assert sum(batch.n_rows for batch in seen(net)) == 250


class Sides(Spy):
    """Keeps the validation batches too."""

    def on_train_begin(self, ctx):
        self.held = []

    def on_valid_batch_end(self, ctx, batch, output):
        self.held.append(batch)


def sides(y, weight=None, groups=None, as_dataset=False, **params):
    """The positions of the training and of the validation rows."""
    X = np.arange(len(y), dtype=float)[:, None]
    net = classifier(callbacks=[Sides()], max_epochs=1, **{"valid_split": 0.2} | params)
    net.fit(*([Pairs(X, y, weight)] if as_dataset else [X, y, weight]), groups=groups)
    spy = net.callbacks_["Sides"]
    return [np.sort(torch.cat([b.X for b in x]).int().ravel()) for x in (spy.batches, spy.held)]


def test_bagging_validates_on_rows_with_weight(blobs):
    net = NeuralNetRegressor(module__hidden=(4,), callbacks=[EarlyStopping()], max_epochs=2)
    X = blobs[0][:100]
    bag = BaggingRegressor(net, 30, max_samples=12, random_state=0).fit(X, X[:, 0])
    assert min(each.history_[-1, "valid_loss"] for each in bag.estimators_) > 0


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("how", [0.2, KFold(5)])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_rows_without_weight_are_split_as_if_they_were_gone(how, grouped, as_dataset):
    y, rows = np.arange(100) % 2, np.arange(80, 100)
    weight, groups = np.isin(np.arange(100), rows) * 2.0, np.arange(100) // 2 if grouped else None
    held = sides(y, weight, groups, as_dataset, valid_split=how)[1]
    expected = sides(y[rows], None, groups[rows] if grouped else None, valid_split=how)[1]
    assert len(held) == 4 and held.tolist() == rows[expected].tolist()


@pytest.mark.parametrize(
    "validation",
    [
        lambda X, y, w: {"X_val": X[y == 2], "y_val": y[y == 2], "class_weight": {2: w}},
        lambda X, y, w: {"X_val": Pairs(X[y == 2], y[y == 2]), "class_weight": {2: w}},
        lambda X, y, w: {"X_val": Pairs(X, y, np.full(300, w)), "scoring": "accuracy"},
        lambda X, y, w: {"X_val": Stream([(X[0], y[0], w)])},
        lambda X, y, w: {
            "valid_split": PredefinedSplit([0] * 9 + [-1] * 291),
            "sample_weight": [w] * 9 + [1] * 291,
        },
    ],
)
def test_validation_without_weight_is_an_error(validation, blobs):
    def fit(weight):
        params = validation(*blobs, weight)
        data = {
            key: params.pop(key) for key in ("X_val", "y_val", "sample_weight") if key in params
        }
        return classifier(max_epochs=1, **params).fit(*blobs, **data)

    with pytest.raises(ValueError, match="any weight|with weight"):
        fit(0.0)
    assert fit(0.5).history_[-1, "valid_loss"] > 0


def test_a_class_without_weight_is_still_scored(blobs):
    net = classifier(class_weight={2: 0}, scoring="neg_log_loss").fit(*blobs)
    assert net.history_[-1, "valid_neg_log_loss"] < -net.history_[-1, "valid_loss"]


@pytest.mark.parametrize("sizes", [(52, 5, 52), (52, 3, 52), (90, 5, 5, 90, 6), (2, 98)])
def test_a_rare_class_gets_its_share(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    part = 0.3 if 2 in sizes else 0.2
    held = np.bincount(y[sides(y, scoring="neg_log_loss", valid_split=part)[1]])
    assert held.all() and np.abs(held - part * np.array(sizes)).max() <= 1


@given(st.lists(st.integers(2, 6), min_size=2, max_size=4), st.booleans(), st.integers(0, 99))
def test_each_class_with_several_groups_is_on_both_sides(counts, mixed, seed):
    groups = np.arange(sum(counts)).repeat(6)
    y = np.arange(len(counts)).repeat(counts)[groups]
    y[::6] = 0 if mixed else y[::6]
    train, valid = sides(y, groups=groups, random_state=seed)
    assert set(y[train]) == set(y[valid]) == set(y)
    assert not set(groups[train]) & set(groups[valid])


@pytest.mark.parametrize("seed", range(8))
def test_the_only_group_of_a_class_is_trained_on(seed):
    groups = np.arange(100) // 20
    y = np.where(groups == 4, 2, np.arange(100) % 2)
    train, valid = sides(y, groups=groups, random_state=seed)
    assert set(y[train]) == {0, 1, 2} and len(valid) == 20


@pytest.mark.parametrize(
    ("how", "groups"),
    [
        (KFold(3), None),
        (TimeSeriesSplit(2), None),
        (PredefinedSplit([-1] * 50 + [0] * 40), None),
        (PredefinedSplit([-1] * 60 + [0] * 30), np.arange(90) // 5),
    ],
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_a_splitter_cannot_take_a_class_from_training(how, groups):
    y = np.arange(90) // 30
    train, valid = sides(y, groups=groups, valid_split=how)
    assert set(y[train]) == {0, 1, 2} and sorted([*train, *valid]) == list(range(90))
    assert groups is None or not set(groups[train]) & set(groups[valid])
    assert np.bincount(y[sides(y, valid_split=1 / 3)[0]]).tolist() == [20, 20, 20]


@pytest.mark.filterwarnings("error:valid_split")
@pytest.mark.parametrize("how", [ShuffleSplit(1, test_size=0.3, random_state=0), GroupKFold(3)])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_a_splitter_that_keeps_every_class_is_followed(how):
    y, groups = np.arange(90) % 3, np.arange(90) // 5
    expected = next(how.split(y, y, groups))
    for side, rows in zip(sides(y, groups=groups, valid_split=how), expected, strict=True):
        assert side.tolist() == sorted(rows)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", ["dense", "sparse", "groups"])
def test_each_label_of_a_multilabel_matrix_is_on_both_sides(form, seed, blobs):
    X = blobs[0]
    y = np.c_[X[:, :2] > 1, np.arange(300) % 60 == 7, np.arange(300) % 150 == 9].astype(int)
    groups = np.arange(300) // 3 if form == "groups" else None

    def rarest(net, X_val, y_val):
        counts = np.ravel(y_val.sum(0))
        return min(*counts, *(y.sum(0) - counts))

    scoring = {"rarest": rarest} | ({} if form == "sparse" else {"auc": "roc_auc"})
    net = classifier(scoring=scoring, max_epochs=1, random_state=seed)
    row = net.fit(X, csr_array(y) if form == "sparse" else y, groups=groups).history_[0]
    assert row["valid_rarest"] >= 1 and np.isfinite(row.get("valid_auc", 0))
