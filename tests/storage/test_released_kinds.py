"""Every kind of estimator, as each format stored it, predicts as it did then, and resumes."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest

import netwrap
from tests.fixtures import kinds, stored

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(params=sorted(stored.FOLDER.glob("*/kinds")), ids=lambda path: path.parent.name)
def folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def expected(folder, kind):
    return json.loads((folder / "expected.json").read_text())[kind]


@pytest.mark.parametrize("kind", kinds.PICKLED)
def test_files_and_pickles_predict_as_they_did(folder, kind):
    opened = [pickle.loads((folder / f"{kind}.pkl").read_bytes())]
    if kind in kinds.FILES:
        case = kinds.case(kind)
        opened.append(case.estimator.load(folder / f"{kind}.pt"))
        opened.append(netwrap.load(folder / f"{kind}.pt", **case.for_load))
    then = expected(folder, kind)["outputs"]
    for estimator in opened:
        np.testing.assert_allclose(kinds.outputs(kind, estimator), then, 1e-5, 1e-5)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the folders' names hash bytecode")
@pytest.mark.parametrize("kind", kinds.RESUMED)
def test_an_unfinished_fit_is_found_and_ends_as_it_would_have(folder, kind):
    shutil.copytree(folder / "checkpoints", "checkpoints")
    estimator = kinds.case(kind, with_checkpoint=True).fit()
    checkpoint = stored.net_of(estimator).callbacks_["Checkpoint"]
    assert checkpoint.resumed_from_.name == "epoch-000002.pt"
    then = expected(folder, kind)["finished"]
    np.testing.assert_allclose(kinds.outputs(kind, estimator), then, 1e-3, 1e-4)
