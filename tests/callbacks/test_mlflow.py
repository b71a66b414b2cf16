"""MLflow's real client, on a SQLite store."""

import configparser
import os
import pickle
import sqlite3
from pathlib import Path

import joblib
import numpy as np
import optuna
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from torchmetrics.classification import MulticlassRecall

from netwrap import NetwrapWarning
from netwrap.callbacks import Callback, Checkpoint, Metric, MLflow, OptunaPruning
from tests.support import Interrupt, classifier


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("mlflow"), dict(os.environ)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs.db")
    yield folder
    mlflow.set_tracking_uri(None)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def mlflow(store, request, monkeypatch):
    import mlflow

    monkeypatch.chdir(store)
    mlflow.set_experiment(request.node.name)
    return mlflow


def runs(mlflow, **where):
    return mlflow.search_runs(output_format="list", order_by=["start_time"], **where)


def curve(mlflow, run, name):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def test_a_run_has_the_parameters_and_the_history(blobs, mlflow):
    X, y = blobs[0], np.array(["<=5", ">5", "n/a"])[blobs[1]]
    logger = MLflow("named", run_name="first", tags={"data": 2})
    callbacks = [logger, Metric("recall", MulticlassRecall(3, average=None))]
    net = classifier(max_epochs=3, callbacks=callbacks, class_weight={">5": 2}).fit(X, y)
    (run,) = runs(mlflow, experiment_names=["named"])
    assert (run.info.status, run.info.run_name, run.data.tags["data"]) == ("FINISHED", "first", "2")
    assert run.info.run_id == net.callbacks_["MLflow"].run_id_
    expected = {"lr": "0.03", "optimizer": "Adam", "class_weight": "{'>5': 2}"}
    assert expected.items() <= run.data.params.items()
    for logged, name in [("train_loss",) * 2, ("valid_recall_.3E5", "valid_recall_>5")]:
        assert curve(mlflow, run, logged) == list(enumerate(net.history_[:, name], 1))
    assert mlflow.active_run() is None


@pytest.mark.parametrize(
    "backend", ["sequential", "threading", pytest.param("loky", marks=pytest.mark.slow)]
)
def test_each_fit_of_a_search_has_a_run_under_the_active_one(blobs, mlflow, backend):
    net = classifier(max_epochs=1, callbacks=[MLflow()])
    with joblib.parallel_config(backend, n_jobs=1 if backend == "sequential" else 2):
        with mlflow.start_run() as first:
            GridSearchCV(net, {"lr": [0.1, 0.2]}, cv=2).fit(*blobs)
        with mlflow.start_run() as second:  # in the same workers, and past pre_dispatch
            cross_val_score(net, *blobs, cv=6)
        cross_val_score(net, *blobs, cv=2)
    fits = [run for run in runs(mlflow) if run.data.params]
    parents = [run.data.tags.get("mlflow.parentRunId") for run in fits]
    assert parents == [first.info.run_id] * 5 + [second.info.run_id] * 6 + [None] * 2
    assert sorted(run.data.params["lr"] for run in fits[:4]) == ["0.1", "0.1", "0.2", "0.2"]
    assert len({run.info.run_name for run in fits}) == 13
    assert {run.info.status for run in fits} == {"FINISHED"}


def test_a_run_says_how_its_fit_ended(blobs, mlflow):
    trial = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0)).ask()
    for error, more in [
        (ZeroDivisionError, Metric("broken", lambda y_pred, y: 1 / 0)),
        (KeyboardInterrupt, Interrupt()),
        (optuna.TrialPruned, OptunaPruning(trial)),
    ]:
        with pytest.raises(error):
            classifier(callbacks=[more, MLflow()]).fit(*blobs)
    assert [run.info.status for run in runs(mlflow)] == ["FAILED", "KILLED", "KILLED"]
    assert len(curve(mlflow, runs(mlflow)[2], "valid_loss")) == 1


@pytest.mark.filterwarnings("error:MLflow failed")
def test_resumed_and_continued_fits_go_on_with_their_run(blobs, mlflow, tmp_path):
    for epochs in (1, 2):
        net = classifier(max_epochs=epochs, callbacks=[MLflow(), Checkpoint(tmp_path, resume=True)])
        net.fit(*blobs)
    net = pickle.loads(pickle.dumps(net)).set_params(lr=0.5).partial_fit(*blobs)
    (run,) = runs(mlflow)
    assert curve(mlflow, run, "lr") == [(1, 0.03), (2, 0.03), (3, 0.5)]
    assert (run.data.params["lr"], run.data.tags["continued.lr"]) == ("0.03", "0.5")
    mlflow.delete_run(run.info.run_id)
    net.partial_fit(*blobs).callbacks_["MLflow"].load_state_dict({"run_id": "0" * 32})
    net.partial_fit(*blobs)
    assert [curve(mlflow, run, "lr") for run in runs(mlflow)] == [[(4, 0.5)], [(5, 0.5)]]


@pytest.mark.filterwarnings("error:MLflow failed")
def test_no_name_costs_a_metric(blobs, mlflow):
    names = ["x" * 250, "x" * 300 + "a", "x" * 300 + "b", "<" * 100, "..hidden", "."]

    class Recording(Callback):
        def on_epoch_end(self, ctx):
            for number, name in enumerate(names, 100):
                ctx.history.record(name, number)

    classifier(max_epochs=2, callbacks=[Recording(), MLflow()]).fit(*blobs)
    (run,) = runs(mlflow)
    assert set(run.data.metrics.values()) >= set(range(100, 106))
    assert run.data.metrics["x" * 250] == 100
    assert len(curve(mlflow, run, "train_loss")) == 2


def test_the_extra_has_what_the_default_store_imports():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    assert {"alembic", "sqlalchemy"} <= set(setup["options.extras_require"]["mlflow"].split())


def test_a_pickle_holds_no_password(mlflow, monkeypatch):
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: "postgresql://me:secret@store/runs")
    assert b"secret" not in pickle.dumps(classifier(callbacks=[MLflow()]))


def test_a_store_that_fails_costs_one_warning(blobs, mlflow, store):
    def rename(old, new):
        connection = sqlite3.connect(store / "runs.db")
        connection.execute(f"ALTER TABLE {old} RENAME TO {new}")
        connection.close()

    class Breaking(Callback):
        def on_epoch_begin(self, ctx):
            if ctx.epoch == 2:
                rename("latest_metrics", "away")

    with pytest.warns(UserWarning, match="MLflow failed") as caught:
        net = classifier(callbacks=[MLflow(), Breaking()]).fit(*blobs)
    rename("away", "latest_metrics")
    assert len([each for each in caught if each.category is NetwrapWarning]) == 1
    assert net.history_[:, "train_loss"] == classifier().fit(*blobs).history_[:, "train_loss"]
