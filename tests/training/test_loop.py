"""The loop against a plain PyTorch loop."""

import re
import traceback
from pathlib import Path

import numpy as np
import pytest
from torch import nn, optim

import netwrap
from netwrap.callbacks import Callback
from tests.support import Interrupt, classifier, stack
from tests.training.support import assert_same, plain_loop, unshuffled

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optim.SGD, {"momentum": 0.9}),
        (optim.Adam, {}),
        (optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}),
        (optim.Adam, {"amsgrad": True}),
        (optim.AdamW, {"weight_decay": 0.1}),
        (optim.Adadelta, {}),
        (optim.Adagrad, {}),
    ],
)
def test_equals_a_plain_loop(optimizer, options, blobs):
    module, settings = stack(), {f"optimizer__{key}": value for key, value in options.items()}
    net = unshuffled(module, optimizer=optimizer, lr=0.01, **settings).fit(*blobs)
    losses = plain_loop(module, optimizer(module.parameters(), lr=0.01, **options), *blobs)
    assert_same(net, module, losses)


def test_weights_clipping_groups_and_batch_norm_equal_a_plain_loop(blobs):
    X, y = blobs[0], np.minimum(blobs[1], 1)
    module, weight = stack(out_features=2, middle=[nn.BatchNorm1d(16)]), 0.1 + X[:, 4] ** 2
    net = unshuffled(
        module,
        optimizer=optim.SGD,
        optimizer__weight_decay=0.1,
        param_groups=[("*.bias", {"weight_decay": 0, "lr": 0.1})],
        clip_grad_norm=0.5,
        class_weight={0: 3, 1: 1},
    ).fit(X, y, weight)
    biases = [module[i].bias for i in (0, 1, 3)]
    groups = [{"params": [module[i].weight for i in (0, 1, 3)], "weight_decay": 0.1}]
    optimizer = optim.SGD([*groups, {"params": biases, "lr": 0.1}], lr=0.03)
    losses = plain_loop(module, optimizer, X, y, weight * np.where(y, 1, 3), clip=0.5)
    assert_same(net, module, losses)


def test_an_interrupt_outlasts_a_callback_that_fails_at_the_end(blobs):
    class Failing(Callback):
        def on_train_end(self, ctx):
            raise OSError("disk full")

    with pytest.raises(KeyboardInterrupt) as caught:
        classifier(callbacks=[Interrupt(), Failing()]).fit(*blobs)
    assert isinstance(caught.value.__cause__, OSError)
    with pytest.raises(OSError, match="disk full"):
        classifier(callbacks=[Failing()], max_epochs=1).fit(*blobs)


def test_the_way_of_a_batch_is_the_one_that_the_architecture_page_gives(blobs):
    source = str(Path(netwrap.__file__).parent)
    ways = []

    class Module(nn.Linear):
        def forward(self, X):
            frames = [
                each for each in traceback.extract_stack() if each.filename.startswith(source)
            ]
            ways.append([(Path(each.filename).relative_to(source), each.name) for each in frames])
            return super().forward(X)

    classifier(Module(5, 3), max_epochs=1).fit(*blobs)
    way = next(way for way in ways if "train_step" in dict(map(reversed, way)))
    page = (Path(source).parent / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| \d+ \| `(\S+)` \| `(?:\w+\.)?(\w+)` \|", page, re.MULTILINE)
    assert [(path.as_posix(), name) for path, name in way] == rows
