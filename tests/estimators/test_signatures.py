import inspect
import pydoc
import re

import pandas as pd
import pytest

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetGAN, NeuralNetRegressor

ESTIMATORS = [NeuralNet, NeuralNetClassifier, NeuralNetRegressor, NeuralNetGAN]


def section(cls, title):
    text = inspect.getdoc(cls).split(f"{title}\n{'-' * len(title)}\n")[1].split("\n\n")[0]
    return {entry.split()[0]: entry for entry in re.split(r"\n(?=\S)", text)}


@pytest.mark.parametrize("cls", ESTIMATORS)
def test_help_describes_every_parameter_in_order_with_its_default(cls):
    described, signature = section(cls, "Parameters"), inspect.signature(cls).parameters
    assert [name.lstrip("*") for name in described] == list(signature)
    shown = pydoc.render_doc(cls)
    for name, entry in described.items():
        head, *text = entry.splitlines()
        assert text and text[0].strip() in shown
        default = signature[name.lstrip("*")].default
        if default is None:
            assert "optional" in head or "default=None" in head
        elif default is not inspect.Parameter.empty:
            assert getattr(default, "__name__", str(default)) in head.split("default=")[1]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("cls", ESTIMATORS)
def test_help_describes_the_attributes_that_a_fit_sets(cls, blobs):
    net = cls(max_epochs=1).fit(pd.DataFrame(blobs[0], columns=list("abcde")), blobs[1])
    fitted = {name for name in dir(net) if name.endswith("_") and not name.startswith("_")}
    assert fitted == set(section(cls, "Attributes")) - {"columns_"}  # of a table module alone
