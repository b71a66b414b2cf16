"""`netwrap.load` gives back the estimator that was saved, or says what it needs."""

import functools
import io
import os
import pickle
import re
import sys
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedShuffleSplit
from torch import nn
from torch.nn import functional as F

import netwrap
from netwrap import NeuralNetClassifier
from netwrap import callbacks as cb
from netwrap._storage import plain
from tests.fixtures import stored
from tests.fixtures.since_2 import TwoHeads
from tests.storage.test_plain import round_trip
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Own(nn.Module):
    def __init__(self, in_features, out_features, width=4):
        super().__init__()
        self.first, self.last = nn.Linear(in_features, width), nn.Linear(width, out_features)

    def forward(self, X):
        return self.last(F.elu(self.first(X)))


class Lion(torch.optim.SGD):
    pass


def load_quietly(path, **params):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return netwrap.load(path, **params)


@pytest.mark.parametrize(
    "params",
    [
        {"module__activation": nn.Mish, "module__dropout": np.float64(0.25), "precision": "64"},
        {"module__activation": nn.LeakyReLU(0.3), "class_weight": {0: 2.0, 1: 1, 2: 1}},
        {"module__activation": functools.partial(nn.ELU, alpha=0.5), "criterion": F.cross_entropy},
        {"criterion": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1)},
        {"criterion": nn.CrossEntropyLoss, "criterion__weight": torch.tensor([1.0, 2, 3])},
        {"optimizer": torch.optim.SGD, "optimizer__momentum": 0.9, "module__hidden": range(3, 5)},
        {
            "param_groups": [("*.bias", {"lr": 0.1})],
            "module__out_features": netwrap.Infer("out_features"),
        },
        {"valid_split": StratifiedShuffleSplit(1, random_state=0), "scoring": ["accuracy"]},
        {
            "callbacks": [
                ("rate", cb.LRScheduler(torch.optim.lr_scheduler.StepLR, step_size=1)),
                cb.EarlyStopping(restore_best=False),
                cb.WeightAveraging(),
                cb.Mixup(0.4),
            ],
            "callbacks__rate__gamma": 0.5,
        },
    ],
)
def test_known_parameters_come_back_and_train_as_before(blobs, path, params):
    net = classifier(max_epochs=2, **params).fit(*blobs)
    net.save(path)
    loaded = load_quietly(path)
    assert (
        type(loaded) is NeuralNetClassifier
        and loaded.get_params().keys() == net.get_params().keys()
    )
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
    assert np.array_equal(weights(clone(loaded).fit(*blobs).module_), weights(net.module_))
    for each in (net, loaded):
        each.partial_fit(*blobs)
    assert np.array_equal(weights(loaded.module_), weights(net.module_))


@pytest.mark.parametrize("kind", ["regressor", "net", "gan", "sequences"])
def test_each_kind_of_estimator(path, kind):
    net, data = stored.case(kind)
    net.fit(*data).save(path)
    loaded = load_quietly(path, **({"module": stored.Bag} if kind == "sequences" else {}))
    assert type(loaded) is type(net)
    for _ in range(2):
        assert np.array_equal(stored.outputs(loaded, data), stored.outputs(net, data))
        net.partial_fit(*data), loaded.partial_fit(*data)


VALUES = st.recursive(
    st.none() | st.integers() | st.just("é") | st.binary() | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.frozensets(st.integers())
        | st.dictionaries(st.sampled_from([plain.TAG, "a", 1, None, (1, 2)]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(VALUES)
def test_any_plain_value_comes_back(value):
    twice = plain.decode(plain.for_file({"x": [value, value]})["params"]["x"])
    assert twice == [value, value] and type(twice[0]) is type(value)


def test_the_error_names_all_that_predictions_need_and_no_more(blobs, path):
    def loss(y_pred, y):
        return F.cross_entropy(y_pred, y)

    net = classifier(Own, module__width=7, criterion=loss, optimizer=Lion, max_epochs=1)
    net.fit(*blobs).save(path)
    with pytest.raises(ValueError, match=r"load\(path, module=\.\.\.\).*criterion.*Lion"):
        netwrap.load(path)
    bare = load_quietly(path, module=Own)
    for net_without in (bare, clone(bare), pickle.loads(pickle.dumps(bare))):
        with pytest.raises(ValueError, match=r"load\(path, criterion=\.\.\., optimizer=\.\.\.\)"):
            net_without.partial_fit(*blobs)
    assert np.array_equal(bare.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
    bare.save(again := path.with_name("again.pt"))
    with pytest.raises(ValueError, match=r"optimizer \(Lion\)"):
        load_quietly(again, module=Own, criterion=loss).partial_fit(*blobs)
    for optimizer in (Lion, torch.optim.Adam):
        other = load_quietly(again, module=Own, criterion=None, optimizer=optimizer)
        assert other.partial_fit(*blobs).n_iter_ == 2
    whole = load_quietly(path, module=Own, criterion=loss, optimizer=Lion).partial_fit(*blobs)
    assert np.array_equal(weights(whole.module_), weights(net.partial_fit(*blobs).module_))


class Tempered(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(start))

    def forward(self, y_pred, y):
        return F.cross_entropy(y_pred / self.temperature, y)


def subclass_of(criterion):
    return type("Mine", (criterion,), {})


def net_with_own_loss(kind, X, y):
    """Return a net, its targets, and the parameters that its file lacks."""
    regressor = functools.partial(netwrap.NeuralNetRegressor, max_epochs=1)
    if kind == "learned":
        return classifier(criterion__start=2.0, max_epochs=1), y, {"criterion": Tempered}
    if kind == "one against the rest":
        return classifier(max_epochs=1), y, {"criterion": subclass_of(nn.BCEWithLogitsLoss)}
    if kind == "poisson":
        return regressor(), y, {"criterion": subclass_of(nn.PoissonNLLLoss)}
    if kind == "gaussian":
        return regressor(), y, {"criterion": subclass_of(nn.GaussianNLLLoss)}
    if kind == "large setting":
        net = regressor(criterion=lambda y_pred, y, unused: F.mse_loss(y_pred.ravel(), y.ravel()))
        return net, y, {"criterion": net.criterion, "criterion__unused": np.ones(10**5)}
    heads = {"kind": Tempered().requires_grad_(False), "price": nn.MSELoss}
    net = netwrap.NeuralNet(TwoHeads, loss_weights={"price": 2}, max_epochs=1)
    return net, {"kind": y, "price": X[:, 0]}, {"criterion": heads}


@pytest.mark.parametrize(
    "kind", ["learned", "one against the rest", "poisson", "gaussian", "large setting", "heads"]
)
def test_only_training_asks_for_a_loss_of_one_s_own(blobs, path, kind):
    X = blobs[0][:, :3]
    net, y, lacking = net_with_own_loss(kind, X, blobs[1])
    net.set_params(**lacking).fit(X, y).save(path)
    given = {"module": TwoHeads} if kind == "heads" else {}
    bare = load_quietly(path, **given)
    for use in (bare.partial_fit, bare.fit, bare.evaluate):
        with pytest.raises(ValueError, match=r"does not hold criterion.*netwrap\.load"):
            use(X, y)
    bare.save(again := path.with_name("again.pt"))
    method = "predict_proba" if hasattr(net, "classes_") else "predict"
    for loaded in (bare, load_quietly(again, **given)):
        np.testing.assert_equal(getattr(loaded, method)(X), getattr(net, method)(X))
    whole = load_quietly(path, **given, **lacking).partial_fit(X, y)
    assert np.array_equal(weights(whole.module_), weights(net.partial_fit(X, y).module_))


def test_an_ensemble_predicts_without_its_loss(blobs, path):
    ensemble = netwrap.NeuralNetEnsemble(classifier(criterion=Tempered, max_epochs=1), 2)
    ensemble.fit(*blobs).save(path)
    bare = load_quietly(path)
    bare.save(again := path.with_name("again.pt"))
    for loaded in (bare, load_quietly(again)):
        assert np.array_equal(loaded.predict_proba(blobs[0]), ensemble.predict_proba(blobs[0]))
    for train in (bare.fit, bare.estimators_[1].partial_fit):
        with pytest.raises(ValueError, match=r"load\(path, estimator__criterion=\.\.\.\)"):
            train(*blobs)
    assert load_quietly(path, estimator__criterion=Tempered).fit(*blobs).score(*blobs) > 0.5


def test_a_module_instance_is_needed(blobs, path):
    net = classifier(stack(), max_epochs=1).fit(*blobs)
    net.save(path)
    with pytest.raises(ValueError, match=r"module \(an instance of Sequential\)"):
        netwrap.load(path)
    assert np.array_equal(weights(load_quietly(path, module=stack()).module_), weights(net.module_))


def test_what_only_training_needs_is_asked_for_by_training(blobs, path):
    callbacks = [cb.PseudoLabel(np.ones((9000, 5))), stored.Crash()]
    net = classifier(max_epochs=1, callbacks=callbacks, callbacks__PseudoLabel__threshold=0.5)
    net.set_params(scoring=lambda net, X, y: 0.0).fit(*blobs).save(path)
    loaded = load_quietly(path)
    assert loaded.score(*blobs) == net.score(*blobs)
    for twin in (loaded, pickle.loads(pickle.dumps(loaded))):
        with pytest.raises(ValueError, match=r"scoring \(.*lambda.*callbacks \(an array\)"):
            twin.partial_fit(*blobs)
    loaded.save(io.BytesIO())
    loaded = load_quietly(path, callbacks=callbacks, scoring=None)
    assert loaded.callbacks_["PseudoLabel"].threshold == 0.5


def test_a_subclass_is_needed(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, data = stored.case("subclass")
    net.set_params(callbacks=None).fit(*data).save(path)
    with pytest.raises(ValueError, match=r"estimator_class \(Distilled\), module \(Block\)"):
        netwrap.load(path)
    loaded = load_quietly(path, estimator_class=stored.Distilled, module=stored.Block)
    assert loaded.evaluate(*data) == net.evaluate(*data)


def test_parameters_set_after_the_fit(blobs, path):
    net = classifier(max_epochs=1).fit(*blobs)
    net.set_params(module__hidden=(3, 3), module__dropout=0.5, batch_size=7).save(path)
    loaded = load_quietly(path, max_epochs=3)
    assert (loaded.get_params()["module__hidden"], loaded.batch_size) == ((16,), 7)
    assert loaded.max_epochs == 3 and loaded.score(*blobs) == net.score(*blobs)


def test_stored_parameters_do_nothing_in_load(blobs, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = classifier(max_epochs=1).fit(*blobs)
    callbacks = [cb.Checkpoint("kept", resume=True), cb.TensorBoard("logs"), cb.WandB("project")]
    net.set_params(callbacks=callbacks, device="cuda:7", distributed=True, compile=True).save(path)
    loaded = load_quietly(path)
    assert loaded.device == "auto" and list(loaded.callbacks_) == [
        "Checkpoint",
        "TensorBoard",
        "WandB",
    ]
    assert loaded.predict(blobs[0]).shape == (300,) and os.listdir() == ["net.pt"]


def test_a_checkpoint_opens(blobs, tmp_path):
    net = classifier(max_epochs=2, callbacks=[cb.Checkpoint(tmp_path)]).fit(*blobs)
    loaded = load_quietly(net.callbacks_["Checkpoint"].folder_ / "epoch-000002.pt")
    assert loaded.callbacks[0].dirname == tmp_path and loaded.score(*blobs) == net.score(*blobs)


@pytest.mark.parametrize("kind", ["classifier", "regressor", "net", "gan", "callbacks"])
def test_format_1_is_read_off_its_layers(kind):
    folder, (net, data) = stored.FOLDER / "format_1" / "stored", stored.case(kind)
    loaded = load_quietly(folder / f"{kind}.pt")
    assert type(loaded) is type(net)
    with pytest.raises(ValueError, match=r"criterion \(None, if it was the default\)"):
        loaded.partial_fit(*data)
    expected = stored.outputs(net.load(folder / f"{kind}.pt"), data)
    assert np.array_equal(stored.outputs(loaded, data), expected)


def test_format_1_says_what_to_pass():
    folder = stored.FOLDER / "format_1" / "stored"
    with pytest.raises(ValueError, match=r"estimator_class=\.\.\., teacher=\.\.\., module=\.\.\."):
        netwrap.load(folder / "subclass.pt")
    net, data = stored.case("subclass")
    loaded = load_quietly(folder / "subclass.pt", estimator_class=type(net), **net.get_params())
    assert loaded.evaluate(*data) == net.load(folder / "subclass.pt").evaluate(*data)
    with pytest.raises(ValueError, match="(?s)another architecture.*pass those of the saved net"):
        netwrap.load(folder / "classifier.pt", module__hidden=(9,))


@pytest.fixture
def content(blobs):
    net = classifier(max_epochs=1, callbacks=[cb.WeightAveraging()]).fit(*blobs)
    net.save(buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), "cpu")


def instance(maker, *arguments, state=None):
    return {plain.TAG: ({plain.TAG: maker}, arguments, state, (), ())}


@pytest.mark.parametrize(
    "value",
    [
        {plain.TAG: "this.s"},
        {plain.TAG: "torch.nn.functional.torch"},
        {plain.TAG: "netwrap.load"},
        {plain.TAG: "sklearn.model_selection.cross_validate"},
        instance("netwrap.MLP", 10**6, 10**6),
        instance("__newobj__", {plain.TAG: "torch.nn.ReLU"}, state={"forward": None}),
        bytearray,
    ],
)
def test_a_name_in_the_file_is_neither_imported_nor_called(content, path, value):
    content["estimator"]["params"]["module__activation"] = value
    torch.save(content, path)
    with pytest.raises(ValueError, match="is damaged"):
        netwrap.load(path)
    assert "this" not in sys.modules


def places(node, depth, at=()):
    for key, item in node.items() if isinstance(node, dict) and depth else ():
        yield (*at, key)
        yield from places(item, depth - 1, (*at, key))


@pytest.mark.parametrize("wrong", [..., "text", [[1]], pytest.param(-7, marks=pytest.mark.slow)])
def test_a_wrong_or_missing_entry_is_refused_or_changes_no_prediction(blobs, content, path, wrong):
    torch.save(content, path)
    expected, refused = netwrap.load(path).predict_proba(blobs[0]), 0
    for *keys, last in list(places(content, 2)):
        node = functools.reduce(dict.get, keys, content)
        before = node.pop(last)
        node.update({} if wrong is ... else {last: wrong})
        torch.save(content, path)
        node[last] = before
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = netwrap.load(path)
        except ValueError as error:
            assert re.match(re.escape(str(path)), str(error)), (keys, last)
            refused += 1
        else:
            assert np.array_equal(loaded.predict_proba(blobs[0]), expected), (keys, last)
    assert refused > 30


class Noting(NeuralNetClassifier):
    def load(self, path):
        self.was_loaded = True
        return super().load(path)


def test_a_subclass_s_own_load_runs(blobs):
    Noting(max_epochs=1).fit(*blobs).save(buffer := io.BytesIO())
    loaded = netwrap.load(io.BytesIO(buffer.getvalue()), estimator_class=Noting)
    assert loaded.was_loaded and loaded.n_iter_ == 1


def test_the_layer_of_a_saved_transformer(blobs, path):
    transformer = netwrap.NeuralNetTransformer(classifier(max_epochs=1), "1").fit(*blobs)
    transformer.estimator_.save(path)
    loaded = netwrap.NeuralNetTransformer(FrozenEstimator(netwrap.load(path)), "1")
    for twin in (loaded.fit(blobs[0][:1]), round_trip(transformer)[0]):
        assert np.array_equal(twin.transform(blobs[0]), transformer.transform(blobs[0]))


@pytest.mark.parametrize(
    ("params", "method"),
    [
        ({"quantiles": np.array([0.1, 0.9])}, lambda net, X: net.predict_quantiles(X)),
        ({"criterion": nn.GaussianNLLLoss}, lambda net, X: net.predict(X, return_std=True)),
    ],
)
def test_uncertain_regressors(blobs, path, params, method):
    net = netwrap.NeuralNetRegressor(max_epochs=1, **params).fit(*blobs)
    net.save(path)
    for twin in (load_quietly(path), round_trip(net)[0]):
        assert np.array_equal(method(twin, blobs[0]), method(net, blobs[0]))
