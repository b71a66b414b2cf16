"""`export`: what the files give, what they hold, and what is refused."""

import json
import logging
import subprocess
import sys
import zipfile

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from netwrap import CheckpointEnsemble, NeuralNet, NeuralNetGAN, pack_sequences, pad_sequences
from netwrap._export import file
from netwrap._utils.nested import leaves
from tests.export import cases
from tests.export.cases import CASES, IMAGES, LABELS, TABLE, TOKENS, assert_same, called

QUICK_ONNX = {"one column", "large mean", "dict", "table ensemble"}
QUICK_PT2 = {"multilabel", "len", "general", "heads", "tuple", "quantiles", "only categories"}
SERVER = """
import json, sys
sys.modules["torch"] = sys.modules["netwrap"] = sys.modules["sklearn"] = None
import numpy as np, onnxruntime

X, results = np.load("X.npy"), {}
for name in ("predict", "predict_proba"):
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["netwrap"])
    for n_rows in (1, 10_000):
        (result,) = session.run(about["outputs"], {about["inputs"][0]: X[:n_rows]})
        is_label = about["method"] == "predict"
        results[f"{name} {n_rows}"] = np.array(about["classes"])[result] if is_label else result
np.savez("results.npz", **results)
"""


def opened(path):
    """Return the file as a function of what `encode` gives, and its metadata."""
    if path.suffix == ".pt2":
        extra = {"netwrap": ""}
        module = torch.export.load(path, extra_files=extra).module()
        return lambda inputs: called(module, inputs), json.loads(extra["netwrap"])
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["netwrap"])
    assert [x.name for x in session.get_inputs()] == about["inputs"]
    assert [x.name for x in session.get_outputs()] == about["outputs"]

    def run(inputs):
        arrays = (x.numpy() for x in leaves(inputs))
        return session.run(None, dict(zip(about["inputs"], arrays, strict=True)))

    return run, about


def formats(name):
    yield pytest.param(name, "pt2", marks=[pytest.mark.slow] * (name not in QUICK_PT2))
    yield pytest.param(name, "onnx", marks=[pytest.mark.slow] * (name not in QUICK_ONNX))


@pytest.fixture
def pt2(tmp_path):
    return tmp_path / "net.pt2"


def test_onnxruntime_serves_without_netwrap_or_torch(tmp_path, capfd):
    net, X = cases.classifier()
    for method in ("predict", "predict_proba"):
        net.export(tmp_path / f"{method}.onnx", X[:1], method)
    assert capfd.readouterr() == ("", "") and not logging.root.manager.disable
    assert {each.name for each in tmp_path.iterdir()} == {"predict.onnx", "predict_proba.onnx"}
    assert b"cases.py" not in (content := (tmp_path / "predict.onnx").read_bytes())
    assert b"site-packages" not in content
    X = np.random.default_rng(1).normal(size=(10_000, 5)).astype(np.float32)
    np.save(tmp_path / "X.npy", X)
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)
    with np.load(tmp_path / "results.npz") as results:
        for n_rows in (1, 10_000):
            shares = net.predict_proba(X[:n_rows])
            assert_same(results[f"predict_proba {n_rows}"], shares)
            clear = np.diff(np.sort(shares))[:, -1] > 1e-5  # rounding may break a tie
            labels = results[f"predict {n_rows}"]
            np.testing.assert_array_equal(labels[clear], net.predict(X[:n_rows])[clear])


@pytest.mark.parametrize(("name", "suffix"), [each for name in CASES for each in formats(name)])
def test_a_file_from_one_row_serves_any_number(name, suffix, tmp_path):
    (net, X), path = CASES[name](), tmp_path / f"net.{suffix}"
    for method in cases.methods(net)[-1 if suffix == "onnx" and name in QUICK_ONNX else 0 :]:
        net.export(path, cases.rows(X, [0]), method)
        run, about = opened(path)
        assert about["method"] == method
        for some in (cases.rows(X, [7]), cases.rows(X, np.arange(120) % 60)):
            assert_same(run(net.encode(some)), cases.expected(net, some, method))


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("denoiser", np.tile(IMAGES, (2, 3))),
        ("lstm", np.tile(TOKENS, 3)),
        ("pooled", np.tile(IMAGES, (2, 3))[..., :13, :]),
        pytest.param("gru", TOKENS[:, :1], marks=pytest.mark.slow),
        pytest.param("attention", np.tile(TOKENS, 2), marks=pytest.mark.slow),
        pytest.param(
            "bert",
            {"input_ids": np.tile(TOKENS, 2), "attention_mask": np.tile(cases.MASK, 2)},
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lengths_and_image_sizes_may_vary(name, other, suffix, tmp_path):
    (net, X), path = CASES[name](), tmp_path / f"net.{suffix}"
    net.export(path, cases.rows(X, [0]), method := cases.methods(net)[-1])
    assert_same(opened(path)[0](net.encode(other)), getattr(net, method)(other))


def test_without_torchs_private_loops_a_recurrent_net_has_one_length(pt2, monkeypatch):
    monkeypatch.delattr(torch.export, "_patches", raising=False)
    monkeypatch.setitem(sys.modules, "torch.export._patches", None)
    net, X = CASES["lstm"]()
    net.export(pt2, X[:1], "predict_proba")
    assert_same(opened(pt2)[0](net.encode(X)), net.predict_proba(X))


def test_a_size_on_which_the_module_branches_is_fixed(tmp_path):
    def pool(linear, x):
        return linear(x.mean(1) if x.shape[1] < 50 else x.amax(1))

    net, X = cases.custom(pool, X=TABLE[:, None] * np.arange(4)[:, None])
    net.export(tmp_path / "net.onnx", X[:1], "predict_proba")
    assert onnxruntime.InferenceSession(tmp_path / "net.onnx").get_inputs()[0].shape[1:] == [4, 5]


def test_the_metadata_names_classes_columns_inputs_and_outputs(pt2):
    days = np.array(["2020-01-01", "2021-02-03"], "datetime64[D]")[np.arange(60) % 2]
    net, X = cases.classifier(X=pd.DataFrame(TABLE, columns=list("abcdé")), y=days)
    net.export(pt2, X)
    assert opened(pt2)[1] == {
        "method": "predict",
        "inputs": ["input"],
        "outputs": ["predict"],
        "classes": ["2020-01-01", "2021-02-03"],
        "feature_names": list("abcdé"),
    }
    with zipfile.ZipFile(pt2) as archive:  # torch would store the example
        assert not any(np.float32(TABLE[0]).tobytes() in archive.read(x) for x in archive.filelist)
    for name, key, names in [
        ("dict", "inputs", ["amounts", "user"]),
        ("tuple", "inputs", ["input_0", "input_1"]),
        ("heads", "outputs", ["predict_0", "predict_1_sign"]),
    ]:
        net, X = CASES[name]()
        net.export(pt2, X)
        assert opened(pt2)[1][key] == names


def encoded_by_a_server(frame, encoding):
    """The rules of docs/tables.md, for numbers and text."""
    numbers, categories = [], []
    for column in encoding["columns"]:
        values = frame[column["name"]]
        if "labels" in column:
            codes = {label: code for code, label in enumerate(column["labels"], 1)}
            categories.append([codes.get(x, column["other"]) for x in values.fillna("")])
        else:
            z = (values.clip(*column["bounds"]) - column["center"]) / column["scale"]
            numbers.append((z / np.sqrt(1 + (z / 3) ** 2)).fillna(0))
            numbers += [values.isna() & column["learned_gaps"]] * column["has_gaps"]
    return torch.tensor(np.array(numbers, np.float32).T), torch.tensor(categories).T


@pytest.mark.parametrize("name", ["table", "table ensemble"])
def test_a_server_can_encode_a_table_from_the_metadata(name, pt2):
    net, X = CASES[name]()
    net.export(pt2, X[:1], "predict_proba")
    run, about = opened(pt2)
    assert about["inputs"] == ["numbers", "categories"] and about["feature_names"] == list(X)
    new = X.assign(town=X["town"].replace("Rome", "Kyiv"))
    if name == "table":
        inputs = encoded_by_a_server(new, about["encoding"])
    else:
        assert about["encoding"][0] != about["encoding"][1]
        each = [encoded_by_a_server(new, encoding) for encoding in about["encoding"]]
        inputs = tuple(torch.stack(same, 1) for same in zip(*each, strict=True))
    assert_same(run(inputs), net.predict_proba(new))


def test_mixed_precision_is_exported_in_float32(pt2):
    net, X = cases.classifier(precision="bf16-mixed")
    before = net.predict_proba(X)
    net.export(pt2, X, "predict_proba")
    result = opened(pt2)[0](net.encode(X))
    assert_same(result, net.module_.cpu()(torch.tensor(X).float()).softmax(1))
    np.testing.assert_allclose(result.detach(), before, atol=0.03)


def test_an_example_may_be_a_loader_and_nothing_changes(pt2):
    net, X = cases.classifier(cases.Squeezed, y=LABELS == "ant")
    before, state = net.predict_proba(X), torch.get_rng_state()
    net.export(pt2, DataLoader(TensorDataset(torch.tensor(X)), 7, shuffle=True), "predict_proba")
    assert torch.equal(torch.get_rng_state(), state) and "len" not in vars(cases)
    np.testing.assert_array_equal(net.predict_proba(X), before)
    assert_same(opened(pt2)[0](net.encode(X)), before)


def test_a_pretrained_module_finds_its_casts_in_the_export(pt2):
    module = nn.Sequential(nn.Embedding(20, 2), nn.Flatten(), nn.Linear(12, 1))
    net = NeuralNet(module).initialize()
    net.export(pt2, TOKENS[:1].astype(float))
    assert_same(opened(pt2)[0](torch.tensor(TOKENS)), module(torch.tensor(TOKENS)))
    assert_same(net.predict(TOKENS.astype(float)), module(torch.tensor(TOKENS)))


def test_checkpoints_count_by_their_weights(pt2, tmp_path):
    nets = [cases.classifier(random_state=seed)[0] for seed in range(3)]
    nets.append(cases.classifier(y=np.where(LABELS == "ant", "asp", LABELS))[0])
    paths = [tmp_path / f"{i}.pt" for i in range(4)]
    for net, path in zip(nets, paths, strict=True):
        net.save(path)
    CheckpointEnsemble(nets[0], paths[:3], weights=[0, 1, 3]).fit().export(
        pt2, TABLE[:1], "predict_proba"
    )
    mean = (nets[1].predict_proba(TABLE) + 3 * nets[2].predict_proba(TABLE)) / 4
    assert_same(opened(pt2)[0](torch.tensor(TABLE).float()), mean)
    with pytest.raises(ValueError, match="different classes"):
        CheckpointEnsemble(nets[0], paths).fit().export(pt2, TABLE[:1])


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_a_tagger_of_uneven_rows_gives_padded_rows(method, pt2):
    X = [row[: 2 + i % 5] for i, row in enumerate(TOKENS)]
    y, settings = [LABELS[row] for row in X], {"loader__collate_fn": pad_sequences}
    net, _ = cases.classifier(nn.Embedding(20, 3), X=X, y=y, predict_batch_size=3, **settings)
    net.export(pt2, X[:8], method)
    for got, row in zip(opened(pt2)[0](net.encode(X)), getattr(net, method)(X), strict=True):
        assert_same(got[: len(row)], np.searchsorted(net.classes_, row) if row.ndim == 1 else row)


@pytest.mark.slow
def test_a_language_model_leaves_its_cache_behind(pt2):
    from transformers import GPT2Config, GPT2LMHeadModel

    module = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    net = NeuralNet(module).initialize()
    net.export(pt2, {"input_ids": TOKENS[:1]})
    run, about = opened(pt2)
    assert about["outputs"] == ["logits"]
    assert_same(run(net.encode({"input_ids": TOKENS})), net.predict({"input_ids": TOKENS}))


@pytest.mark.hardware
def test_graphs_have_a_module_but_no_file(pt2):
    from torch_geometric.data import Data
    from torch_geometric.nn import global_mean_pool

    class Pooled(nn.Linear):
        def forward(self, graph):
            return super().forward(global_mean_pool(graph.x, graph.batch))

    graphs = [Data(x=torch.randn(2 + i % 3, 5)) for i in range(60)]
    net, _ = cases.classifier(Pooled(5, 3), X=graphs)
    assert_same(net.to_module("predict_proba")(net.encode(graphs)), net.predict_proba(graphs))
    with pytest.raises(ValueError, match="only tensors"):
        net.export(pt2, graphs)


def test_a_gan_exports_from_noise_to_rows(pt2):
    gan, _ = cases.fitted(NeuralNetGAN, 100 + TABLE, None, latent_dim=4)
    gan.export(pt2, np.zeros((1, 4)), "sample")
    noise = torch.randn(9, 4, generator=torch.Generator().manual_seed(3))
    assert_same(opened(pt2)[0](noise), gan.sample(9, random_state=3))


@pytest.mark.parametrize(
    ("function", "cause", "remedy"),
    [
        (
            lambda f, x: f(x) if x.sum() > 0 else -f(x),
            r"control flow(.|\n)*cases.py, line \d+",
            lambda f, x: torch.where(x.sum(1, True) > 0, f(x), -f(x)),
        ),
        (
            lambda f, x: f(torch.from_numpy(np.tanh(x.cpu().numpy())).to(x)),
            "NumPy",
            lambda f, x: f(x.tanh()),
        ),
        (
            lambda f, x: torch.stack([f(row) for row in x]),
            "number of rows",
            lambda f, x: f(x),
        ),
        (
            lambda f, x: f(x) * (1 if x.shape[0] < 500 else 2),
            "number of rows",
            lambda f, x: f(x),
        ),
        (
            lambda f, x: f(x + torch.randn_like(x)),
            "random in eval mode",
            lambda f, x: f(x + torch.randn_like(x) if f.training else x),
        ),
        (
            lambda f, x: f(x) * (2 if x.shape[0] == 1 else 1),
            "differ from the estimator's by up to",
            lambda f, x: f(x),
        ),
    ],
    ids=["if", "numpy", "loop", "large batches", "noise", "one row"],
)
def test_what_cannot_be_exported_is_named_and_leaves_no_file(
    function, cause, remedy, tmp_path, capfd
):
    net, X = cases.custom(function)
    (old := tmp_path / "old.pt2").write_bytes(b"older")
    for path in (old, tmp_path / "new.onnx")[: 1 + ("control" in cause)]:
        with pytest.raises(ValueError, match=f"Cannot export {path.name}: .*{cause}"):
            net.export(path, X[:1], "predict_proba")
    assert list(tmp_path.iterdir()) == [old] and old.read_bytes() == b"older"
    assert capfd.readouterr() == ("", "")
    net, X = cases.custom(remedy)
    net.export(old, X[:1], "predict_proba")
    assert_same(opened(old)[0](net.encode(X)), net.predict_proba(X))


def test_a_dropout_that_ignores_eval_mode_is_left_out_as_in_predict(pt2):
    net, X = cases.custom(lambda f, x: f(F.dropout(x)))
    inputs = net.encode(X)
    without_dropout = F.linear(inputs, *(p.cpu() for p in net.module_.parameters())).softmax(1)
    assert_same(net.to_module("predict_proba")(inputs), without_dropout)
    net.export(pt2, X[:1], "predict_proba")
    assert_same(opened(pt2)[0](inputs), without_dropout)


def test_an_overridden_method_fails_the_check(pt2):
    net, X = cases.fitted(cases.Doubled, TABLE, TABLE[:, 0])
    with pytest.raises(ValueError, match="overridden method"):
        net.export(pt2, X[:1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_zeroes_its_padding_only_in_predict_is_found_without_padded_rows(pt2):
    net, X = cases.classifier(cases.Attention, X=TOKENS, module__nested=True)
    with pytest.raises(ValueError, match="enable_nested_tensor=False"):
        net.export(pt2, X[:1], "predict_proba")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["operation", "float64"])
def test_what_only_onnx_lacks_goes_into_a_pt2_file(name, pt2):
    if name == "float64":
        net, X = cases.classifier(cases.Convolutional, X=IMAGES, module__pooled=1, precision="64")
    else:
        net, X = cases.custom(lambda f, x: f(torch.special.i0e(x)))
    with pytest.raises(ValueError, match=r"lacks an operation(.|\n)*(i0e|Conv)"):
        net.export(pt2.with_suffix(".onnx"), X[:1])
    net.export(pt2, X[:1])
    assert list(pt2.parent.iterdir()) == [pt2]


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 3)

    def forward(self, packed):
        return self.rnn(packed)[1][0]


def test_input_that_is_no_tensor_is_refused(pt2):
    net, X = cases.classifier(Packed, X=TABLE[..., None], loader__collate_fn=pack_sequences)
    assert_same(net.to_module("predict_proba")(net.encode(X)), net.predict_proba(X))
    with pytest.raises(ValueError, match="only tensors.*PackedSequence"):
        net.export(pt2, X)


class ByLength(cases.Recurrent):
    def __init__(self, packs):
        super().__init__()
        self.packs = packs

    def forward(self, tokens, lengths):
        x = self.embedding(tokens)
        if self.packs:
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, False)
            return self.out(self.rnn(packed)[1][0][0])
        return self.out(self.rnn(x)[0][torch.arange(len(x)), lengths - 1])


@pytest.mark.slow
def test_packing_is_named_and_its_remedy_gives_the_same_results(pt2):
    X = {"tokens": TOKENS, "lengths": cases.MASK.sum(1)}
    net, _ = cases.classifier(ByLength, X=X, module__packs=True)
    before = net.predict_proba(X)
    with pytest.raises(ValueError, match="packed sequence"):
        net.export(pt2, X)
    net.module_.packs = False
    net.export(pt2.with_suffix(".onnx"), cases.rows(X, [0]), "predict_proba")
    assert_same(opened(pt2.with_suffix(".onnx"))[0](net.encode(X)), before)


class AnyKeys(nn.Linear):
    def forward(self, **columns):
        return super().forward(sum(columns.values()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_torchscript_and_odd_keys_are_named(pt2):
    net, X = cases.classifier(torch.jit.script(nn.Linear(5, 3)))
    with pytest.raises(ValueError, match="TorchScript"):
        net.export(pt2, X)
    net, X = cases.classifier(AnyKeys(5, 3), X={"my column": TABLE})
    with pytest.raises(ValueError, match="Python names"):
        net.export(pt2, X)
    net.export(pt2, {"my_column": TABLE})
    assert_same(opened(pt2)[0](net.encode({"my_column": TABLE})), cases.expected(net, X, "predict"))


def test_bad_arguments_are_refused_before_any_tracing(tmp_path, monkeypatch):
    net, X = cases.classifier()
    monkeypatch.delattr(torch.export, "export")
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        net.export(tmp_path / "net.pt", X)
    with pytest.raises(FileNotFoundError, match="folder"):
        net.export(tmp_path / "missing" / "net.pt2", X)
    with pytest.raises(ValueError, match="no rows"):
        net.export(tmp_path / "net.pt2", X[:0])
    monkeypatch.setattr(file, "_LARGEST_ONNX", 100)
    with pytest.raises(ValueError, match="2 GB"):
        net.export(tmp_path / "net.onnx", X)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"pip install .*\[onnx\]"):
        net.export(tmp_path / "net.onnx", X)
    assert not list(tmp_path.iterdir())
