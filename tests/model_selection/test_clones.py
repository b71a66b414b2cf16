"""What the searches assume of scikit-learn's, with its own as the reference."""

import ast
import gc
import pickle
import time
import weakref
from inspect import signature
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn
import torch
from scipy.stats import loguniform, uniform
from sklearn import model_selection as plain
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler

from netwrap import model_selection
from netwrap.model_selection import (
    GridSearchCV,
    HalvingGridSearchCV,
    HalvingRandomSearchCV,
    cross_val_score,
    cross_validate,
)
from netwrap.model_selection._clones import search_clones_in_order
from tests.model_selection.test_search import (
    RATES,
    CountingScaler,
    assert_same_results,
    compare,
    ways,
)
from tests.packs.test_packs import X, Y, classifier, packs_of_two  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:One or more of the test scores"),
    pytest.mark.xdist_group("joblib"),  # shares its pool of processes
]

LOSS = {"scoring": "neg_log_loss"}
GROUPS, WEIGHTS = np.arange(70) // 9, 1 + np.arange(70) % 4
MANY_RATES = {"lr": [0.001, 0.003, 0.01, 0.02, 0.03, 0.1]}


def test_no_private_name_of_scikit_learn_is_imported():
    for path in Path(model_selection.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sklearn"):
                names = {*node.module.split("."), *(alias.name for alias in node.names)}
                assert {name for name in names if name[0] == "_"} <= {"_safe_indexing"}, path


@pytest.mark.parametrize("routing", [False, True])
def test_weights_and_groups_reach_the_same_places(routing):
    with sklearn.config_context(enable_metadata_routing=routing):
        net, scorer, name = classifier(valid_split=0.3), get_scorer("neg_log_loss"), "sample_weight"
        if routing:
            name = "alias"
            net.set_fit_request(sample_weight=name, groups=True)
            scorer.set_score_request(sample_weight=False)
        params = {"groups": GROUPS, name: list(WEIGHTS)}
        options = {"cv": plain.GroupKFold(3), "scoring": scorer}
        assert ways(compare(net, RATES, params=params, **options)) == {"packed"}
        options |= {"params": params} if routing else {"params": params, "groups": GROUPS}
        expected = plain.cross_val_score(net, X, Y, **options)
        np.testing.assert_allclose(cross_val_score(net, X, Y, **options), expected)


def test_an_unseeded_splitter_splits_once():
    results = []
    for module in (model_selection, plain):
        np.random.seed(0)
        options = {"cv": plain.KFold(3, shuffle=True), **LOSS}
        search = module.GridSearchCV(classifier(), RATES, **options).fit(X, Y)
        results.append(search.cv_results_ | module.cross_validate(classifier(), X, Y, **options))
    assert_same_results(*results)


def test_a_generator_as_cv():
    results = []
    for module in (model_selection, plain):
        first, second = (plain.KFold(3).split(X) for _ in range(2))
        search = module.GridSearchCV(classifier(), RATES, cv=first, **LOSS).fit(X, Y)
        assert search.cv is first
        scores = module.cross_validate(classifier(), X, Y, cv=second, **LOSS)
        results.append(search.cv_results_ | scores)
    assert_same_results(*results)


def test_nothing_of_the_custom_clones_stays():
    net = classifier()
    ours, theirs = (kind(net, RATES, cv=2).fit(X, Y) for kind in (GridSearchCV, plain.GridSearchCV))
    assert ours.estimator is net and vars(net).keys() == vars(classifier()).keys()
    assert vars(ours).keys() - vars(theirs).keys() == {"progress", "plan_"}
    assert b"__sklearn_clone__" not in pickle.dumps(ours)
    with pytest.raises(ValueError, match="refit"):
        ours.set_params(refit=3).fit(X, Y)
    assert ours.estimator is net and "_run_search" not in vars(ours)


def test_fit_times_hold_the_training():
    class Slow(StandardScaler):
        def fit(self, X, y=None):
            time.sleep(0.1)
            return super().fit(X, y)

    pipeline = Pipeline([("scale", Slow()), ("net", classifier())])
    assert (cross_validate(pipeline, X, Y, cv=2)["fit_time"] > 0.1).all()
    search = GridSearchCV(pipeline, {"net__lr": [0.01, 0.1]}, cv=2, refit=False).fit(X, Y)
    assert (search.cv_results_["mean_fit_time"] > 0.05).all()


def test_nets_are_freed_once_scored_and_folds_beyond_the_working_memory():
    alive = weakref.WeakSet()

    def nets_alive(pipeline, X, y):
        alive.add(pipeline[-1])
        gc.collect()
        return len(alive)

    pipeline = Pipeline([("scale", CountingScaler()), ("net", classifier(max_epochs=1))])
    search = GridSearchCV(pipeline, {"net__lr": [0.01, 0.02, 0.03]}, cv=2, scoring=nets_alive)
    CountingScaler.fits = 0
    with sklearn.config_context(working_memory=0.001):
        search.set_params(refit=False).fit(X, Y)
    assert search.cv_results_["mean_test_score"].max() <= 3 and CountingScaler.fits == 6


def test_a_pairwise_estimator_is_left_to_scikit_learn():
    pipeline = Pipeline([("center", KernelCenterer()), ("net", classifier())])
    search = compare(pipeline, {"net__lr": [0.01, 0.03]}, X @ X.T)
    assert {fit["why"] for fit in search.plan_} == {"X is pairwise"}


class TwoRounds:
    def _run_search(self, evaluate_candidates):
        scores = evaluate_candidates({"lr": lr} for lr in RATES["lr"])["mean_test_score"]
        best = {"lr": RATES["lr"][scores.argmax()]}
        evaluate_candidates(candidate_params=[best | {"shuffle": False}], cv=plain.KFold(3))

    def fit(self, X, y):
        return super().fit(2 * X, y)


def test_a_subclass_with_its_own_search_keeps_its_packs():
    ours, theirs = (
        type("Mine", (TwoRounds, base), {})(classifier(), {}, cv=3, **LOSS).fit(X, Y)
        for base in (GridSearchCV, plain.GridSearchCV)
    )
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    assert [(fit["candidate"], fit["pack"]) for fit in ours.plan_[::3]] == [(0, 0), (1, 0), (2, 1)]


def test_random_halving():
    space = {"lr": loguniform(0.003, 0.1), "module__dropout": uniform(0.1, 0.4)}
    options = {"n_candidates": 4, "cv": 3, "factor": 2, "min_resources": 35, "random_state": 0}
    ours, theirs = (
        search(classifier(), space, **options, **LOSS).fit(X, Y)
        for search in (HalvingRandomSearchCV, plain.HalvingRandomSearchCV)
    )
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    assert [fit["pack"] for fit in ours.plan_] == [0] * 12 + [1] * 6
    np.testing.assert_allclose(clone(ours).fit(X, Y).predict_proba(X), theirs.predict_proba(X))


@pytest.mark.parametrize("name", model_selection.__all__)
def test_arguments_and_defaults_are_scikit_learns(name):
    ours, theirs = (
        {key: repr(each.default) for key, each in signature(getattr(home, name)).parameters.items()}
        for home in (model_selection, plain)
    )
    assert {k: v for k, v in ours.items() if k not in ("progress", "return_plan")} == theirs


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize(
    "resource", [{"min_resources": 35}, {"resource": "max_epochs", "max_resources": 4}], ids=str
)
def test_halving(resource, n_jobs):
    options = {"cv": 3, "factor": 2, "random_state": 0, **resource, **LOSS}
    ours = HalvingGridSearchCV(classifier(), MANY_RATES, n_jobs=n_jobs, **options).fit(X, Y)
    theirs = plain.HalvingGridSearchCV(classifier(), MANY_RATES, **options).fit(X, Y)
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    assert ours.best_params_ == theirs.best_params_ and ours.n_iterations_ > 1
    rows = np.repeat(range(len(ours.cv_results_["params"])), 3).tolist()
    assert [fit["candidate"] for fit in ours.plan_] == rows and ways(ours) == {"packed"}


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_under_a_configured_backend(backend):
    with joblib.parallel_config(backend=backend):
        search = HalvingGridSearchCV(
            classifier(), MANY_RATES, cv=3, factor=2, min_resources=35, n_jobs=2
        )
        assert np.isfinite(search.fit(X, Y).cv_results_["mean_test_score"]).all()


def test_workers_keep_the_seeds_and_the_errors():
    net = classifier(random_state=None, optimizer=torch.optim.SGD)
    grid = [{"lr": [0.1, 0.2, 1e300], "accumulate_batches": [1, 2]}, {"lr": [-1]}]
    results = []
    for kind, n_jobs in [(GridSearchCV, 2), (plain.GridSearchCV, 1)]:
        torch.manual_seed(0)
        with pytest.warns(FitFailedWarning, match="NonFiniteLossError"):
            results.append(kind(net, grid, cv=2, n_jobs=n_jobs, **LOSS).fit(X, Y))
    assert_same_results(*(search.cv_results_ for search in results))
    assert ways(results[0]) == {"packed", "one by one"}


def test_workers_return_ordinary_estimators():
    options = {"cv": 6, "return_estimator": True}
    ours = cross_validate(classifier(), X, Y, n_jobs=2, return_plan=True, **options)
    theirs = plain.cross_validate(classifier(), X, Y, **options)
    assert {fit["how"] for fit in ours["plan"]} == {"packed"}
    for net, expected in zip(ours["estimator"], theirs["estimator"], strict=True):
        assert vars(net).keys() == vars(expected).keys()
        np.testing.assert_allclose(net.predict_proba(X), expected.predict_proba(X), atol=1e-6)


@pytest.fixture
def checked_anew():
    search_clones_in_order.cache_clear()
    yield
    search_clones_in_order.cache_clear()


def test_another_order_of_clones_gives_plain_fits(monkeypatch, checked_anew):
    def cloning_twice(estimator, **options):
        clone(estimator, **options)
        return clone(estimator, **options)

    monkeypatch.setattr(f"{plain.GridSearchCV.__module__}.clone", cloning_twice)
    assert compare(classifier(), RATES).plan_ == []


@pytest.mark.parametrize("clones", [0, 2])
def test_another_number_of_clones_is_an_error(monkeypatch, clones):
    def cloning(estimator, **options):
        made = [clone(estimator, **options) for _ in range(clones)]
        return made[-1] if made else classifier()

    monkeypatch.setattr(f"{plain.cross_validate.__module__}.clone", cloning)
    with pytest.raises(RuntimeError, match="one clone per fit"):
        cross_validate(classifier(), X, Y, cv=2)
