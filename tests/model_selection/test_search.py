"""The searches' interface: arguments, pipelines, workers and errors."""

import inspect
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy.stats import loguniform
from sklearn import model_selection as plain
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from torch import nn

from netwrap import model_selection
from netwrap.callbacks import EarlyStopping
from netwrap.model_selection import GridSearchCV, RandomizedSearchCV, cross_validate
from tests.packs.test_packs import Residual, X, Y, classifier, packs_of_two  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RATES = {"lr": [0.003, 0.03]}


def assert_same_results(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in (key for key in theirs if "test_" in key or "train_" in key):
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-6, err_msg=key)


def compare(estimator, grid, X=X, params=None, **options):
    options = {"cv": 2, "scoring": "neg_log_loss", **options}
    ours = GridSearchCV(estimator, grid, **options).fit(X, Y, **params or {})
    options.pop("n_jobs", None)
    theirs = plain.GridSearchCV(estimator, grid, **options).fit(X, Y, **params or {})
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X))
    return ours


def ways(search):
    return {fit["how"] for fit in search.plan_}


@pytest.mark.parametrize("name", model_selection.__all__)
def test_signatures_extend_scikit_learns(name):
    ours, theirs = (
        [(p.name, p.kind, repr(p.default)) for p in inspect.signature(f).parameters.values()]
        for f in (getattr(model_selection, name), getattr(plain, name))
    )
    assert ours[: len(theirs)] == theirs


def test_metrics_refit_groups_and_weights():
    search = compare(
        classifier(),
        RATES,
        params={"groups": np.arange(70) // 9, "sample_weight": 1 + np.arange(70) % 3},
        cv=plain.GroupKFold(3),
        scoring=["accuracy", "neg_log_loss"],
        refit="neg_log_loss",
        return_train_score=True,
    )
    assert ways(search) == {"packed"}
    assert search.best_params_ == {"lr": 0.03}
    assert (search.cv_results_["mean_fit_time"] > 0).all()
    assert pickle.loads(pickle.dumps(search)).plan_ == search.plan_
    assert not hasattr(clone(search), "plan_")


def test_randomized_search():
    ours, theirs = (
        search(classifier(), {"lr": loguniform(1e-3, 0.1)}, n_iter=3, cv=2, random_state=0)
        for search in (RandomizedSearchCV, plain.RandomizedSearchCV)
    )
    assert_same_results(ours.fit(X, Y).cv_results_, theirs.fit(X, Y).cv_results_)
    assert ways(ours) == {"packed"}


def test_cross_validate():
    options = {"cv": 3, "scoring": ["neg_log_loss"], "return_train_score": True}
    options |= {"return_indices": True, "params": {"sample_weight": 1 + np.arange(70) % 3}}
    ours = cross_validate(classifier(), X, Y, return_plan=True, **options)
    assert [(fit["split"], fit["how"]) for fit in ours.pop("plan")] == [
        (split, "packed") for split in range(3)
    ]
    assert_same_results(ours, plain.cross_validate(classifier(), X, Y, **options))


def test_unseeded_nets_follow_torchs_seed_and_seeded_ones_leave_it_alone():
    results = []
    for search in (GridSearchCV, plain.GridSearchCV):
        torch.manual_seed(3)
        net, grid = classifier(random_state=None), {"max_epochs": [1, 2], "verbose": [0, 1]}
        results.append(search(net, grid, cv=2, scoring="neg_log_loss").fit(X, Y))
    assert_same_results(*(search.cv_results_ for search in results))
    np.testing.assert_allclose(*(search.predict_proba(X) for search in results))

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    GridSearchCV(classifier(), RATES, cv=2).fit(X, Y)
    assert states() == before


def test_a_module_instance_is_left_unchanged():
    module = nn.Linear(6, 3)
    before = module.weight.clone()
    search = compare(classifier(module), RATES)
    assert ways(search) == {"packed"} and torch.equal(module.weight, before)
    assert not hasattr(search.estimator, "module_")


def test_a_fitted_estimator_starts_over_and_is_left_unchanged():
    pipeline = Pipeline([("scale", StandardScaler()), ("net", classifier(warm_start=True))])
    before = pipeline.fit(X, Y).predict_proba(X)
    results = cross_validate(pipeline, X, Y, cv=2, return_estimator=True)
    assert [fitted[-1].n_iter_ for fitted in results["estimator"]] == [3, 3]
    np.testing.assert_array_equal(pipeline.predict_proba(X), before)


class CountingScaler(StandardScaler):
    fits = 0

    def fit(self, X, y=None, sample_weight=None):
        type(self).fits += 1
        return super().fit(X, y, sample_weight)


def test_earlier_steps_are_fitted_once_per_fold_and_setting():
    pipeline = Pipeline([("scale", CountingScaler()), ("net", classifier(max_epochs=1))])
    grid = {"scale__with_std": [True, False], "net__lr": [0.01, 0.1], "net__module__hidden": [4, 5]}
    CountingScaler.fits = 0
    search = GridSearchCV(pipeline, grid, cv=2, refit=False).fit(X, Y)
    assert CountingScaler.fits == 2 * 2
    assert {fit["why"] for fit in search.plan_} == {"8 fits have the same shapes"}


def test_nested_pipelines_and_replaced_steps():
    inner = Pipeline([("reduce", PCA(3)), ("net", classifier(max_epochs=1))])
    pipeline = Pipeline([("scale", StandardScaler()), ("inner", inner)])
    grid = [
        {"scale": ["passthrough"], "inner__reduce__n_components": [2, 4], "inner__net__lr": [0.1]},
        {"inner__net": [classifier()], "inner__net__lr": [0.01, 0.1]},
        {"inner__net": [LogisticRegression()], "inner__net__C": [1e-3]},
    ]
    frame = pd.DataFrame(X, columns=list("abcdef"))
    search = compare(pipeline, grid, frame)
    assert [fit["how"] for fit in search.plan_[::2]] == ["packed"] * 4 + ["one by one"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_net_gets_what_fit_transform_gives():
    # Its `fit_transform` is cross-fitted, unlike `fit` followed by `transform`.
    pipeline = Pipeline([("encode", TargetEncoder(shuffle=False)), ("net", classifier())])
    assert ways(compare(pipeline, {}, X.round())) == {"packed"}


def test_metadata_routing_and_transformed_validation_data():
    with sklearn.config_context(enable_metadata_routing=True):
        net = classifier(callbacks=[EarlyStopping(patience=1)]).set_fit_request(sample_weight=True)
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = Pipeline([("scale", scaler), ("net", net)], transform_input=["X_val"])
        params = {"X_val": 5 * X[:20], "y_val": Y[:20], "sample_weight": 1 + np.arange(70) % 3}
        scorer = get_scorer("neg_log_loss").set_score_request(sample_weight=True)
        search = compare(pipeline, {"net__lr": [0.03, 0.3]}, 5 * X, params, scoring=scorer)
    assert ways(search) == {"packed"}


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"net__lr": [-1]}, "lr must be"),
        ({"net__callbacks": ["stop"]}, "callbacks must be"),
        ({"net__max_epochs": [0]}, "max_epochs must be"),
        ({"reduce__n_components": [99], "net__lr": [0.1, 0.2]}, "n_components=99"),
    ],
)
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_wrong_candidates_get_the_error_score(wrong, message):
    pipeline = Pipeline([("reduce", PCA(3)), ("net", classifier(max_epochs=1))])
    search = GridSearchCV(pipeline, [{}, wrong], cv=2, error_score=-7)
    with pytest.warns(FitFailedWarning, match=message):
        scores = search.fit(X, Y).cv_results_["mean_test_score"]
    assert scores[0] > 0 and (scores[1:] == -7).all()
    with pytest.raises((ValueError, TypeError), match=message):
        search.set_params(error_score="raise").fit(X, Y)


class Interrupting(nn.Linear):
    def forward(self, x):
        if self.training:
            raise KeyboardInterrupt
        return super().forward(x)


def test_ctrl_c_propagates():
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(classifier(Interrupting), RATES, cv=2).fit(X, Y)


def test_packs_keep_to_the_working_memory():
    def sizes(mebibytes):
        with sklearn.config_context(working_memory=mebibytes):
            search = GridSearchCV(classifier(max_epochs=1), {"random_state": range(4)}, cv=2)
            plan = search.fit(X, Y).plan_
        return np.bincount([fit["pack"] for fit in plan if fit["how"] == "packed"]), plan[0]["why"]

    assert sizes(10)[0].tolist() == [8]
    assert 2 <= sizes(0.04)[0].max() < 8
    assert "working_memory" in sizes(0.001)[1]


def test_too_few_fits_are_not_packed(monkeypatch):
    monkeypatch.undo()
    plans = [
        cross_validate(classifier(module, max_epochs=1), X, Y, cv=cv, return_plan=True)["plan"]
        for module, cv in [(None, 2), (None, 3), (Residual, 2), (Residual, 3)]
    ]
    assert [plan[0]["how"] for plan in plans] == ["one by one", "packed"] * 2


def test_progress_bar_and_verbose_lines_cover_all_fits(capsys):
    GridSearchCV(classifier(max_epochs=1), RATES, cv=2, progress=True, verbose=2).fit(X, Y)
    printed = capsys.readouterr()
    assert "4/4" in printed.err
    assert printed.out.count("lr=0.003; total time") == 2


@pytest.mark.skipif(
    not hasattr(plain.GridSearchCV, "set_callbacks"), reason="needs scikit-learn 1.9"
)
def test_scikit_learn_callbacks_see_every_epoch():
    class Counter:
        max_propagation_depth, epochs = None, 0

        def setup(self, estimator, context):
            pass

        def teardown(self, estimator, context):
            pass

        def on_fit_task_begin(self, estimator, context):
            Counter.epochs += context.task_name == "epoch"

        def on_fit_task_end(self, estimator, context):
            pass

    search = GridSearchCV(classifier(), RATES, cv=2, refit=False).set_callbacks(Counter())
    assert ways(search.fit(X, Y)) == {"one by one"}
    assert Counter.epochs == 2 * 2 * 3


@pytest.mark.xdist_group("joblib")  # shares its pool of processes
def test_two_processes():
    pipeline = Pipeline([("scale", StandardScaler()), ("net", classifier())])
    grid = {
        "net__lr": [0.01, 0.03, 0.1],
        "net__accumulate_batches": [1, 2],
        "net__max_epochs": [1, 2],
    }
    assert ways(compare(pipeline, grid, n_jobs=2)) == {"packed", "shared", "one by one"}
