"""What users stored with each format version opens whole, and goes on as it would have then."""

import io
import json
import pickle
import shutil
import sys

import joblib
import numpy as np
import pytest
import torch

import netwrap
from tests.fixtures import kinds, since_2, stored, unusual

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
OPENERS = {"pkl": lambda path: pickle.loads(path.read_bytes()), "joblib": joblib.load}


@pytest.fixture(params=sorted(stored.FOLDER.glob("*/stored")), ids=lambda path: path.parent.name)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def expected(folder, kind):
    return json.loads((folder / "expected.json").read_text())[kind]


def slack(kind):
    """A bias before BatchNorm has a gradient of pure rounding, which Adam blows up to a full step.

    So in eval mode, that module's outputs differ between processors once it has trained on.
    """
    return 2e-2 if kind == "subclass" else 1e-4


def assert_as_stored(estimator, folder, kind):
    data, then = stored.case(kind)[1], expected(folder, kind)
    np.testing.assert_allclose(stored.outputs(estimator, data), then["outputs"], 1e-5, 1e-6)
    assert list(stored.net_of(estimator).history_) == then["history"]
    if kind in stored.NETS:
        continued = stored.outputs(estimator.partial_fit(*data), data)
        np.testing.assert_allclose(continued, then["continued"], 1e-3, slack(kind))


@pytest.mark.parametrize("kind", stored.NETS)
def test_saved_files(folder, kind):
    assert_as_stored(stored.case(kind)[0].load(folder / f"{kind}.pt"), folder, kind)


@pytest.mark.parametrize("suffix", OPENERS)
@pytest.mark.parametrize("kind", sorted(set(stored.PICKLED) - {"unfitted", "parts"}))
def test_fitted_pickles(folder, kind, suffix):
    estimator = OPENERS[suffix](folder / f"{kind}.{suffix}")
    assert_as_stored(pickle.loads(pickle.dumps(estimator)), folder, kind)
    assert_as_stored(estimator, folder, kind)


@pytest.mark.parametrize("suffix", OPENERS)
def test_an_unfitted_pickle_fits(folder, suffix, request):
    if int(folder.parent.name[-1]) < 3:
        request.getfixturevalue("weighing_by_batch")
    net, data = OPENERS[suffix](folder / f"unfitted.{suffix}"), stored.case("classifier")[1]
    then = expected(folder, "classifier")["outputs"]
    np.testing.assert_allclose(stored.outputs(net.fit(*data), data), then, 1e-3, 1e-4)


def test_pickles_of_the_other_public_objects(folder):
    parts, now = OPENERS["pkl"](folder / "parts.pkl"), stored.parts()
    for name in ("history", "component", "functions", "searching"):
        assert parts[name] == now[name]
    for name in ("module", "rows", "batch", "error", "distances", "callbacks"):
        assert repr(parts[name]) == repr(now[name])
    assert parts["accumulator"].compute() == (torch.tensor(2.0), 3)
    assert isinstance(parts["history"], netwrap.History)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the folders' names hash bytecode")
@pytest.mark.parametrize("kind", stored.RESUMED)
def test_an_unfinished_fit_resumes_to_the_same_result(folder, kind):
    shutil.copytree(folder / "checkpoints", "checkpoints")
    (net, data), then = stored.case(kind), expected(folder, kind)
    assert net.fit(*data).callbacks_["Checkpoint"].resumed_from_.name == "epoch-000002.pt"
    np.testing.assert_allclose(stored.outputs(net, data), then["outputs"], 1e-3, slack(kind))
    for name, error in (("train_loss", 0), ("valid_loss", slack(kind)), ("lr", 0)):
        recorded = [row[name] for row in then["history"]]
        assert net.history_[:, name] == pytest.approx(recorded, 1e-3, error)


def assert_names_nothing_private(content):
    class Names(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    found = set()
    Names(io.BytesIO(content)).load()
    own = [name for name in found if name.startswith("netwrap")]
    assert own and [name for name in own if "._" in name] == []
    return own


@pytest.mark.parametrize("kind", sorted(set(stored.PICKLED) - {"unfitted", "ensemble"}))
def test_a_new_pickle_names_nothing_private(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    estimator, data = stored.case(kind)
    value = stored.parts() if kind == "parts" else estimator.fit(*data)
    assert_names_nothing_private(pickle.dumps(value))


@pytest.mark.parametrize("kind", kinds.PICKLED)
def test_a_new_pickle_of_any_kind_names_nothing_private(kind):
    assert_names_nothing_private(pickle.dumps(kinds.case(kind).fit()))


def test_a_new_pickle_of_a_search_over_tokens_names_nothing_private():
    search, data, _ = since_2.case("search")
    names = assert_names_nothing_private(pickle.dumps(search.fit(*data)))
    assert "netwrap.stored.PositionScorer" in names


def test_a_new_pickle_from_within_a_fit_names_nothing_private():
    accuracy = pytest.importorskip("torchmetrics").Accuracy("multiclass", num_classes=3)
    more = [netwrap.callbacks.Metric("hits", accuracy), netwrap.callbacks.Augment(torch.clone)]
    assert_names_nothing_private(unusual.pickled_mid_fit(more)[0])


@pytest.mark.cpu
def test_a_new_pickle_with_frozen_half_precision_names_nothing_private():
    frozen = torch.nn.Linear(3, 4).bfloat16().requires_grad_(False)
    net = netwrap.NeuralNetClassifier(torch.nn.Sequential(frozen, torch.nn.Linear(4, 3)))
    net.set_params(max_epochs=1).fit(stored.X, stored.LABELS)
    assert "netwrap.stored.cast_inputs" in assert_names_nothing_private(pickle.dumps(net))


@pytest.mark.parametrize("kind", stored.NETS)
def test_a_new_file_has_the_entries_of_its_format(kind, tmp_path, monkeypatch):
    def layout(content):
        parts = {key: content[key] for key in ("task", "schema", "progress", "features")}
        parts |= {"": content, **content["optimizers"], **content["callbacks"]}
        return {name: sorted(part) for name, part in parts.items()}

    monkeypatch.chdir(tmp_path)
    net, data = stored.case(kind)
    net.fit(*data).save("net.pt")
    new = torch.load("net.pt")
    kept = stored.FOLDER / f"format_{new['netwrap_format']}" / "stored" / f"{kind}.pt"
    assert kept.exists(), "A new format needs its fixtures: run python -m tests.fixtures"
    assert layout(new) == layout(torch.load(kept))


def test_a_pickle_of_a_later_release_says_so(monkeypatch):
    net, data = stored.case("regressor")
    with monkeypatch.context() as later:
        later.setattr("netwrap._storage.file.FORMAT_VERSION", 99)
        content = pickle.dumps(net.fit(*data))
    with pytest.raises(ValueError, match="newer format 99"):
        pickle.loads(content)


@pytest.mark.parametrize(
    "later", sorted(stored.FOLDER.glob("*/since_2")), ids=lambda x: x.parent.name
)
@pytest.mark.parametrize("kind", since_2.PICKLED)
def test_the_kinds_that_came_with_format_2(later, kind):
    estimator, data, needed = since_2.case(kind)
    opened, path = [OPENERS["pkl"](later / f"{kind}.pkl")], later / f"{kind}.pt"
    if kind in since_2.FILES:
        opened += [estimator.load(path), netwrap.load(path, **needed)]
    for each in opened:
        np.testing.assert_allclose(
            since_2.outputs(kind, each, data), expected(later, kind), 1e-4, 1e-5
        )


def unusual_folders(pattern):
    paths = sorted(stored.FOLDER.glob(f"*/unusual/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parts[-3]}-{x.stem}")


@unusual_folders("mid_fit.pkl")
def test_pickles_from_within_a_fit_predict_and_train_on(path):
    net, data = OPENERS["pkl"](path), stored.case("callbacks")[1]
    for each in (pickle.loads(pickle.dumps(net)), net):
        then = expected(path.parent, "mid_fit")
        np.testing.assert_allclose(stored.outputs(each, data), then, 1e-5, 1e-6)
        assert each.partial_fit(*data).n_iter_ == 3


@unusual_folders("*.skops")
def test_skops_files_predict_as_they_did(path):
    skops = pytest.importorskip("skops.io")
    estimator = skops.load(path, trusted=skops.get_untrusted_types(file=path))
    then = expected(path.parent, path.stem)
    np.testing.assert_allclose(kinds.outputs(path.stem, estimator), then, 1e-5, 1e-5)
