import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import GridSearchCV as PlainSearch
from sklearn.model_selection import PredefinedSplit
from torch import nn
from torch.utils.data import TensorDataset

from netwrap import NeuralNetRegressor
from netwrap.callbacks import Checkpoint, EarlyStopping
from netwrap.model_selection import GridSearchCV
from tests.support import Interrupt, Spy, classifier, seen


class Mine(nn.Module):
    def __init__(self, in_features, cardinalities, out_features):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, 3) for n in cardinalities)
        self.head = nn.Linear(in_features + 3 * len(cardinalities), out_features)

    def forward(self, numbers, categories):
        found = [table(categories[:, i]) for i, table in enumerate(self.embeddings)]
        return self.head(torch.cat([numbers, *found], 1))


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(1e4, 500, 300), "town": rng.choice([*"abc"], 300)})
    X["zone"] = rng.integers(1, 4, 300)
    y = (X["size"] > 1e4) & (X.town != "b")
    X.loc[::17, "size"] = np.nan
    return X, y.to_numpy()


def test_a_raw_frame_trains_and_survives_files_and_pickles(table, path):
    X, y = table
    net = classifier(Mine, max_epochs=30, scoring="roc_auc").fit(X, y)
    net.save(path)
    assert net.score(X, y) > 0.85 and net.history_[-1, "valid_roc_auc"] > 0.9
    assert net.feature_names_in_.tolist() == list(X) and net.n_features_in_ == 3
    for twin in (classifier(Mine).load(path), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(twin.predict_proba(X), net.predict_proba(X))
    assert b"netwrap._" not in pickle.dumps(net)


@pytest.mark.parametrize("how", ["split", "weight"])
def test_the_encoding_is_learned_on_the_training_rows_alone(table, how):
    (X, y), held = table, np.arange(300) >= 200
    other = X.assign(size=X["size"] * np.where(held, 3, 1))
    params = {"valid_split": PredefinedSplit(held - 1)} if how == "split" else {}
    weight = None if how == "split" else ~held
    nets = [classifier(Mine, callbacks=[Spy()], **params).fit(x, y, weight) for x in (X, other)]
    torch.testing.assert_close(*(seen(net)[0].X for net in nets), atol=0, rtol=0)
    np.testing.assert_array_equal(*(net.predict_proba(X) for net in nets))


def test_validation_rows_are_read_as_predict_reads_them(table):
    X, y = table
    net = classifier(Mine).fit(X, y, np.arange(300) % 2, X_val=X[:50], y_val=y[:50])
    assert net.history_[-1, "valid_loss"] == pytest.approx(net.evaluate(X[:50], y[:50])["loss"])


def test_a_continued_fit_keeps_the_encoding(table):
    X, y = table
    net = classifier(Mine).fit(X, y)
    before = net.predict_proba(X)
    net.set_params(lr=0.0).partial_fit(X.assign(size=X["size"] * 2, town="new"), y)
    np.testing.assert_allclose(net.predict_proba(X), before, atol=1e-6)


def test_an_unseeded_fit_resumes_to_the_same_result(table, tmp_path):
    def net(folder, *more):
        callbacks = [Checkpoint(tmp_path / folder, resume=True), *more]
        return classifier(Mine, valid_split=0.3, random_state=None, callbacks=callbacks)

    class Stop(Interrupt):
        run_stage = "report"

    torch.manual_seed(0)
    whole = net("whole").fit(*table)
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        net("broken", Stop()).fit(*table)
    resumed = net("broken").fit(*table)
    assert resumed.callbacks_["Checkpoint"].resumed_from_
    np.testing.assert_array_equal(resumed.predict_proba(table[0]), whole.predict_proba(table[0]))


def test_members_of_a_pack_each_read_with_their_own_encoding(table):
    net = classifier(Mine, callbacks=[EarlyStopping()], precision="64", max_epochs=3)
    grid, params = {"random_state": [0, 1, 2]}, {"cv": 2, "scoring": "neg_log_loss"}
    ours, theirs = (each(net, grid, **params).fit(*table) for each in (GridSearchCV, PlainSearch))
    assert {row["how"] for row in ours.plan_} == {"packed"}
    np.testing.assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)))


def test_categorical_features_and_the_target_scale(table):
    X, y = table[0], 1e5 + 1e3 * (table[0].zone == 2)
    net = NeuralNetRegressor(Mine, categorical_features=["zone"], lr=0.05, random_state=0).fit(X, y)
    assert len(net.module_.embeddings) == 2 and net.score(X, y) > 0.99


def test_other_modules_get_X_as_it_is(table, blobs):
    with pytest.raises(ValueError, match="TabularMLP"):
        classifier(categorical_features=[0]).fit(*blobs)
    with pytest.raises(ValueError, match="module__cardinalities"):
        classifier(Mine).fit(TensorDataset(*map(torch.tensor, blobs)))
    X = blobs[0], blobs[1][:, None]
    net = classifier(Mine, module__cardinalities=[3], module__in_features=5, callbacks=[Spy()])
    assert np.isin(seen(net.fit(X, blobs[1]))[0].X[0].cpu(), blobs[0]).all()


def test_a_continued_fit_learns_values_beyond_the_first_ones():
    x = np.linspace(0, 2, 200)[:, None]
    net = NeuralNetRegressor(Mine, lr=0.05, random_state=0).fit(x[:100], x[:100, 0])
    assert np.ptp(net.predict(x[100:])) < 1e-6
    assert net.set_params(warm_start=True).fit(x, x[:, 0]).score(x[100:], x[100:, 0]) > 0.9


def test_an_unknown_category_gets_the_mean_embedding():
    town = np.repeat([*"abc"], [150, 100, 50])
    y = np.repeat([10.0, 0.0, -5.0], [150, 100, 50])
    net = NeuralNetRegressor(Mine, lr=0.05, random_state=0).fit(pd.DataFrame({"town": town}), y)
    unknown = net.predict([{"town": "new"}, {"town": None}])
    np.testing.assert_allclose(unknown, y.mean(), atol=0.1)
    assert net.columns_ == [
        {"name": "town", "kind": "category", "detail": "3 values", "missing": 0}
    ]


def test_text_features_reach_a_table_module_and_its_file(path):
    X = pd.DataFrame({"code": [f"{'AB'[i % 2] * 3}{i}" for i in range(200)]})
    y = np.arange(200) % 2
    net = classifier(Mine, text_features=["code"], max_epochs=30).fit(X[:150], y[:150])
    net.save(path)
    assert classifier(Mine).load(path).score(X[150:], y[150:]) == 1
