"""Which fits count as the same one."""

import ast
import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from sklearn.model_selection import ShuffleSplit
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from netwrap import Rows
from netwrap._storage.fingerprint import SAMPLED_ITEMS, fingerprint
from netwrap.callbacks import Checkpoint, EarlyStopping, LRScheduler
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

CELL = """
import functools
import torch
from torch import nn

SCALE = {"value": 2.0}

def activate(x, slope=0.1):
    return nn.functional.leaky_relu(x, slope) * SCALE["value"]

class Block(nn.Module):
    shift = 1.0

    @torch.enable_grad()
    def forward(self, x):
        return activate(x) + self.shift if x.ndim in {2, 3} and "a" in {"a", "b"} else x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block() for _ in range(2)])

    @functools.cached_property
    def width(self):
        return 11

    @property
    def depth(self):
        return 12
"""


def notebook_class(source=CELL):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Net"]


class Augmented(Dataset):
    def __init__(self, values, own_generator=False):
        self.values, self.lock = values, threading.Lock()
        self.rng = np.random.default_rng() if own_generator else np.random

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return self.values[row] + self.rng.normal() + torch.rand(1).item()


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def examples(last):
    """Things of every kind that differ, for each `last`, in one number."""
    values = np.arange(12.0).reshape(6, 2)
    values[-1, -1] = last
    tensor, module = torch.tensor(values), nn.Linear(2, 6, bias=False)
    module.weight.data = tensor
    module.register_forward_hook(lambda *args: None)
    long = np.zeros(3 * SAMPLED_ITEMS)
    long[1] = last  # not among the sampled items
    return [
        *(values, values.T, values.tolist(), values.astype(object), values.astype(str)),
        *(tensor, tensor.T, tensor.bfloat16(), tensor.to_sparse(), tensor[-1, -1], tensor[:, 1]),
        *(sp.csr_matrix(values), sp.coo_array(values), {"a": values, "b": None}, Rows((tensor,))),
        pd.DataFrame(values).astype("Float64"),
        pd.DataFrame({f"column {last}": [1]}),
        pd.Series(["a", str(last)], dtype="category"),
        pl.DataFrame(values),
        pl.Series([str(last)]),
        TensorDataset(tensor),
        Subset(TensorDataset(torch.arange(9)), [0, last]),
        DataLoader(TensorDataset(tensor), shuffle=True),
        DataLoader(TensorDataset(torch.zeros(9)), batch_size=last),
        *(Augmented(values), Augmented(values, True), Augmented(long), Stream(values)),
        *(module, nn.Sequential(nn.LazyLinear(last), nn.LazyBatchNorm1d()), nn.Dropout(last / 10)),
        *(lambda x: x * last, functools.partial(nn.Linear, last), {"x", "y", "z", str(last)}),
        ShuffleSplit(random_state=np.random.RandomState(last)),
        notebook_class(CELL.replace("2.0", str(last))),
        LRScheduler("LambdaLR", lr_lambda=lambda epoch: last),
    ]


def test_equal_content_has_one_fingerprint_and_other_content_another():
    for first, same, other in zip(examples(1), examples(1), examples(2), strict=True):
        assert fingerprint(first) == fingerprint(same), first
        assert fingerprint(first) != fingerprint(other), first


@pytest.mark.cpu
def test_fingerprints_are_the_same_in_another_process():
    code = "from tests.storage.test_fingerprint import *; print(*map(fingerprint, examples(1)))"
    environment = {**os.environ, "PYTHONHASHSEED": "123"}
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=root)
    assert printed.decode().split() == [fingerprint(each) for each in examples(1)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("leaky_relu", "elu"),
        ("slope=0.1", "slope=0.2"),
        ("shift = 1.0", "shift = 3.0"),
        ("+ self.shift", "- self.shift"),
        ("range(2)", "range(3)"),
        ("return 11", "return 13"),
        ("return 12", "return 13"),
    ],
)
def test_an_edit_of_the_code_counts(old, new):
    assert fingerprint(notebook_class(CELL.replace(old, new))) != fingerprint(notebook_class())


def test_comments_and_the_trip_to_a_worker_do_not_count(tmp_path):
    assert fingerprint(notebook_class("# note\n\n" + CELL)) == fingerprint(notebook_class())
    shipped = notebook_class(CELL.replace("functools.cached_property", "property"))
    before = fingerprint(shipped)
    assert fingerprint(cloudpickle.loads(cloudpickle.dumps(shipped))) == before
    values = np.arange(20.0).reshape(5, 4)
    np.save(tmp_path / "x.npy", np.asfortranarray(values))
    assert fingerprint(np.load(tmp_path / "x.npy", mmap_mode="r")) == fingerprint(values)


def test_an_array_on_disk_is_read_in_pieces():
    values = np.arange(2**23, dtype=np.float32).reshape(-1, 8)

    class OnDisk:
        chunks, shape, size, dtype = None, values.shape, values.size, values.dtype

        def __array__(self):
            raise MemoryError

        def __getitem__(self, rows):
            assert values[rows].size < values.size
            return values[rows]

    assert fingerprint(OnDisk()) == fingerprint(values)


def test_a_dataset_may_refer_to_itself():
    def looped(value):
        dataset = Stream([value])
        dataset.parts = [Stream(dataset)]
        return fingerprint(dataset)

    assert looped(1) == looped(1) != looped(2)


def test_a_dataset_s_files_count(tmp_path):
    class Files(Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, row):
            return (tmp_path / "row").read_text()

    found = set()
    for text in "aab":
        (tmp_path / "row").write_text(text)
        found.add(fingerprint(Files()))
    assert len(found) == 2


def test_what_makes_another_fit(blobs, tmp_path):
    X, y = blobs

    def folder(data=blobs, callbacks=(), fit=(), **params):
        callbacks = [("saver", Checkpoint(tmp_path)), *callbacks]
        net = classifier(callbacks=callbacks, **{"max_epochs": 1} | params).fit(*data, **dict(fit))
        return net.callbacks_["saver"].folder_

    same = folder(max_epochs=2, device="cpu", verbose=1, warm_start=True, callbacks__saver__keep=3)
    assert same == folder() == folder((X.copy(), y.copy()))
    others = [
        folder((X[::-1], y)),
        folder((X, y[::-1])),
        folder(fit={"sample_weight": y + 1}),
        folder(fit={"X_val": X, "y_val": y}),
        folder(lr=0.01),
        folder(random_state=1),
        folder(random_state=np.random.RandomState(1)),
        folder(random_state=np.random.RandomState(2)),
        folder(module__activation=nn.Tanh),
        folder(callbacks=[EarlyStopping()]),
        folder(callbacks=[EarlyStopping(patience=2)]),
        folder(callbacks=[EarlyStopping()], callbacks__EarlyStopping__patience=3),
    ]
    assert len({same, *others}) == len(others) + 1


def test_weights_set_after_initialize_count(blobs, tmp_path):
    def resumes(bias):
        net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], warm_start=True)
        next(net.initialize(*blobs).module_.parameters()).data[0] = bias
        return net.fit(*blobs).callbacks_["Checkpoint"].resumed_from_ is not None

    assert [resumes(bias) for bias in (1, 2, 1)] == [False, False, True]


LAID_OUT = """
import dataclasses

@dataclasses.dataclass
class Sizes:
    width: int = 3

class Net:
    sizes: Sizes = Sizes()

    def forward(self, x: int, mask, scale):
        class Local:
            depth: int = 2

        a, b = x + 1, x - 1
        total = max(a, b, scale)
        for item in mask:
            if item and a or not b:
                continue
            try:
                total += sum([each * a for each in item if each])
            except TypeError:
                break
            scale = a and b or total
        with mask as opened:
            a, b = b, a
        return a if total > scale else Local
"""


def with_a_line_for_each_name(source):
    tree = ast.parse(source)
    for line, node in enumerate(ast.walk(tree), 300):
        node.lineno = node.end_lineno = line
        node.col_offset = node.end_col_offset = 0
    return compile(tree, "cell", "exec")


@pytest.mark.parametrize(
    "source",
    [
        "# a comment\n" + LAID_OUT,
        "#\n" * 300 + LAID_OUT,
        LAID_OUT.replace("max(a, b, scale)", "max(\na,\nb,\nscale,\n)"),
        LAID_OUT.replace("a and b or total", "(a\nand b\nor total)"),
        LAID_OUT.replace("    continue", "    pass\n                continue"),
        with_a_line_for_each_name(LAID_OUT),
    ],
    ids=["comment", "comments", "call", "condition", "pass", "everything"],
)
def test_the_layout_of_code_does_not_count(source):
    assert fingerprint(notebook_class(source)) == fingerprint(notebook_class(LAID_OUT))


def test_each_edit_of_the_flow_counts():
    edits = [
        ("", ""),
        ("a, b = x", "b, a = x"),
        ("x + 1", "x + 1.0"),
        ("max(a, b,", "max(b, a,"),
        ("item and a or", "item or a and"),
        ("or not b", "or b"),
        ("continue", "break"),
        ("break", "continue"),
        ("TypeError", "ValueError"),
        ("a and b or total", "a and (b or total)"),
        ("            scale = a", "        scale = a"),
        ("b = b, a", "b = a, b"),
        ("    a, b = b, a", "    pass\n        a, b = b, a"),
        ("depth: int = 2", "depth: int = 4"),
    ]
    found = {fingerprint(notebook_class(LAID_OUT.replace(*edit))) for edit in edits}
    assert len(found) == len(edits)


def test_the_layout_of_an_item_s_class_does_not_count():
    def of(source):
        return fingerprint(Subset([notebook_class(source)()], [0]))

    assert of(LAID_OUT) == of(with_a_line_for_each_name(LAID_OUT))


class Scaled(nn.Module):
    def __init__(self, scale=1.0, activation=nn.Tanh, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(2, 2), activation())
        self.scale = scale

    def forward(self, x):
        return self.layers(x) * self.scale


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiler", [torch.jit.script, lambda x: torch.jit.trace(x, torch.ones(2))]
)
def test_torchscript_counts_by_its_weights_and_operations(compiler):
    modules = [Scaled(), Scaled(seed=1), Scaled(scale=2.0), Scaled(activation=nn.ReLU)]
    found = [fingerprint(compiler(module)) for module in modules]
    assert len(set(found)) == len(modules)
    assert fingerprint(compiler(Scaled()).eval()) == found[0]
