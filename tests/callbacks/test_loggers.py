"""TensorBoard, WandB and MLflow, read back from the stores that the real clients write."""

import configparser
import copy
import json
import os
import pickle
import sqlite3
import struct
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import optuna
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from torchmetrics.classification import MulticlassRecall

from netwrap import NetwrapWarning
from netwrap.callbacks import (
    Callback,
    Checkpoint,
    Metric,
    MLflow,
    OptunaPruning,
    TensorBoard,
    WandB,
)
from tests.support import Interrupt, classifier


class Copying(Callback):
    def on_epoch_end(self, ctx):
        pickle.dumps(dict(ctx.callbacks))
        ctx.history.record("note", "text")


class InterruptBetweenEpochs(Callback):
    def on_epoch_begin(self, ctx):
        if ctx.epoch == 2:
            raise KeyboardInterrupt


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_tensorboard_has_every_number_of_a_continued_fit(blobs, tmp_path):
    net = classifier(max_epochs=2, scoring="accuracy", callbacks=[TensorBoard(tmp_path), Copying()])
    net = copy.deepcopy(net.fit(*blobs)).partial_fit(*blobs)
    (run,) = tmp_path.iterdir()
    assert run == net.callbacks_["TensorBoard"].run_dir_
    logged = scalars(run)
    assert set(logged) == {"train_loss", "valid_loss", "valid_accuracy", "lr", "dur"}
    for name, points in logged.items():
        assert dict(points) == pytest.approx(dict(enumerate(net.history_[:, name], 1)))


def test_tensorboard_reads_the_points_of_many_calls_in_order(blobs, tmp_path, monkeypatch):
    """The viewer drops a point if it reads an earlier step after it."""
    second = time.time()
    monkeypatch.setattr(time, "time", lambda: second)  # as if the machine were very fast
    X, y = blobs[0][:20], blobs[1][:20]
    net = classifier(callbacks=[TensorBoard(tmp_path)])
    for _ in range(120):
        net.partial_fit(X, y)
    steps, losses = zip(*scalars(net.callbacks_["TensorBoard"].run_dir_)["train_loss"], strict=True)
    assert list(steps) == list(range(1, 121))
    assert list(losses) == pytest.approx(net.history_[:, "train_loss"])


def test_tensorboard_keeps_folds_apart(blobs, tmp_path):
    cross_val_score(classifier(max_epochs=2, callbacks=[TensorBoard(tmp_path)]), *blobs, cv=3)
    assert [len(scalars(run)["train_loss"]) for run in tmp_path.iterdir()] == [2, 2, 2]


def test_tensorboard_goes_on_from_a_checkpoint(blobs, tmp_path):
    callbacks = [TensorBoard(tmp_path / "runs"), Checkpoint(tmp_path / "saved", resume=True)]
    for epochs in (2, 4):
        classifier(max_epochs=epochs, callbacks=callbacks).fit(*blobs)
    (run,) = (tmp_path / "runs").iterdir()
    assert sorted(step for step, _ in scalars(run)["train_loss"]) == [1, 2, 3, 4]


def test_tensorboard_drops_epochs_that_are_trained_again(blobs, tmp_path):
    net = classifier(max_epochs=2, warm_start=True, callbacks=[TensorBoard(tmp_path)])
    net.fit(*blobs).save(tmp_path / "net.pt")
    net.fit(*blobs)
    net.load(tmp_path / "net.pt").partial_fit(*blobs)
    logged = scalars(net.callbacks_["TensorBoard"].run_dir_)["train_loss"]
    assert sorted(step for step, _ in logged) == [1, 2, 3]


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    """The client, offline: no reports, no look at the machine, no files in the home folder."""
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
        settings |= dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], home)
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        import wandb

        off = ["x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git"]
        wandb.setup(wandb.Settings(silent=True, **dict.fromkeys(off, True)))
        yield wandb
        wandb.teardown()


def records(path):
    """Read an offline run: a 7-byte header, then protobuf records in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, message, block = path.read_bytes(), 7, b"", 2**15
    while at < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        message, at = message + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(message)
            message = b""
        at += -at % block if -at % block < 7 else 0


def runs(folder):
    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    found = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        stored = list(records(path))
        run = next(record.run for record in stored if record.HasField("run"))
        rows = [values(record.history.item) for record in stored if record.HasField("history")]
        (code,) = (record.exit.exit_code for record in stored if record.HasField("exit"))
        found.append({"run": run, "config": values(run.config.update), "rows": rows, "exit": code})
    return sorted(found, key=lambda run: run["rows"][0]["epoch"])


def test_wandb_has_the_history_and_the_parameters(blobs, wandb, tmp_path):
    logger = WandB("blobs", dir=tmp_path, config={"data": "v2"})
    net = classifier(max_epochs=3, scoring="accuracy", callbacks=[logger, Copying()])
    net.set_params(callbacks__WandB__group="first").fit(*blobs)
    (found,) = runs(tmp_path)
    assert (found["run"].project, found["run"].run_group, found["exit"]) == ("blobs", "first", 0)
    expected = {"lr": 0.03, "module__hidden": [16], "optimizer": "Adam", "data": "v2"}
    assert {name: found["config"][name] for name in expected} == expected
    for name in ("epoch", "train_loss", "valid_accuracy", "lr"):
        assert [row[name] for row in found["rows"]] == net.history_[:, name]


def test_wandb_goes_on_with_the_run_of_a_stored_net(blobs, wandb, tmp_path):
    def new():
        return classifier(max_epochs=2, callbacks=[WandB(dir=tmp_path)])

    new().fit(*blobs).save(tmp_path / "net.pt")
    net = new().load(tmp_path / "net.pt")
    net.set_params(callbacks__WandB__dir=tmp_path / "later").partial_fit(*blobs)
    (first,), (second,) = runs(tmp_path), runs(tmp_path / "later")
    assert first["run"].run_id == second["run"].run_id
    assert [row["epoch"] for row in first["rows"] + second["rows"]] == [1, 2, 3]


def test_wandb_uses_an_active_run_only_without_arguments(blobs, wandb, tmp_path):
    with wandb.init(dir=tmp_path) as mine:
        classifier(max_epochs=2, callbacks=[WandB()]).fit(*blobs)
        with pytest.raises(KeyboardInterrupt):
            classifier(callbacks=[WandB(dir=tmp_path / "own"), InterruptBetweenEpochs()]).fit(
                *blobs
            )
        mine.log({"epoch": 99})
    (borrowed,), (own,) = runs(tmp_path), runs(tmp_path / "own")
    assert [row["epoch"] for row in borrowed["rows"]] == [1, 2, 99]
    assert (len(own["rows"]), own["exit"]) == (1, 1)


def test_a_tracker_that_fails_costs_one_warning(blobs, wandb, tmp_path):
    class Finishing(Callback):
        def on_epoch_end(self, ctx):
            wandb.finish()

    (tmp_path / "file").touch()
    wandb.init(dir=tmp_path)
    for callbacks in ([TensorBoard(tmp_path / "file")], [WandB(), Finishing()]):
        with pytest.warns(UserWarning, match="The fit goes on without it") as caught:
            assert classifier(callbacks=callbacks).fit(*blobs).n_iter_ == 8
        assert sum("goes on" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(
    ("logger", "module"),
    [(TensorBoard(), "torch.utils.tensorboard"), (WandB(), "wandb"), (MLflow(), "mlflow")],
)
def test_a_missing_client_names_its_extra(blobs, monkeypatch, logger, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"\[{module.rpartition('.')[2]}\]"):
        classifier(callbacks=[logger]).fit(*blobs)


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


def mlflow_runs(mlflow, **where):
    return mlflow.search_runs(output_format="list", order_by=["start_time"], **where)


def curve(mlflow, run, name):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def test_a_run_has_the_parameters_and_the_history(blobs, mlflow):
    X, y = blobs[0], np.array(["<=5", ">5", "n/a"])[blobs[1]]
    logger = MLflow("named", run_name="first", tags={"data": 2})
    callbacks = [logger, Metric("recall", MulticlassRecall(3, average=None))]
    net = classifier(max_epochs=3, callbacks=callbacks, class_weight={">5": 2}).fit(X, y)
    (run,) = mlflow_runs(mlflow, experiment_names=["named"])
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
    fits = [run for run in mlflow_runs(mlflow) if run.data.params]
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
    assert [run.info.status for run in mlflow_runs(mlflow)] == ["FAILED", "KILLED", "KILLED"]
    assert len(curve(mlflow, mlflow_runs(mlflow)[2], "valid_loss")) == 1


@pytest.mark.filterwarnings("error:MLflow failed")
def test_resumed_and_continued_fits_go_on_with_their_run(blobs, mlflow, tmp_path):
    for epochs in (1, 2):
        net = classifier(max_epochs=epochs, callbacks=[MLflow(), Checkpoint(tmp_path, resume=True)])
        net.fit(*blobs)
    net = pickle.loads(pickle.dumps(net)).set_params(lr=0.5).partial_fit(*blobs)
    (run,) = mlflow_runs(mlflow)
    assert curve(mlflow, run, "lr") == [(1, 0.03), (2, 0.03), (3, 0.5)]
    assert (run.data.params["lr"], run.data.tags["continued.lr"]) == ("0.03", "0.5")
    mlflow.delete_run(run.info.run_id)
    net.partial_fit(*blobs).callbacks_["MLflow"].load_state_dict({"run_id": "0" * 32})
    net.partial_fit(*blobs)
    assert [curve(mlflow, run, "lr") for run in mlflow_runs(mlflow)] == [[(4, 0.5)], [(5, 0.5)]]


@pytest.mark.filterwarnings("error:MLflow failed")
def test_no_name_costs_a_metric(blobs, mlflow):
    names = ["x" * 250, "x" * 300 + "a", "x" * 300 + "b", "<" * 100, "..hidden", "."]

    class Recording(Callback):
        def on_epoch_end(self, ctx):
            for number, name in enumerate(names, 100):
                ctx.history.record(name, number)

    classifier(max_epochs=2, callbacks=[Recording(), MLflow()]).fit(*blobs)
    (run,) = mlflow_runs(mlflow)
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
