import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetClassifier
from netwrap.callbacks import Metric
from tests.model.test_module_loss import bert, gpt, net
from tests.support import weights

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.xdist_group("transformers"),
]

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
def test_batches_of_one_row_add_up_too(kind):
    _, y, divisor = LOSSES[kind]
    X = {"ids": IDS, "attention_mask": MASK}
    module = OwnLoss(kind)
    before, trained = one_step(module, lambda m: m(**X, labels=y))
    fitted = net(module, batch_size=1, accumulate_batches=12, max_epochs=1).fit(X, y)
    np.testing.assert_allclose(weights(fitted.module_), weights(trained), atol=1e-5)
    assert fitted.history_[-1, "train_loss"] == pytest.approx(before / divisor, 1e-5)


@pytest.mark.parametrize("size", [2, 12])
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
def test_the_problem_type_is_what_a_plain_step_leaves(y, n_labels):
    module = bert("DistilBertForSequenceClassification", num_labels=n_labels)
    _, trained = one_step(module, lambda m: m(IDS, labels=y).loss)
    fitted = net(module, max_epochs=1).fit(IDS, y)
    assert fitted.module_.config.problem_type == trained.config.problem_type
    assert module.config.problem_type is None


def test_a_module_that_never_gets_labels_keeps_its_problem_type_open():
    module = bert("DistilBertForSequenceClassification", num_labels=2)
    fitted = NeuralNetClassifier(module, max_epochs=1).fit(IDS, IDS[:, :2] % 2)
    assert fitted.module_.config.problem_type is None
