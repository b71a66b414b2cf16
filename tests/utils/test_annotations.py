"""From Python 3.14 on, annotations may name what is imported only for type checkers."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV

import netwrap

USERS_CODE = """
from typing import TYPE_CHECKING

import torch
from torch import nn

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Augment, Callback

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from netwrap import Context


class Module(nn.Linear):
    def __init__(self, in_features: int, out_features: int, function: Callable = torch.tanh):
        super().__init__(in_features, out_features)
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.function(x))


class Optimizer(torch.optim.Adam):
    def step(self, closure: Callable | None = None):
        return super().step(closure)


class Counter(Callback):
    def __init__(self, start: Tensor | int = 0):
        self.start = start

    def on_epoch_end(self, ctx: Context) -> None:
        self.start += 1


class Net(NeuralNetClassifier):
    def __init__(self, extra: Tensor | None = None, **kwargs):
        super().__init__(**kwargs)
        self.extra = extra


def criterion(output: Tensor, y: Tensor) -> Tensor:
    return nn.functional.cross_entropy(output, y)


def jitter(X: Tensor) -> Tensor:
    return X + 0.01 * torch.randn_like(X)


net = Net(
    module=Module,
    criterion=criterion,
    optimizer=Optimizer,
    callbacks=[Counter(), Augment(jitter)],
    lr=0.1,
    max_epochs=5,
    random_state=0,
)
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="older Pythons refuse such code")
def test_names_for_type_checkers_are_never_looked_up(blobs, tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text(USERS_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    from annotated import net

    X, y = blobs
    search = GridSearchCV(net, {"module__function": [torch.tanh]}, cv=2, error_score="raise")
    fitted = search.fit(X, y).best_estimator_
    assert fitted.score(X, y) > 0.95
    fitted.save(tmp_path / "net.pt")
    np.testing.assert_array_equal(net.load(tmp_path / "net.pt").predict(X), fitted.predict(X))
    fitted.export(tmp_path / "net.pt2", X[:1])


def test_one_function_reads_all_signatures():
    root = Path(netwrap.__file__).parent
    callers = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node) == "inspect.signature"
    }
    assert callers == {"_utils/params.py"}
