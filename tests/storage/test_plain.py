"""skops, and MLflow's scikit-learn flavour."""

import collections
import io
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from netwrap import NeuralNetEnsemble
from netwrap._storage import plain
from tests.fixtures import stored
from tests.support import classifier, stack, weights

skops = pytest.importorskip("skops.io")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 3)
        self.counts, self.owner = collections.defaultdict(list), [self]

    def forward(self, X):
        return self.head(self.lstm(X[..., None])[0][:, -1])


def round_trip(estimator):
    content = skops.dumps(estimator)
    names = skops.get_untrusted_types(data=content)
    members = zipfile.ZipFile(io.BytesIO(content)).namelist()
    assert all(name.endswith((".npy", ".json")) for name in members)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(pickle, "loads"), (pickle, "load"), (torch, "load")]:
            patch.delattr(owner, name)
        return skops.loads(content, trusted=names), names


@pytest.mark.parametrize("kind", [*stored.NETS, "pipeline"])
def test_every_kind_of_net_goes_on_exactly(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, data = stored.case(kind)
    if kind == "callbacks":
        net.callbacks[6].X_unlabeled = net.callbacks[6].X_unlabeled.to_numpy()
        data = stored.X, stored.LABELS
    twin, names = round_trip(net.fit(*data))
    own = [name for name in names if not name.startswith("tests.")]
    assert own == [f"netwrap.{type(stored.net_of(net)).__name__}"] * (kind != "subclass")
    assert stored.net_of(twin).history_ == stored.net_of(net).history_
    for _ in range(1 if kind == "pipeline" else 2):
        assert np.array_equal(stored.outputs(twin, data), stored.outputs(net, data))
        if kind != "pipeline":
            net.partial_fit(*data), twin.partial_fit(*data)


@pytest.mark.parametrize("module", [Recurrent, Recurrent(), stack(middle=[nn.BatchNorm1d(16)])])
def test_classes_and_instances_fitted_or_not(blobs, module):
    net = classifier(module, max_epochs=1, random_state=0)
    fresh, _ = round_trip(net)
    twin, names = round_trip(net.fit(*blobs))
    assert set(names) <= {"netwrap.NeuralNetClassifier", f"{__name__}.Recurrent"}
    for other in (twin, fresh.fit(*blobs), clone(twin).fit(*blobs)):
        assert np.array_equal(weights(other.module_), weights(net.module_))
    assert getattr(twin.module_, "owner", [twin.module_])[0] is twin.module_


def test_an_ensemble(blobs):
    ensemble = NeuralNetEnsemble(classifier(max_epochs=1), 2, folds=True).fit(*blobs)
    twin, names = round_trip(ensemble)
    assert names == ["netwrap.NeuralNetClassifier", "netwrap.NeuralNetEnsemble"]
    assert np.array_equal(twin.predict_proba(blobs[0]), ensemble.predict_proba(blobs[0]))


def test_your_own_class_must_be_trusted(blobs):
    content = skops.dumps(classifier(Recurrent, max_epochs=1).fit(*blobs))
    with pytest.raises(TypeError, match="Recurrent"):
        skops.loads(content, trusted=["netwrap.NeuralNetClassifier"])


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2.5, dtype=torch.bfloat16),
        torch.zeros(0, 3),
        torch.arange(6).reshape(2, 3).T,
        torch.arange(6.0)[4::5],
        torch.ones(1).expand(3),
        torch.tensor([1j]).conj(),
        torch.eye(2).to_sparse(),
        nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
def test_tensors_of_all_sorts(tensor):
    twin = plain.from_skops(*round_trip(plain.for_skops(tensor))[0])
    assert (type(twin), twin.requires_grad) == (type(tensor), tensor.requires_grad)
    torch.testing.assert_close(twin, tensor, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"skops_trusted_types": ["netwrap.NeuralNetClassifier"]},
        {"serialization_format": "cloudpickle"},
    ],
)
def test_mlflow_logs_and_reloads(blobs, tmp_path_factory, monkeypatch, in_pipeline, options):
    folder = tmp_path_factory.getbasetemp()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/models.db")
    mlflow = pytest.importorskip("mlflow")
    X, net = pd.DataFrame(blobs[0], columns=list("abcde")), classifier(max_epochs=2)
    model = (make_pipeline(StandardScaler(), net) if in_pipeline else net).fit(X, blobs[1])
    mlflow.set_experiment("models")  # MLflow remembers the experiment of an earlier test's store
    with mlflow.start_run():
        info = mlflow.sklearn.log_model(
            model, name="net", input_example=X[:2], pip_requirements=["netwrap"], **options
        )
    loaded = mlflow.sklearn.load_model(info.model_uri)
    assert np.array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert np.array_equal(mlflow.pyfunc.load_model(info.model_uri).predict(X), model.predict(X))
