"""scikit-learn's own callbacks."""

import copy
import re
import sys

import numpy as np
import pytest
import sklearn
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from netwrap import model_selection
from netwrap.callbacks import EarlyStopping
from tests.support import Interrupt, classifier, weights


def test_set_callbacks_on_an_older_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.callback", None)
    with pytest.raises(ImportError, match=f"1.9 or newer; this is {sklearn.__version__}"):
        classifier().set_callbacks()


def test_set_callbacks_points_to_the_parameter():
    with pytest.raises(TypeError, match="Pass EarlyStopping in the callbacks parameter"):
        classifier().set_callbacks(EarlyStopping())


@pytest.fixture
def protocol():
    return pytest.importorskip("sklearn.callback")


class Listener:
    def __init__(self, stop_after=None):
        self.events, self.fitted, self.stop_after = [], [], stop_after

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(f"<{context.task_name}")

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self.events.append(f"{context.task_name}>")
        self.fitted.append(fitted_estimator)
        return len(self.fitted) == self.stop_after


def test_each_epoch_is_a_task_that_can_stop_the_fit(blobs, protocol):
    listener = Listener(stop_after=2)
    net = classifier(module__dropout=0.5).set_callbacks(listener).fit(*blobs)
    assert listener.events == ["setup", "<fit", *["<epoch", "epoch>"] * 2, "fit>", "teardown"]
    assert net.n_iter_ == 2
    for fitted, epochs in zip(listener.fitted, [1, 2, 2], strict=True):
        expected = classifier(module__dropout=0.5, max_epochs=epochs).fit(*blobs)
        np.testing.assert_array_equal(*(n.predict_proba(blobs[0]) for n in (fitted, expected)))
        np.testing.assert_array_equal(weights(fitted.module_), weights(expected.module_))
    assert copy.deepcopy(net).set_callbacks().partial_fit(*blobs).n_iter_ == 3


def test_callbacks_are_torn_down_after_an_error(blobs, protocol):
    class Failing(Listener):
        def on_fit_task_begin(self, estimator, context):
            raise OSError("full")

    listener, failing = Listener(), Failing()
    with pytest.raises(KeyboardInterrupt):
        classifier(callbacks=[Interrupt()]).set_callbacks(listener).fit(*blobs)
    assert listener.events[-3:] == ["epoch>", "<epoch", "teardown"]
    with pytest.raises(OSError, match="full"):
        classifier().set_callbacks(failing).fit(*blobs)
    assert failing.events == ["setup", "teardown"]


def test_scoring_monitor(blobs, protocol):
    (X, y), weight = blobs, np.linspace(0.1, 2, 300)
    monitor = protocol.ScoringMonitor(scoring=["accuracy", "neg_log_loss"])
    classifier(max_epochs=2, module__dropout=0.5).set_callbacks(monitor).fit(X, y, weight)
    logged = [row for row in monitor.get_logs().data if row["task_name"] == "epoch"]
    for epochs, row in zip([1, 2], logged, strict=True):
        net = classifier(max_epochs=epochs, module__dropout=0.5).fit(X, y, weight)
        assert row["accuracy"] == accuracy_score(y, net.predict(X), sample_weight=weight)
        assert row["neg_log_loss"] == -log_loss(y, net.predict_proba(X), sample_weight=weight)


@pytest.mark.parametrize("search", [GridSearchCV, model_selection.GridSearchCV])
def test_inside_a_pipeline_inside_a_search(blobs, protocol, capsys, monkeypatch, search):
    monkeypatch.setenv("COLUMNS", "160")
    monitor = protocol.ScoringMonitor(scoring="accuracy")
    pipeline = make_pipeline(StandardScaler(), classifier(max_epochs=3).set_callbacks(monitor))
    grid = search(pipeline, {"neuralnetclassifier__lr": [0.01, 0.03]}, cv=2)
    grid.set_callbacks(protocol.ProgressBar(max_propagation_depth=None)).fit(*blobs)
    assert len(re.findall(r"NeuralNetClassifier - fit.*100%", capsys.readouterr().out)) == 5
    assert [row["task_name"] for row in monitor.get_logs().data].count("epoch") == 5 * 3
    assert grid.best_score_ > 0.9
