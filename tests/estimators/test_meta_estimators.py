"""scikit-learn's meta-estimators, with text labels and float64 data."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from sklearn import ensemble, inspection, model_selection
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier

from netwrap import NeuralNetRegressor
from tests.support import Spy, classifier, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def data(blobs):
    X, y = blobs
    return X.astype(np.float64), np.array(["cat", "dog", "eel"])[y]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: make_pipeline(StandardScaler(), net),
        lambda net: model_selection.HalvingGridSearchCV(
            net, {"lr": [1e-6, 1e-5, 0.05]}, resource="max_epochs", max_resources=9, cv=2
        ),
        lambda net: CalibratedClassifierCV(net, cv=2),
        lambda net: ensemble.VotingClassifier(
            [("net", net), ("linear", LogisticRegression())], voting="soft", weights=[9, 1]
        ),
        lambda net: ensemble.StackingClassifier([("net", net)], cv=2),
        lambda net: ensemble.BaggingClassifier(net, 12, max_features=0.5, random_state=0),
        lambda net: ensemble.AdaBoostClassifier(net, n_estimators=3, random_state=0),
    ],
    ids=["pipeline", "halving", "calibrated", "voting", "stacking", "bagging", "adaboost"],
)
def test_meta_estimators(wrap, data):
    X, y = data
    model = wrap(classifier()).fit(X, y)
    assert (model.predict(X) == y).mean() > 0.92
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1, atol=1e-5)


@pytest.mark.xdist_group("joblib")  # shares its pool of processes
@pytest.mark.cpu
def test_search_in_processes_equals_the_serial_one(data):
    net = classifier(module__dropout=0.3, scoring="accuracy")
    grid = {"module__hidden": [(4,), (8,)]}
    serial, parallel = (
        model_selection.GridSearchCV(net, grid, cv=2, scoring="neg_log_loss", n_jobs=n).fit(*data)
        for n in (1, 2)
    )
    assert (serial.cv_results_["mean_test_score"] == parallel.cv_results_["mean_test_score"]).all()
    assert len(set(serial.cv_results_["mean_test_score"])) == 2


def test_column_transformer(data):
    X, y = data
    frame = pd.DataFrame({"size": X[:, 0], "kind": np.where(y == "dog", "barks", "quiet")})
    columns = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["kind"]))
    assert make_pipeline(columns, classifier()).fit(frame, y).score(frame, y) > 0.95


def test_each_fold_is_sized_from_its_own_sparse_columns(data):
    _, y = data
    frame = pd.DataFrame({"word": y, "rare": np.arange(300) ** 2 // 9000})
    pipeline = make_pipeline(OneHotEncoder(handle_unknown="ignore"), classifier())
    assert sp.issparse(pipeline[0].fit_transform(frame))
    result = model_selection.cross_validate(pipeline, frame, y, cv=3, return_estimator=True)
    assert len({each[-1].module_[0].in_features for each in result["estimator"]}) > 1
    assert result["test_score"].min() > 0.95


def test_tuned_threshold(data):
    X, y = data[0], np.where(data[1] == "cat", "yes", "no")
    tuned = model_selection.TunedThresholdClassifierCV(classifier(), cv=2).fit(X, y)
    assert tuned.score(X, y) > 0.95


def test_self_training(data):
    X, y = data
    partly = y.astype(object)
    partly[40:] = -1
    model = SelfTrainingClassifier(classifier(max_epochs=20)).fit(X, partly)
    assert (model.labeled_iter_ > 0).sum() > 200
    assert (model.predict(X) == y).mean() > 0.95


def test_transformed_target(data):
    X, y = data[0], np.exp(data[0][:, 0])
    net = NeuralNetRegressor(random_state=0)
    model = TransformedTargetRegressor(net, func=np.log, inverse_func=np.exp).fit(X, y)
    assert model.score(X, y) > 0.95


def test_inspection(data):
    X, y = data
    net = classifier().fit(X, y)
    found = inspection.permutation_importance(net, X, y, n_repeats=2, random_state=0)
    assert found.importances_mean[:3].min() > found.importances_mean[3:].max()
    cat = inspection.partial_dependence(net, X, [0], grid_resolution=5)["average"][0]
    assert (np.diff(cat) > 0).all()


def test_incremental_learning_curve(data):
    _, _, scores = model_selection.learning_curve(
        classifier(batch_size=8),
        *data,
        cv=2,
        train_sizes=[2, 150],
        exploit_incremental_learning=True,
    )
    assert scores[0].mean() < 0.9 < scores[1].mean()


def test_routed_validation_rows_arrive_scaled(data):
    X, y = data[0] * 100 + 500, data[1]
    steps = [("scale", StandardScaler()), ("net", classifier())]
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps, transform_input=["X_val"])
        pipeline.fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:])
    expected = sklearn.metrics.log_loss(y[200:], pipeline.predict_proba(X[200:]))
    assert pipeline[-1].history_[-1, "valid_loss"] == pytest.approx(expected, rel=1e-4)


def test_routed_sample_weights_reach_the_batches(data):
    with sklearn.config_context(enable_metadata_routing=True):
        net = clone(classifier(callbacks=[Spy()]).set_fit_request(sample_weight=True))
        pipeline = make_pipeline(net).fit(*data, sample_weight=np.full(300, 2.0))
    assert (seen(pipeline[-1])[0].weight == 2).all()


def test_ctrl_c_leaves_a_search(data):
    class CtrlC(Spy):
        def on_epoch_end(self, ctx):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model_selection.GridSearchCV(classifier(callbacks=[CtrlC()]), {"lr": [0.1]}).fit(*data)
