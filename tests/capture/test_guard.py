"""State outside plain Python objects: a compiled step follows it or steps aside, never lags."""

import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import logging
import multiprocessing
import os
import pathlib
import sys
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetClassifier
from tests.capture.test_compile import (
    FULL_STEPS,
    AtSteps,
    attending,
    classifier,
    convolutional,
    custom,
    fit_both,
    pytestmark,  # noqa: F401
    replayed,  # noqa: F401
)

LARGE = 200_000  # 1.6 MB


def item(holder):
    """Return a function that reads the first item, and one that changes it."""
    return lambda: float(holder[0]), lambda: holder.__setitem__(0, 3)


def attribute(holder):
    return lambda: holder.value, lambda: setattr(holder, "value", 3.0)


def as_tensor(size, convert):
    values = np.ones(size)
    return lambda: convert(values)[:8], lambda: values.fill(3)


def array_behind_a_tensor():
    values = np.ones(LARGE)
    tensor = torch.from_numpy(values)
    return lambda: tensor[:8], lambda: values.fill(3)


def tensor_behind_an_array(size):
    tensor = torch.ones(size)
    return item(tensor.numpy())[0], lambda: tensor.fill_(3)


def tensor_in_a_list():
    tensor = torch.ones(())
    return lambda: torch.tensor([tensor]), lambda: tensor.fill_(3)


def list_in_an_array():
    values = np.array([[1.0], None], dtype=object)
    return lambda: values[0][0], item(values[0])[1]


def bound_method():
    settings = {"factor": 1.0}
    get = settings.get
    return lambda: get("factor"), lambda: settings.update(factor=3.0)


def read_only_view():
    values = {0: 1.0}
    return item(types.MappingProxyType(values))[0], item(values)[1]


def weak_reference():
    holder = nn.Identity()
    holder.value, reference = 1.0, weakref.ref(holder)
    return lambda: reference().value, attribute(holder)[1]


def context_variable():
    variable = contextvars.ContextVar("factor", default=1.0)
    return variable.get, lambda: variable.set(3.0)


def environment():
    os.environ["FACTOR"] = "1"
    return lambda: float(os.getenv("FACTOR")), lambda: os.environ.update(FACTOR="3")


def imported_inside():
    def read():
        from experiment_settings import value

        return value

    sys.modules["experiment_settings"].value = 1.0
    return read, attribute(sys.modules["experiment_settings"])[1]


def cached_settings(size):
    settings = functools.lru_cache(size)(lambda: {0: 1.0})
    return lambda: settings()[0], item(settings())[1]


def sparse_matrix():
    matrix = sp.csr_array(np.ones((1, LARGE)))
    return lambda: float(matrix.data[0]), lambda: matrix.data.fill(3)


STATE = {  # with the warning, if the step is not compiled
    "large array": (lambda: item(np.ones(LARGE)), "array"),
    "large array as a tensor": (lambda: as_tensor(LARGE, torch.from_numpy), "array"),
    "large array copied": (lambda: as_tensor(LARGE, torch.tensor), "array"),
    "small array as a tensor": (lambda: as_tensor(8, torch.as_tensor), None),
    "array behind a tensor": (array_behind_a_tensor, None),
    "tensor behind a small array": (lambda: tensor_behind_an_array(8), None),
    "tensor behind a large array": (lambda: tensor_behind_an_array(2 * LARGE), "array"),
    "tensor in a list": (tensor_in_a_list, "reads a tensor's values"),
    "list in an array": (list_in_an_array, None),
    "sparse matrix": (sparse_matrix, "array"),
    "series": (lambda: item(pd.Series([1.0])), "cannot be watched"),
    "array.array": (lambda: item(array.array("d", [1])), "cannot be watched"),
    "bytearray": (lambda: item(bytearray([1])), "bytearray"),
    "ctypes": (lambda: attribute(ctypes.c_double(1)), "c_double"),
    "shared value": (lambda: attribute(multiprocessing.Value("d", 1)), "cannot be watched"),
    "read-only view": (read_only_view, "mappingproxy"),
    "context variable": (context_variable, "ContextVar"),
    "bound method": (bound_method, None),
    "weak reference": (weak_reference, None),
    "cache": (lambda: cached_settings(None), None),
    "bounded cache": (lambda: cached_settings(4), None),
    "environment": (environment, None),
    "imported inside": (imported_inside, None),
}


@pytest.mark.parametrize("case", STATE)
def test_a_change_is_never_missed(replayed, blobs, monkeypatch, case):  # noqa: F811
    monkeypatch.setenv("FACTOR", "1")
    monkeypatch.setitem(sys.modules, "experiment_settings", types.ModuleType("experiment_settings"))
    state, warning = STATE[case]

    def make(steps=(7,)):
        read, change = state()
        changing = AtSteps(lambda module, ctx: change(), steps)
        return classifier(custom(lambda m, h: h * read()), callbacks=[changing])

    net = fit_both(make, *blobs, warns=warning)
    assert replayed.runs == (0 if warning else FULL_STEPS - 1)
    assert net.history_[-1, "train_loss"] != pytest.approx(
        make(steps=()).fit(*blobs).history_[-1, "train_loss"], rel=1e-6
    )


def test_a_large_array_compiles_as_a_tensor_made_once(replayed, blobs):  # noqa: F811
    def make():
        values = np.ones(LARGE)
        table = torch.from_numpy(values)

        def criterion(output, target):
            return F.cross_entropy(output * table[target, None], target)

        return classifier(criterion=criterion, callbacks=[AtSteps(lambda m, c: values.fill(3))])

    fit_both(make, *blobs)
    assert (replayed.runs, replayed.recordings) == (FULL_STEPS - 1, 2)


y = weight = np.zeros(LARGE)  # as in a script, whose globals have the names of attributes
LOG = logging.getLogger(__name__)


class Kind(enum.IntEnum):
    WIDE = 2


@dataclasses.dataclass(slots=True)
class Settings:
    kind: Kind = Kind.WIDE
    scale: object = np.float32(2)
    rest: tuple = (slice(8), ..., torch.float64, torch.device("cpu"), b"", pathlib.Path("."))
    pair: tuple = collections.namedtuple("Pair", "low high")(1, 2)
    squash: object = functools.partial(torch.clamp, min=-1)


def everyday(module, hidden):
    LOG.debug("a step")
    settings = module.settings
    hidden = settings.squash(hidden[:, settings.rest[0]]) * float(np.sqrt(settings.scale))
    return hidden * int(settings.kind) * settings.pair.high + module.first.weight.mean()


def test_values_that_cannot_change_or_are_not_read_compile(replayed, blobs):  # noqa: F811
    class Own(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y) + 0 * super().get_loss(y_pred, batch)

    def make():
        module = custom(everyday, settings=Settings(), unread=bytearray(1))
        return classifier(module, Own, random_state=np.random.RandomState(0), batch_size=8192)

    fit_both(make, np.tile(blobs[0], (110, 1)).astype(float), np.tile(blobs[1], 110))
    assert replayed.runs == FULL_STEPS - 1


def parametrized():
    wrappers = nn.utils.parametrizations
    return nn.Sequential(
        wrappers.weight_norm(nn.Linear(5, 8)), wrappers.spectral_norm(nn.Linear(8, 3))
    )


@pytest.mark.parametrize("module", [attending, convolutional, parametrized])
def test_torchs_layers_hold_nothing_that_cannot_be_watched(replayed, blobs, module):  # noqa: F811
    fit_both(lambda: classifier(module, optimizer=torch.optim.SGD), *blobs)
    assert replayed.runs == FULL_STEPS
