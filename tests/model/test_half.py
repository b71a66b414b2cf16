import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet
from netwrap.callbacks import Checkpoint, Freeze, WeightAveraging
from tests.model.test_module_loss import bert, gpt, net, own_loss, plain_loop
from tests.support import Interrupt, classifier, weights

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.xdist_group("transformers"),
]

IDS = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0))


def with_backbone(dtype=torch.bfloat16):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU())
    return nn.Sequential(backbone.to(dtype).requires_grad_(False).eval(), nn.Linear(16, 3))


def types(module, trained):
    return {p.dtype for p in module.parameters() if p.requires_grad == trained}


@pytest.mark.filterwarnings("error::netwrap.NetwrapWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_backbone_keeps_its_type_and_the_head_trains_in_float32(dtype, blobs, path):
    X, y = map(torch.tensor, blobs)
    module = with_backbone(dtype)
    params = {"optimizer": torch.optim.SGD, "lr": 0.1, "batch_size": None, "max_epochs": 2}
    fitted = classifier(module, **params).fit(X, y)
    features = module[0](X.to(dtype)).float()
    head = plain_loop(module[1], [lambda head: F.cross_entropy(head(features), y)])
    fitted.save(path, frozen=False)
    for each in (
        fitted,
        pickle.loads(pickle.dumps(fitted)),
        classifier(module, **params).load(path),
    ):
        assert types(each.module_, trained=False) == {dtype}
        torch.testing.assert_close(each.forward(X), head(features))
        torch.testing.assert_close(each.module_(X), head(features))
    torch.testing.assert_close(fitted.to_module("predict_proba")(X), head(features).softmax(1))


def test_mixed_precision_keeps_it_too_and_a_full_precision_casts_it(blobs, path):
    for precision, dtype in {"bf16-mixed": "bfloat16", "64": "float64", "32": "float32"}.items():
        fitted = classifier(with_backbone(), precision=precision).fit(*blobs)
        assert types(fitted.module_, trained=False) == {getattr(torch, dtype)}
        assert fitted.score(*blobs) > 0.9
    expected = fitted.predict_proba(blobs[0])
    for frozen in (True, False):
        fitted.save(path, frozen=frozen)  # as every file was before frozen weights kept their type
        loaded = classifier(with_backbone()).load(path)
        np.testing.assert_array_equal(loaded.predict_proba(blobs[0]), expected)


def test_it_is_exported_in_float32(blobs, tmp_path):
    import onnxruntime

    X = blobs[0]
    fitted = classifier(with_backbone()).fit(*blobs)
    fitted.export(tmp_path / "net.onnx", X, "predict_proba")
    assert types(fitted.module_, trained=False) == {torch.bfloat16}
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: X})
    np.testing.assert_allclose(found, fitted.predict_proba(X), atol=0.02)


def test_weights_that_thaw_are_averaged(blobs):
    callbacks = [Freeze("0.1.*", until_epoch=2), WeightAveraging()]
    assert classifier(with_backbone(), callbacks=callbacks).fit(*blobs).score(*blobs) > 0.9


def test_weights_that_thaw_train_in_float32_and_resume(blobs, tmp_path):
    class Stop(Interrupt):
        run_stage = "report"

        def on_batch_end(self, ctx, batch, output):
            if ctx.epoch == 3:
                raise KeyboardInterrupt

    def make(folder, *more):
        callbacks = [Freeze("0.1.*", until_epoch=2), Checkpoint(tmp_path / folder, resume=True)]
        return classifier(with_backbone(), callbacks=[*callbacks, *more], lr=1e-5, max_epochs=4)

    whole = make("whole").fit(*blobs)
    norm, thawed, *_ = whole.module_[0]
    assert (norm.weight.dtype, thawed.weight.dtype) == (torch.bfloat16, torch.float32)
    assert (whole.module_[0][1].weight != with_backbone()[0][1].weight).float().mean() > 0.9
    with pytest.raises(KeyboardInterrupt):
        make("broken", Stop()).fit(*blobs)
    resumed = make("broken").fit(*blobs)
    np.testing.assert_array_equal(weights(resumed.module_), weights(whole.module_))


def test_a_new_head_gets_its_input_in_float32_too(blobs):
    fitted = classifier(with_backbone(), warm_start=True).fit(*blobs)
    fitted.module_[1] = nn.Linear(16, 3)
    assert fitted.fit(*blobs).score(*blobs) > 0.9


def test_lora_on_a_half_precision_model_trains_as_in_a_plain_loop():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    module = get_peft_model(gpt().bfloat16(), config)
    fitted = net(module, shuffle=False).fit(IDS, IDS)
    assert types(fitted.module_, trained=False) == {torch.bfloat16}
    reference = plain_loop(module, [own_loss(IDS, IDS)])
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-6)
    assert fitted.predict(IDS).logits.dtype == np.float32


@pytest.mark.parametrize("trained", ["classifier", "q_lin", "LayerNorm", "word_embeddings", "bias"])
def test_any_part_of_a_half_precision_model_may_train(trained):
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0)
    module = bert("DistilBertForSequenceClassification", num_labels=3, **rates).bfloat16()
    for name, weight in module.named_parameters():
        weight.requires_grad = trained in name
    y = IDS[:, 0] % 3
    with pytest.warns(UserWarning, match="half-precision"):
        fitted = net(module).fit(IDS, y)
    assert types(fitted.module_, trained=True) == {torch.float32}
    assert fitted.module_.distilbert.embeddings.position_embeddings.weight.dtype == torch.bfloat16
    reference = plain_loop(copy.deepcopy(module).float(), [own_loss(IDS, y)])
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-3)
    torch.testing.assert_close(fitted.module_(IDS).logits, reference(IDS).logits, atol=2e-3, rtol=0)


class Int8Linear(nn.Module):
    """Holds its weight as quantizing libraries do: as a frozen parameter of bytes."""

    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.detach().abs().max() / 127
        self.weight = nn.Parameter((linear.weight / scale).round().char(), requires_grad=False)
        self.register_buffer("scale", scale.half())

    def forward(self, X):
        assert self.weight.dtype == torch.int8 and self.scale.dtype == torch.float16
        return F.linear(X, (self.weight * self.scale).to(X.dtype))


@pytest.mark.parametrize("precision", ["auto", "32"])
def test_a_quantized_model_that_refuses_casts_trains_its_adapters(precision):
    from peft import LoraConfig, get_peft_model

    base = bert("DistilBertForMaskedLM", dropout=0, attention_dropout=0)
    base.vocab_transform = Int8Linear(base.vocab_transform)
    base.is_quantized = True
    with pytest.raises(ValueError, match="quantized"):
        base.float()
    module = get_peft_model(base, LoraConfig(target_modules=["q_lin"]))
    reference = plain_loop(base, [own_loss(IDS, IDS)])
    for each in (base, module):
        params = {"optimizer": torch.optim.SGD, "lr": 0.1, "max_epochs": 2, "shuffle": False}
        fitted = NeuralNet(each, criterion="module", precision=precision, **params).fit(IDS, IDS)
        np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-6)
