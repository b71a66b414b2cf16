"""What a file does far from the machine that wrote it."""

import functools
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.nn import functional as F

from netwrap import NeuralNet
from tests.export import cases
from tests.export.cases import TABLE, TOKENS, assert_same
from tests.export.test_files import opened


def branching(linear, x):
    def positive(x):
        return linear(x) + torch.ones(3, device=x.device)  # a private remark

    return torch.cond(x.abs().sum() > 0, positive, lambda x: -linear(x), (x,))  # a private remark


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_file_holds_nothing_of_the_source(suffix, tmp_path):
    net = NeuralNet(cases.Custom(branching, 3), device="cpu").initialize()
    path = tmp_path / f"net.{suffix}"
    net.export(path, TABLE[:1])
    content = path.read_bytes()
    if suffix == "pt2":
        with zipfile.ZipFile(path) as archive:
            content = b"".join(archive.read(entry) for entry in archive.filelist)
    for secret in (b"private remark", b".py", b"site-packages", b"linear(x)", bytes(tmp_path)):
        assert secret not in content
    assert_same(opened(path)[0](net.encode(TABLE)), net.predict(TABLE))


class MakesTensors(nn.Embedding):
    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        weights = torch.tensor([0.5, 1.0, 2.0]).to(tokens.device)
        logits = super().forward((tokens + positions) % 20).mean(1)
        logits = logits * weights + torch.ones_like(logits, device=tokens.device)
        return logits + torch.zeros(len(tokens), 1).to(logits)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_pt2_file_moves_to_another_device(device, tmp_path):
    net, X = cases.regressor(MakesTensors(20, 3), X=TOKENS, y=500 + TABLE[:, :3], device="cpu")
    path = tmp_path / "net.pt2"
    net.export(path, X[:1])
    by_method = torch.export.load(path).module().to(device)
    by_pass = move_to_device_pass(torch.export.load(path), device).module()
    for program in (by_method, by_pass):
        result = program(net.encode(X).to(device))
        assert (result.device.type, result.shape) == (device, (60, 3))
        if device != "meta":
            assert_same(result.cpu(), net.predict(X))


@pytest.mark.slow
def test_a_recurrent_layer_starts_from_zeros_on_the_new_device(tmp_path):
    net, X = cases.CASES["lstm"]()
    net.export(tmp_path / "net.pt2", X[:1])
    program = torch.export.load(tmp_path / "net.pt2").module().to("meta")
    assert program(net.encode(X).to("meta")).is_meta


class Lookups(nn.Module):
    """Each column of ids goes through another kind of lookup."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 3, padding_idx=-1)
        self.bag = nn.EmbeddingBag(20, 3)
        self.table = nn.Parameter(torch.randn(20, 3))

    def forward(self, ids):
        return (
            self.embedding(ids[:, 0])
            + self.bag(ids[:, 1:2])
            + self.table.index_select(0, ids[:, 2])
            + self.table.gather(0, ids[:, 3:4].expand(-1, 3))
            + F.one_hot(ids[:, 4], 20).float() @ self.table
            + self.table[ids[:, 5]]
        )


def test_onnx_refuses_the_ids_that_torch_refuses(tmp_path):
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

    module = Lookups()
    path = tmp_path / "net.onnx"
    NeuralNet(module, device="cpu").initialize().export(path, TOKENS[:1])
    run, _ = opened(path)
    for column, value in np.ndindex(6, 3):
        ids = torch.tensor(TOKENS[:4])
        ids[2, column] = (-1, -20, 20)[value]
        if column == 5 and ids.min() < 0:  # plain indexing counts from the back in torch too
            assert_same(run(ids), module(ids))
            continue
        with pytest.raises((IndexError, RuntimeError)):
            module(ids)
        with pytest.raises((Fail, InvalidArgument)):
            run(ids)
    ids = torch.arange(20)[:, None].repeat(1, 6)
    assert_same(run(ids), module(ids))


def flattened(x):
    return x.view(len(x), -1)


def decorated(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class Lengths(nn.Linear):
    """Calls `len` in a decorated method, a static method and a function of its file."""

    @decorated
    def forward(self, x):
        return super().forward(self.scaled(flattened(x))) + torch.zeros(len(x), 1).to(x)

    @staticmethod
    def scaled(x):
        return x * x.new_ones(len(x), 1)


def test_len_leaves_the_number_of_rows_free(tmp_path):
    net, X = cases.classifier(Lengths(5, 3))
    net.export(tmp_path / "net.pt2", X[:1], "predict_proba")
    assert_same(opened(tmp_path / "net.pt2")[0](net.encode(X)), net.predict_proba(X))
    assert "forward" not in vars(net.module_)
