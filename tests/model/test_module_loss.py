import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetClassifier, pad_sequences
from netwrap._utils.accumulators import Collector
from netwrap._utils.nested import leaves
from netwrap.callbacks import Checkpoint, EarlyStopping, Metric
from tests.support import Interrupt, weights
from tests.tasks.test_positions import Items, padded, sentences

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.xdist_group("transformers"),
]


def gpt(vocabulary=20):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": vocabulary}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"), 0)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, eos_token_id=0))


def bert(kind, **options):
    import transformers

    sizes = {"vocab_size": 20, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16}
    return getattr(transformers, kind)(transformers.DistilBertConfig(**sizes, **options))


def net(module, **params):
    defaults = {"max_epochs": 2, "lr": 0.1, "batch_size": 16, "optimizer": torch.optim.SGD}
    return NeuralNet(module, **{"criterion": "module", "random_state": 0} | defaults | params)


def plain_loop(module, steps, epochs=2):
    module = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for step in steps * epochs:
        optimizer.zero_grad()
        step(module).backward()
        optimizer.step()
    return module.eval()


def own_loss(ids, labels):
    return lambda module: module(ids, labels=labels).loss


@pytest.mark.cpu
@pytest.mark.parametrize("form", ["padded", "ragged", "dicts", "inside"])
def test_a_causal_model_trains_on_its_own_loss(form):
    X, module = sentences(48)[0], gpt()
    ids, labels = padded(X, 0), padded(X, -100)
    steps = [own_loss(ids[i : i + 16], labels[i : i + 16]) for i in (0, 16, 32)]
    data = {
        "padded": (ids, labels),
        "ragged": (X, X),
        "dicts": (Items({"input_ids": row, "labels": row} for row in X),),
        "inside": ({"input_ids": X, "labels": X},),
    }[form]
    collate = {} if form == "padded" else {"loader__collate_fn": pad_sequences}
    fitted, reference = net(module, shuffle=False, **collate).fit(*data), plain_loop(module, steps)
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)
    whole = own_loss(ids, labels)(reference).item()
    for size in (3, 48):  # batches with different numbers of tokens
        assert -fitted.set_params(predict_batch_size=size).score(*data) == pytest.approx(
            whole, 1e-4
        )


def test_a_metric_gets_a_causal_models_logits_beside_their_labels():
    from torchmetrics.text import Perplexity

    X = sentences(24)[0]
    data, metric = Items({"input_ids": x, "labels": x} for x in X), Perplexity(ignore_index=-100)
    params = {"scoring": {"rows": lambda net, X, y: len(y)}, "loader__collate_fn": pad_sequences}
    fitted = net(gpt(), callbacks=[Metric("perplexity", metric)], batch_size=4, **params)
    row = fitted.fit(data, X_val=data).history_[-1]
    assert row["valid_perplexity"] == pytest.approx(np.exp(row["valid_loss"]), 1e-4)
    assert row["valid_rows"] == 24


def test_accumulation_weighs_batches_by_their_tokens():
    X, module = sentences(32)[0], gpt()
    params = {"loader__collate_fn": pad_sequences, "shuffle": False}
    whole = net(module, batch_size=32, **params).fit(X, X)
    parts = net(module, batch_size=2, accumulate_batches=16, **params).fit(X, X)
    np.testing.assert_allclose(weights(parts.module_), weights(whole.module_), atol=1e-5)


def test_ignored_batches_are_harmless_and_an_ignored_fit_an_error():
    ids = torch.randint(20, (32, 6))
    labels = torch.where(torch.arange(32)[:, None] < 16, -100, ids)
    module = gpt()
    both = (net(module, shuffle=False).fit(ids[n:], labels[n:]) for n in (0, 16))
    np.testing.assert_allclose(*(weights(each.module_) for each in both), atol=1e-5)
    with pytest.raises(ValueError, match="ignored"):
        net(module).fit(ids[:16], labels[:16])


def test_a_module_with_a_loss_of_its_own_takes_any_criterion_that_is_aligned():
    ids = torch.randint(20, (32, 6))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "The training loss")
        net(gpt()).fit(ids, ids)
        for criterion in (None, "module", nn.CrossEntropyLoss(label_smoothing=0.2)):
            for kind, y in (("Sequence", ids[:, 0] % 3), ("Token", ids % 3)):
                module = bert(f"DistilBertFor{kind}Classification", num_labels=3)
                fitted = NeuralNetClassifier(module, criterion=criterion, max_epochs=1).fit(ids, y)
                assert fitted.predict(ids).shape == y.shape


def test_labels_under_a_tokenizers_padding_are_noticed():
    ids = padded(sentences(16)[0], 0)
    X = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    with pytest.raises(ValueError, match="attention_mask is 0"):
        net(gpt()).fit(X, ids)
    with warnings.catch_warnings(action="error", category=UserWarning):
        net(gpt()).fit(X, ids.masked_fill(ids == 0, -100))


def test_an_encoder_decoder_needs_its_labels_to_run():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    module = T5ForConditionalGeneration(T5Config(vocab_size=20, **sizes, decoder_start_token_id=0))
    ids, labels = torch.randint(1, 20, (8, 6)), torch.randint(1, 20, (8, 4))
    with pytest.raises(ValueError, match="criterion='module'"):
        net(module, criterion=None).fit(ids, labels)
    ragged = [row[: 1 + i % 4].tolist() for i, row in enumerate(labels)]
    fitted, labels = net(module, device="cpu").fit(ids, ragged), padded(ragged, -100)
    assert -fitted.score(ids, labels) == pytest.approx(own_loss(ids, labels)(fitted.module_).item())


def test_targets_by_name_and_lora(path):
    from peft import LoraConfig, get_peft_model

    ids, ends = torch.randint(20, (8, 6)), torch.randint(6, (8,))
    y = {"start_positions": ends // 2, "end_positions": ends}
    fitted = net(bert("DistilBertForQuestionAnswering"), device="cpu").fit(ids, y)
    assert -fitted.score(ids, y) == pytest.approx(fitted.module_(ids, **y).loss.item())
    module = get_peft_model(gpt(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    with pytest.raises(ValueError, match="criterion='module'"):  # its forward names no argument
        net(get_peft_model(gpt(), LoraConfig(fan_in_fan_out=True)), criterion=None).fit(ids, ids)
    tuned = net(module).fit(ids, ids)
    assert tuned.history_[-1, "train_loss"] < tuned.history_[0, "train_loss"]
    tuned.save(path)
    assert net(module).load(path).score(ids, ids) == pytest.approx(tuned.score(ids, ids))
    assert tuned.predict(ids).logits.shape == (8, 6, 20)


def test_validation_keeps_no_logits(monkeypatch):
    kept, keep = [], Collector.update

    def update(self, data, n_rows):
        kept.append(sum(x.numel() for x in leaves(data) if torch.is_tensor(x)))
        keep(self, data, n_rows)

    monkeypatch.setattr(Collector, "update", update)
    ids = torch.arange(400).reshape(50, 8) % 200
    perplexity = {"perplexity": lambda net, X, y: -np.exp(-net.score(X, y))}
    row = net(gpt(200), scoring=perplexity).fit(ids, ids).history_[-1]
    assert -row["valid_perplexity"] == pytest.approx(np.exp(row["valid_loss"]), 1e-4)
    tagger = nn.Sequential(nn.Embedding(200, 4), nn.Linear(4, 200))
    NeuralNetClassifier(tagger, max_epochs=1, scoring="accuracy").fit(ids, ids)
    net(tagger, criterion=None, scoring=perplexity).fit(ids, ids)
    assert 0 < sum(kept) <= 2 * ids.numel()


class Leaf(nn.Module):
    """Stands where a backbone has stochastic depth, which validation must leave off."""


class Detector(nn.Module):
    """Takes and gives lists, and has losses only in training, as torchvision's detectors."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm1d(4)
        self.leaf = Leaf()
        self.boxes, self.kinds = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, images, targets=None):
        assert isinstance(images, list)
        assert self.norm.training == self.leaf.training
        features = self.norm(torch.stack([self.conv(image).mean((1, 2)) for image in images]))
        boxes, kinds = self.boxes(features), self.kinds(features)
        if not self.training:
            return [
                {"boxes": b[None].repeat(1 + int(k.argmax()), 1)}
                for b, k in zip(boxes, kinds, strict=True)
            ]
        rows = torch.tensor([i for i, each in enumerate(targets) for _ in each["labels"]]).to(
            boxes.device
        )
        found = {key: torch.cat([each[key] for each in targets]) for key in ("boxes", "labels")}
        return {
            "loss_box": F.l1_loss(boxes[rows], found["boxes"]),
            "classification": F.cross_entropy(kinds[rows], found["labels"]),
        }


def scenes(n=16, same_size=False):
    images = [torch.rand(3, 4 if same_size else 4 + i % 3, 5) for i in range(n)]
    counts = [2 if same_size else i % 4 for i in range(n)]
    return images, [{"boxes": torch.rand(k, 4), "labels": torch.randint(2, (k,))} for k in counts]


@pytest.mark.cpu
@pytest.mark.parametrize("same_size", [False, True])
@pytest.mark.parametrize("form", ["lists", "arrays", "dataset", "loader"])
def test_a_detector_trains_as_in_a_plain_loop(form, same_size):
    (images, targets), module = scenes(same_size=same_size), Detector()
    steps = [lambda m, i=i: sum(m(images[i : i + 8], targets[i : i + 8]).values()) for i in (0, 8)]
    dataset = Items(zip(images, targets, strict=True))
    as_arrays = [{key: x.numpy() for key, x in each.items()} for each in targets]
    data = {
        "lists": (images, targets),
        "arrays": ([x.double().numpy() for x in images], as_arrays),
        "dataset": (dataset,),
        "loader": (DataLoader(dataset, 8, collate_fn=lambda rows: tuple(zip(*rows, strict=True))),),
    }[form]
    fitted, reference = (
        net(module, shuffle=False, batch_size=8).fit(*data),
        plain_loop(module, steps),
    )
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-5)
    row = fitted.history_[-1]
    assert row["train_loss"] == pytest.approx(
        row["train_box_loss"] + row["train_classification_loss"]
    )
    for X, n in ((data[0], 16), (images, 16), (images[:1], 1)):
        for found, expected in zip(fitted.predict(X), reference(images[:n]), strict=True):
            np.testing.assert_allclose(found["boxes"], expected["boxes"].detach(), atol=1e-4)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_detector_validates_resumes_and_is_stored(as_dataset, tmp_path, path):
    class Stop(Interrupt):
        run_stage = "report"

    def boxes(net, X, y):
        return sum(
            len(a["boxes"]) * len(b["boxes"]) for a, b in zip(net.predict(X), y, strict=True)
        )

    def make(folder, *more):
        callbacks = [EarlyStopping(), Checkpoint(tmp_path / folder, resume=True), *more]
        return net(Detector, scoring={"boxes": boxes}, max_epochs=3, callbacks=callbacks)

    images, targets = scenes(40)
    data = [Items(zip(images, targets, strict=True))] if as_dataset else (images, targets)
    whole = make("whole").fit(*data)
    before = weights(whole.module_)
    reference = copy.deepcopy(whole.module_).cpu().train()
    reference.norm.eval(), reference.leaf.eval()
    expected = sum(reference(images[:16], targets[:16]).values()).item()
    assert -whole.score(images[:16], targets[:16]) == pytest.approx(expected, 1e-4)
    assert (weights(whole.module_) == before).all() and whole.history_[-1, "valid_boxes"] > 0
    with pytest.raises(KeyboardInterrupt):
        make("broken", Stop()).fit(*data)
    whole.save(path)
    for twin in (make("broken").fit(*data), net(Detector).load(path)):
        np.testing.assert_array_equal(weights(twin.module_), before)
        assert len(twin.predict(images)) == 40
    assert len(pickle.loads(pickle.dumps(twin)).predict(images)) == 40


class OwnIgnored(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.embedding, self.returns = nn.Embedding(20, 3), returns

    def forward(self, tokens, labels=None):
        logits = self.embedding(tokens)
        if labels is None:
            return logits
        loss = F.cross_entropy(logits.mT, labels, ignore_index=255)
        return (loss, logits) if self.returns == "both" else loss


@pytest.mark.parametrize("returns", ["both", "loss"])
def test_a_module_gets_the_label_that_it_ignores_and_is_scored_by_its_outputs(returns):
    X = np.random.default_rng(0).integers(20, size=(40, 5)).astype(np.uint16)
    y, module = np.where(X < 5, 255, X % 3).astype(np.uint8), OwnIgnored(returns)
    params = {
        "ignore_label": 255,
        "scoring": "accuracy",
        "max_epochs": 3,
        "random_state": 0,
        "lr": 0.1,
    }
    own, plain = (
        NeuralNetClassifier(module, criterion=x, **params).fit(X, y) for x in ("module", None)
    )
    for name in ("valid_loss", "valid_accuracy"):
        assert own.history_[:, name] == pytest.approx(plain.history_[:, name], 1e-4)
    general = net(module, predict_batch_size=7, lr=0.0).fit(X, y)
    logits = module(torch.tensor(X.astype(int))).detach()
    expected = F.cross_entropy(logits.mT, torch.tensor(y).long(), ignore_index=255)
    assert -general.score(X, y) == pytest.approx(expected.item(), 1e-5)


def test_a_metric_gets_a_detectors_rows_in_one_list():
    (images, targets), count = scenes(12), Metric("rows", lambda y_pred, y: len(y_pred) + len(y))
    params = {
        "callbacks": [count],
        "loader__collate_fn": lambda rows: tuple(zip(*rows, strict=True)),
    }
    dataset = Items(zip(images, targets, strict=True))
    fitted = net(Detector, batch_size=4, **params).fit(dataset, X_val=dataset)
    assert fitted.history_[-1, "valid_rows"] == 24 and len(fitted.predict(images)) == 12
    with pytest.raises(ValueError, match="criterion='module'"):
        net(Detector, criterion=None).fit(images, targets)


def test_a_detectors_whole_number_images_are_not_cast_in_silence():
    images, targets = scenes()
    with pytest.raises(RuntimeError, match="type"):
        net(Detector, device="cpu").fit([(255 * x).byte() for x in images], targets)


def test_what_cannot_work_is_refused():
    ids = torch.randint(20, (8, 6))
    with pytest.raises(ValueError, match="weights cannot apply"):
        net(gpt()).fit(ids, ids, np.arange(8) + 1)
    with pytest.raises(ValueError, match="for a language model is X"):
        net(gpt()).fit(ids)
    with pytest.raises(ValueError, match="labels=None"):
        net(nn.Linear(6, 1)).fit(ids, ids)
    with pytest.raises(ValueError, match="'module' without settings"):
        net(gpt(), criterion="own").fit(ids, ids)


# How the module's loss combines its rows

LENGTHS = torch.tensor([2, 8, 3, 7, 2, 5, 8, 4, 3, 6, 2, 8])
MASK = torch.arange(8) < LENGTHS[:, None]
IDS = torch.randint(1, 20, (12, 8), generator=torch.Generator().manual_seed(0)) * MASK
LABELS = IDS.masked_fill(~MASK, -100)


def each_token(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def ctc(logits, labels, reduction):
    lengths = (labels > 0).sum(1)
    log_probs = logits.repeat_interleave(2, 1).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, labels[labels > 0], 2 * lengths, lengths, reduction=reduction)


def row_means(logits, labels, mask):
    return (F.cross_entropy(logits.mT, labels, reduction="none").sum(1) / mask.sum(1)).mean()


# A loss of logits, labels and mask; its labels; and what a sum is divided by in the history.
LOSSES = {
    "summed ctc": (lambda z, y, m: ctc(z, y, "sum"), LABELS, 12),
    "mean ctc": (lambda z, y, m: ctc(z, y, "mean"), LABELS, 1),
    "summed tokens": (lambda z, y, m: F.cross_entropy(z.mT, y, reduction="sum"), LABELS, 58),
    "summed by hand": (lambda z, y, m: (z[..., 0] - y).square().sum() / 99, IDS.float(), 12),
    "class weights": (lambda z, y, m: F.cross_entropy(z.mT, y, torch.arange(20.0)), LABELS, 1),
    "means of rows": (row_means, LABELS, 1),
    "tokens by hand": (lambda z, y, m: each_token(z, y)[y != -100].mean(), LABELS, 1),
    "padded with 0": (lambda z, y, m: each_token(z, y)[y != 0].mean(), IDS, 1),
    "shifted by hand": (
        lambda z, y, m: each_token(z[:, :-1], y[:, 1:])[m[:, 1:]].mean(),
        LABELS,
        1,
    ),
    "masked floats": (lambda z, y, m: F.l1_loss(z[..., 0][m], y[m]), IDS.float(), 1),
}


class OwnLoss(nn.Embedding):
    def __init__(self, kind):
        super().__init__(20, 20)
        self.kind = kind

    def forward(self, ids, attention_mask=None, labels=None):
        return LOSSES[self.kind][0](super().forward(ids), labels, attention_mask)


def one_step(module, loss_of):
    module = copy.deepcopy(module)
    loss = loss_of(module)
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    return loss.item(), module


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.cpu
def test_no_result_depends_on_the_batch_size(kind):
    _, y, divisor = LOSSES[kind]
    X = {"ids": IDS} if kind == "padded with 0" else {"ids": IDS, "attention_mask": MASK}
    module = OwnLoss(kind)
    before, trained = one_step(module, lambda m: m(**X, labels=y))
    after = trained(**X, labels=y).item()
    fitted = net(module, batch_size=5, accumulate_batches=3, max_epochs=1)
    fitted.fit(X, y, X_val=X, y_val=y)
    np.testing.assert_allclose(weights(fitted.module_), weights(trained), atol=1e-5)
    assert fitted.history_[-1, "train_loss"] == pytest.approx(before / divisor, 1e-5)
    assert fitted.history_[-1, "valid_loss"] == pytest.approx(after / divisor, 1e-5)
    stored = pickle.loads(pickle.dumps(fitted)).set_params(predict_batch_size=7)
    assert -stored.score(X, y) == pytest.approx(after / divisor, 1e-5)


@pytest.mark.parametrize("kind", ["summed ctc", "summed tokens", "class weights"])
@pytest.mark.cpu
def test_batches_of_one_row_add_up_too(kind):
    _, y, divisor = LOSSES[kind]
    X = {"ids": IDS, "attention_mask": MASK}
    module = OwnLoss(kind)
    before, trained = one_step(module, lambda m: m(**X, labels=y))
    fitted = net(module, batch_size=1, accumulate_batches=12, max_epochs=1).fit(X, y)
    np.testing.assert_allclose(weights(fitted.module_), weights(trained), atol=1e-5)
    assert fitted.history_[-1, "train_loss"] == pytest.approx(before / divisor, 1e-5)


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.cpu
def test_a_sum_is_found_where_a_batch_cannot_be_cut_into_rows(size):
    class Speech(nn.Embedding):
        def forward(self, ids, lengths, targets):
            log_probs = super().forward(ids.repeat_interleave(2, 1).T).log_softmax(-1)
            return F.ctc_loss(log_probs, targets, 2 * lengths, lengths, reduction="sum")

    def collate(rows):
        return (IDS[rows], LENGTHS[rows]), IDS[rows][MASK[rows]]

    module = Speech(20, 20)
    X, y = collate(list(range(12)))
    loader = DataLoader(range(12), size, collate_fn=collate)
    fitted = NeuralNet(module, criterion="module", lr=0.0, max_epochs=1).fit(loader)
    assert fitted.history_[-1, "train_loss"] == pytest.approx(module(*X, y).item() / len(y), 1e-5)


@pytest.mark.cpu
def test_the_parts_of_a_noisy_summed_loss_are_means_in_the_history():
    class VAE(nn.Linear):
        def forward(self, X, y=None):
            mean = super().forward(X)
            error = (mean + 0.01 * torch.randn_like(mean) - y).square().sum()
            return {"loss": error + mean.square().sum(), "error": error, "size": X.abs().mean()}

    X = torch.randn(30, 4)
    module = VAE(4, 4)
    whole = module(X, X)
    row = net(module, lr=0.0, batch_size=7).fit(X, X).history_[-1]
    for name, divisor in {"loss": 30, "error": 30, "size": 1}.items():
        assert row[f"train_{name}"] == pytest.approx(whole[name].item() / divisor, 0.01)


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.cpu
def test_a_contrastive_loss_is_no_sum_and_gets_no_bad_index(size):
    class Contrastive(nn.Linear):
        def forward(self, X, labels):
            scores = super().forward(X) @ X.T
            return F.cross_entropy(scores, labels)

    module = Contrastive(4, 4)
    batches = [(torch.randn(size, 4), torch.arange(size)) for _ in range(3)]
    fitted = NeuralNet(module, criterion="module", lr=0.0, max_epochs=1)
    fitted.fit(DataLoader(batches, batch_size=None))
    expected = np.mean([module(*batch).item() for batch in batches])
    assert fitted.history_[-1, "train_loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("first", [0, 8])
@pytest.mark.cpu
def test_a_trial_sends_only_labels_that_the_data_has(first):
    seen = set()

    class FromOne(nn.Embedding):
        def forward(self, ids, labels):
            seen.update(labels.unique().tolist())
            return F.cross_entropy(super().forward(ids)[labels != -100], labels[labels != -100] - 1)

    labels = LABELS.clone()
    labels[:first] = -100
    module = FromOne(20, 19)
    fitted = net(module, batch_size=2, lr=0.0, shuffle=False).fit(IDS, labels)
    assert seen <= set(labels.unique().tolist())
    assert fitted.history_[-1, "train_loss"] == pytest.approx(module(IDS, labels).item(), 1e-5)


@pytest.mark.cpu
def test_prompt_tuning_counts_its_first_label_too():
    from peft import PromptTuningConfig, get_peft_model
    from torchmetrics.text import Perplexity

    module = get_peft_model(gpt(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    for weight in module.parameters():  # so that the tokens' losses differ
        weight.data.normal_(std=0.5)
    before, trained = one_step(module, lambda m: m(IDS, labels=LABELS).loss)
    metric = Metric("perplexity", Perplexity(ignore_index=-100))
    fitted = net(module, batch_size=1, accumulate_batches=12, max_epochs=1, callbacks=[metric])
    row = fitted.fit(IDS, LABELS, X_val=IDS, y_val=LABELS).history_[-1]
    np.testing.assert_allclose(weights(fitted.module_), weights(trained), atol=1e-5)
    assert row["train_loss"] == pytest.approx(before, 1e-5)
    assert row["valid_loss"] == pytest.approx(trained(IDS, labels=LABELS).loss.item(), 1e-5)
    assert row["valid_perplexity"] == pytest.approx(np.exp(row["valid_loss"]), 1e-4)


@pytest.mark.parametrize(
    ("y", "n_labels"),
    [(IDS[:, 0] % 3, 3), (IDS[:, 0].float(), 1), ((IDS[:, :2] % 2).float(), 2)],
)
@pytest.mark.cpu
def test_the_problem_type_is_what_a_plain_step_leaves(y, n_labels):
    module = bert("DistilBertForSequenceClassification", num_labels=n_labels)
    _, trained = one_step(module, lambda m: m(IDS, labels=y).loss)
    fitted = net(module, max_epochs=1).fit(IDS, y)
    assert fitted.module_.config.problem_type == trained.config.problem_type
    assert module.config.problem_type is None


@pytest.mark.cpu
def test_a_module_that_never_gets_labels_keeps_its_problem_type_open():
    module = bert("DistilBertForSequenceClassification", num_labels=2)
    fitted = NeuralNetClassifier(module, max_epochs=1).fit(IDS, IDS[:, :2] % 2)
    assert fitted.module_.config.problem_type is None
