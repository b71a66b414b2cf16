"""Searches on a Dask cluster of two worker processes, against the same searches here."""

import os

import joblib
import numpy as np
import pytest
import torch
from dask.distributed import Client, LocalCluster
from sklearn import model_selection as plain
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from netwrap import model_selection as packed
from netwrap.callbacks import EarlyStopping
from tests.support import classifier

pytestmark = pytest.mark.xdist_group("dask")  # the tests share the cluster
GRID = {"lr": [0.003, 0.01, 0.02, 0.03], "module__hidden": [(8,), (16,)]}


@pytest.fixture(scope="module")
def client():
    # Dask's default of several threads a worker would make fits share torch's generator.
    layout = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(**layout, **quiet) as cluster, Client(cluster) as client:
        yield client


def scoring():
    def process(estimator, X, y):  # local, so that it travels by value
        return os.getpid()

    return {"loss": "neg_log_loss", "process": process}


def by_split(search, name):
    return np.array([search.cv_results_[f"split{split}_test_{name}"] for split in range(3)])


def search(client, kind, estimator, grid, data, **options):
    fitted = kind(estimator, grid, scoring=scoring(), refit="loss", cv=3, **options)
    if client is None:
        return fitted.fit(*data)
    with joblib.parallel_config(backend="dask"):
        fitted.set_params(n_jobs=-1).fit(*data)
    assert set(by_split(fitted, "process").flat) <= set(client.run(os.getpid).values())
    return fitted


def test_scikit_learns_search_equals_the_local_one(client, blobs):
    net = classifier(module__dropout=0.2, callbacks=[EarlyStopping()], device="cpu")
    local, remote = (search(each, plain.GridSearchCV, net, GRID, blobs) for each in (None, client))
    np.testing.assert_array_equal(by_split(remote, "loss"), by_split(local, "loss"))
    assert len(set(by_split(remote, "process").flat)) == 2


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_a_packed_search_equals_the_local_one(client, blobs, in_pipeline):
    estimator, grid = classifier(device="cpu"), GRID
    if in_pipeline:
        estimator = make_pipeline(StandardScaler(), estimator)
        grid = {f"neuralnetclassifier__{name}": values for name, values in GRID.items()}
    local = search(None, plain.GridSearchCV, estimator, grid, blobs)
    remote = search(client, packed.GridSearchCV, estimator, grid, blobs)
    assert [fit["why"] for fit in remote.plan_ if fit["how"] != "packed"] == []
    np.testing.assert_allclose(by_split(remote, "loss"), by_split(local, "loss"), atol=1e-4)
    assert remote.best_params_ == local.best_params_


def test_torchs_seed_rules_an_unseeded_packed_search(client, blobs):
    def losses(client):
        torch.manual_seed(0)
        net = classifier(random_state=None, device="cpu")
        return by_split(search(client, packed.GridSearchCV, net, GRID, blobs), "loss")

    np.testing.assert_allclose(losses(client), losses(None), atol=1e-4)


def test_a_progress_bar_follows_the_cluster(client, blobs, capsys):
    search(client, packed.GridSearchCV, classifier(device="cpu"), GRID, blobs, progress=True)
    assert "24/24" in capsys.readouterr().err


def test_fitted_nets_come_back(client, blobs):
    X, y = blobs
    options = {"cv": 4, "return_estimator": True}
    local = plain.cross_validate(classifier(device="cpu"), X, y, **options)
    with joblib.parallel_config(backend="dask"):
        remote = packed.cross_validate(classifier(device="cpu"), X, y, n_jobs=-1, **options)
    for here, there in zip(local["estimator"], remote["estimator"], strict=True):
        for net in (here, there):
            net.partial_fit(X, y)
        np.testing.assert_allclose(there.predict_proba(X), here.predict_proba(X), atol=1e-4)
