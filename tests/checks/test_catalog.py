import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from torch import nn

import netwrap
from netwrap import NeuralNetEnsemble, NeuralNetTransformer
from netwrap._checks.catalog import NAMES, OF_OUTPUT, OF_TRAINING
from tests.checks.support import QUIET, refused
from tests.support import classifier, stack

pytestmark = QUIET
ROOT = Path(netwrap.__file__).parent


def test_each_name_is_one_check_and_the_manual_has_a_row_for_it():
    on_dry_run = [check.__name__ for check in OF_OUTPUT + OF_TRAINING]
    assert list(NAMES[: len(on_dry_run)]) == on_dry_run
    source = "".join(path.read_text() for path in ROOT.rglob("*.py") if path.name != "catalog.py")
    assert [name for name in NAMES[len(on_dry_run) :] if f'"{name}"' not in source] == []
    page = (ROOT.parent / "docs" / "promises.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|(.*)$", page, re.MULTILINE)
    assert [name for name, _ in rows] == list(NAMES)
    assert [name for name, text in rows if "warning" in text] == []


@pytest.mark.parametrize("skipped", [["softmax_axis"], ("batch_first", "softmax_axis"), "all"])
def test_a_check_can_be_skipped(skipped, blobs):
    net = classifier(stack(nn.Softmax(0)), max_epochs=1, skip_checks=["batch_first"])
    with refused("softmax_axis"):
        net.fit(*blobs)
    assert net.set_params(skip_checks=skipped).fit(*blobs).n_iter_ == 1


@pytest.mark.parametrize(
    ("skipped", "message"),
    [(["batchfirst"], "Did you mean 'batch_first'"), ("batch_first", "a list"), (True, "a list")],
)
def test_a_wrong_name_is_refused(skipped, message, blobs):
    for estimator in (
        classifier(skip_checks=skipped),
        NeuralNetEnsemble(classifier(), skip_checks=skipped),
        netwrap.TabularClassifier(skip_checks=skipped),
    ):
        with pytest.raises(ValueError, match=message):
            estimator.fit(*blobs)


@pytest.mark.parametrize("wrapper", [NeuralNetEnsemble, NeuralNetTransformer])
def test_a_wrapper_passes_its_own_on(wrapper, blobs):
    net = classifier(stack(nn.Softmax(0)), max_epochs=1, skip_checks=["batch_first"])
    with refused("softmax_axis"):
        wrapper(net).fit(*blobs)
    fitted = wrapper(net, skip_checks=["softmax_axis"]).fit(*blobs)
    inner = getattr(fitted, "estimators_", None) or [fitted.estimator_]
    assert inner[0].skip_checks == ["batch_first", "softmax_axis"]
    assert net.skip_checks == ["batch_first"]


def test_a_module_that_only_predicts_is_refused_each_time_until_the_check_is_skipped(blobs):
    net = classifier(stack(nn.Softmax(0)), classes=[0, 1, 2]).initialize()
    for _ in range(2):
        with refused("softmax_axis"):
            net.predict(blobs[0])
    assert net.set_params(skip_checks=["softmax_axis"]).predict(blobs[0]).shape == (300,)


def test_a_continued_fit_takes_other_checks_to_skip(blobs):
    net = classifier(max_epochs=1, warm_start=True).fit(*blobs)
    assert net.set_params(skip_checks="all").fit(*blobs).n_iter_ == 2


def test_a_table_estimator_stores_it(path):
    X = pd.DataFrame({"x": np.linspace(0, 1, 60)})
    model = netwrap.TabularRegressor(n_members=2, max_epochs=2, skip_checks=["time_order"])
    clone(model).fit(X, X["x"]).save(path)
    assert netwrap.load(path).skip_checks == ["time_order"]
