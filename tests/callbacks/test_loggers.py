"""TensorBoard and WandB, read back from the files that the real clients write."""

import copy
import json
import os
import pickle
import struct
import sys
import time

import pytest
from sklearn.model_selection import cross_val_score

from netwrap.callbacks import Callback, Checkpoint, MLflow, TensorBoard, WandB
from tests.support import classifier


class Copying(Callback):
    def on_epoch_end(self, ctx):
        pickle.dumps(dict(ctx.callbacks))
        ctx.history.record("note", "text")


class Interrupt(Callback):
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
            classifier(callbacks=[WandB(dir=tmp_path / "own"), Interrupt()]).fit(*blobs)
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
