"""Steps whose course leaves no mark on a tape, replayed and compiled, against ordinary steps."""

import contextlib
import dataclasses
import operator
import sys
import types

import pytest
import torch
from torch.nn import functional as F

from netwrap._capture import replay
from netwrap._training import capturing
from netwrap.callbacks import LRScheduler
from tests.capture import test_compile
from tests.capture.test_compile import (
    assert_same,
    classifier,
    custom,
    pytestmark,  # noqa: F401
    replayed,  # noqa: F401
)


@pytest.fixture(params=["replay", "compile"])
def runs_of(request, replayed, blobs, monkeypatch):  # noqa: F811
    """Expect a fast path to give the model of ordinary steps, and count the steps that it took."""
    monkeypatch.setattr(capturing, "is_traced", lambda: False, raising=False)

    def fit(make, why_not=None):
        if request.param == "compile":
            test_compile.fit_both(make, *blobs, warns=why_not)
            return replayed.runs
        reference = make().fit(*blobs)
        monkeypatch.setattr(replay, "_FEWEST_STEPS", 5)
        assert_same(make().fit(*blobs), reference, tolerance=0)
        return replayed.runs

    return fit


def factor(hidden):
    """It raises for some of the batches."""
    return torch.linalg.cholesky(hidden[:1, :1].detach().cos().sub(LIMIT))


LIMIT = 0.2


def catching(module, hidden):
    try:
        return hidden * factor(hidden)
    except torch.linalg.LinAlgError:
        return hidden


def catching_all(module, hidden):
    try:
        return hidden * factor(hidden)
    except:  # noqa: E722
        return hidden


def suppressing(module, hidden):
    with contextlib.suppress(RuntimeError):
        hidden = hidden * factor(hidden)
    return hidden


def catching_the_usual(module, hidden):
    try:
        return hidden * torch.linalg.cholesky(LIMIT - hidden[:1, :1].detach().cos())
    except torch.linalg.LinAlgError:
        return hidden


def catching_an_index(module, hidden):
    try:
        return hidden * F.embedding(hidden[0, 0].abs().long(), module.last.weight[:1]).cos()
    except IndexError:
        return hidden


@pytest.mark.parametrize(
    "middle", [catching, catching_all, suppressing, catching_the_usual, catching_an_index]
)
def test_an_error_that_the_module_catches(runs_of, middle):
    assert runs_of(lambda: classifier(custom(middle)), "may catch an error") == 0


def reshaping(module, hidden):
    try:
        return hidden.view(-1, 2, 4).relu().flatten(1)
    except RuntimeError as error:
        raise ValueError("The width must be 8.") from error


def cleaning_up(module, hidden):
    try:
        with torch.enable_grad():
            return hidden.softmax(1)
    finally:
        del hidden


@pytest.mark.parametrize("middle", [reshaping, cleaning_up])
def test_a_handler_that_no_value_can_reach_keeps_the_fast_path(runs_of, middle):
    assert runs_of(lambda: classifier(custom(middle))) > 0


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, scale):
        ctx.scale = scale
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.scale(gradient), None


def in_a_hook(scale):
    def middle(module, hidden):
        if hidden.requires_grad:
            hidden.register_hook(scale)
        return hidden

    return middle


def in_a_function(scale):
    return lambda module, hidden: Scaled.apply(hidden, scale)


def in_a_penalty(scale):
    def middle(module, hidden):
        with torch.enable_grad():
            inner = hidden.detach().requires_grad_()
            (slope,) = torch.autograd.grad(Scaled.apply(inner, scale).sin().sum(), inner)
        return hidden + slope

    return middle


@pytest.mark.parametrize("where", [in_a_hook, in_a_function, in_a_penalty])
@pytest.mark.parametrize("make", [torch.tensor, torch.DoubleTensor])
def test_a_value_that_the_backward_pass_reads(runs_of, where, make):
    middle = where(lambda gradient: gradient / make([gradient.norm()]))
    assert runs_of(lambda: classifier(custom(middle)), "reads a tensor's values") == 0


@pytest.mark.parametrize("where", [in_a_hook, in_a_function])
def test_a_constant_in_the_backward_pass_keeps_the_fast_path(runs_of, where):
    middle = where(lambda gradient: gradient * torch.tensor([0.5]) / gradient.norm())
    assert runs_of(lambda: classifier(custom(middle))) > 0


@dataclasses.dataclass
class Weights:
    beta: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


@dataclasses.dataclass
class Private:
    _beta: float = 1.0


@dataclasses.dataclass
class Nested:
    inner: Weights = dataclasses.field(default_factory=Weights)


class Config:
    __match_args__ = ("beta",)

    def __init__(self):
        self.beta = 1.0


def matched(config):
    match config:
        case Config(value):
            return value


def a_module():
    module = types.ModuleType("settings")
    module.beta = 1.0
    return module


def first(record):
    return dataclasses.astuple(record)[0]


def formatted(record):
    return float(repr(record).partition("=")[2].rstrip(")"))


GAIN_1 = 1.0
READERS = {  # a holder, how the module reads it, and the path to the value
    "astuple": (Weights, first, "beta"),
    "slots": (Slotted, first, "beta"),
    "private": (Private, first, "_beta"),
    "nested": (Nested, lambda record: first(record)[0], "inner.beta"),
    "match": (Config, matched, "beta"),
    "format": (lambda: types.SimpleNamespace(beta=1.0), formatted, "beta"),
    "a computed name": (a_module, lambda module: getattr(module, "ateb"[::-1]), "beta"),
    "globals": (lambda: sys.modules[__name__], lambda _: globals()[f"GAIN_{1}"], "GAIN_1"),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_annealed_value_that_no_code_names(runs_of, reader):
    new_holder, read, path = READERS[reader]
    parents, _, name = path.rpartition(".")

    def make():
        holder = new_holder()
        owner = operator.attrgetter(parents)(holder) if parents else holder

        def anneal(step):
            setattr(owner, name, 1.0 if step < 6 else 3.0)
            return 1.0

        anneal(0)
        schedule = LRScheduler("LambdaLR", "step", lr_lambda=anneal)
        return classifier(custom(lambda m, h: h * read(holder)), callbacks=[schedule])

    runs_of(make)
