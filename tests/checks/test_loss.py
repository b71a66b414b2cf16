import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from tests.checks.support import QUIET, one, own, refused
from tests.model.test_module_loss import bert, gpt
from tests.support import classifier, stack

pytestmark = QUIET


class FromLogits(nn.BCELoss):
    def forward(self, output, y):
        return super().forward(output.sigmoid(), y)


@pytest.mark.parametrize(
    ("net", "name", "message", "remedy"),
    [
        (
            classifier(stack(nn.Softmax(1), out_features=2), criterion=own(F.cross_entropy)),
            "double_softmax",
            "treats it as logits",
            {"module": stack(out_features=2)},
        ),
        (
            classifier(one(nn.Sigmoid()), criterion=own(F.binary_cross_entropy_with_logits)),
            "double_softmax",
            "treats it as logits",
            {"module": one()},
        ),
        (
            classifier(one(), criterion=FromLogits),
            "double_softmax",
            "not from nn.BCELoss",
            {"criterion": own(FromLogits())},
        ),
        (
            NeuralNetRegressor(one(), criterion=lambda out, y: (out.view(-1, 1) - y.view(-1)) ** 2),
            "broadcast",
            "would broadcast",
            {"criterion": lambda out, y: (out.reshape(y.shape) - y).square()},
        ),
        (
            classifier(stack(out_features=2), criterion=lambda out, y: F.cross_entropy(-out, y)),
            "untrained_output",
            "negate its output",
            {"criterion": own(F.cross_entropy)},
        ),
    ],
)
def test_an_output_and_a_loss_that_do_not_go_together(net, name, message, remedy, blobs):
    X, y = blobs[0], blobs[1] == 0
    net = clone(net).set_params(max_epochs=10, lr=0.03, random_state=0)
    with refused(name, message):
        net.fit(X, y)
    assert net.set_params(**remedy).fit(X, y).score(X, y) > 0.8


def test_a_loss_of_ones_own_that_is_made_for_probabilities_passes(blobs):
    net = classifier(stack(nn.Softmax(1)), criterion=lambda p, y: F.nll_loss((p + 1e-9).log(), y))
    assert net.fit(*blobs).score(*blobs) > 0.95


def test_a_loss_over_all_pairs_of_rows_passes(blobs):
    def ranking(output, y):
        scores = output.flatten()
        return F.softplus(-(scores[:, None] - scores) * (y[:, None] - y).sign()).mean()

    X = blobs[0]
    net = NeuralNetRegressor(one(), criterion=ranking, lr=0.03, max_epochs=10).fit(X, X[:, 0])
    assert np.corrcoef(net.predict(X), X[:, 0])[0, 1] > 0.95


def test_a_loss_between_two_sets_passes(blobs):
    def chamfer(output, y):
        distances = (output.flatten()[:, None] - y.flatten()).abs()
        return distances.amin(0).mean() + distances.amin(1).mean()

    X, y = blobs[0], blobs[0][:, 0]
    net = NeuralNetRegressor(one(), criterion=chamfer, lr=0.03, max_epochs=10).fit(X, y)
    assert net.predict(X).std() == pytest.approx(y.std(), rel=0.3)


@pytest.mark.parametrize(("index", "labels"), [(0, [1, 2, 3]), (-1, [-1, 0, 1]), (5, [0, 1, 5])])
def test_an_ignore_index_inside_a_loss_of_ones_own(index, labels, blobs):
    X, y = blobs[0], np.array(labels)[blobs[1]]
    net = classifier(criterion=lambda output, y: F.cross_entropy(output, y, ignore_index=index))
    with refused("ignored_class", "positions in classes_"):
        net.fit(X, y)
    assert net.fit(*blobs).n_iter_ == 8  # here positions are the labels
    kept = y != index
    assert (
        classifier(criterion=own(F.cross_entropy)).fit(X[kept], y[kept]).score(X[kept], y[kept])
        > 0.95
    )


def test_a_cross_entropy_of_one_column_is_refused(blobs):
    X, y = blobs[0], blobs[1][:, None] / 2
    with refused("single_column", "always 0"):
        NeuralNet(one(), criterion=nn.CrossEntropyLoss).fit(X, y)
    net = NeuralNet(one(), criterion=nn.BCEWithLogitsLoss, lr=0.03, max_epochs=10).fit(X, y)
    assert np.corrcoef(net.predict(X)[:, 0], y[:, 0])[0, 1] > 0.9
    NeuralNet(stack(), criterion=nn.CrossEntropyLoss, max_epochs=1).fit(X, np.eye(3)[blobs[1]])


class Outputs(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.trunk = nn.Linear(5, 3)
        self.first = nn.Linear(3, 3)
        self.second = nn.Linear(3, 3)
        self.choose = choose

    def forward(self, X):
        features = self.trunk(X)
        return self.choose(features, self.first(features), self.second(features))


def of_second(output, y):
    return F.cross_entropy(output[1], y)


@pytest.mark.parametrize("choose", [lambda z, a, b: (a, b), lambda z, a, b: [a.softmax(1), b]])
def test_a_criterion_that_trains_another_output_than_predict_reads(choose, blobs):
    class Second(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return of_second(y_pred, batch.y)

    for net in (classifier(Outputs(choose), criterion=of_second), Second(Outputs(choose))):
        with refused("untrained_output", "Return the trained one first"):
            net.fit(*blobs)
    module = Outputs(lambda *values: choose(*values)[::-1])
    net = classifier(module, criterion=lambda output, y: F.cross_entropy(output[0], y))
    assert net.fit(*blobs).score(*blobs) > 0.95


@pytest.mark.parametrize(
    ("choose", "criterion"),
    [
        (lambda z, a, b: (a.softmax(1), a), of_second),
        (lambda z, a, b: (a, a + 0.01 * b), of_second),  # a product of experts
        (lambda z, a, b: (a, a.log_softmax(1)), lambda output, y: F.nll_loss(output[1], y)),
        (lambda z, a, b: (a, b), lambda out, y: F.cross_entropy(out[0], y) + of_second(out, y)),
        (
            lambda z, a, b: (a.softmax(1), a, b),
            lambda output, y: of_second(output, y) + F.cross_entropy(output[2], y),
        ),
        (
            lambda z, a, b: {"features": z, "logits": b},
            lambda x, y: F.cross_entropy(x["logits"], y),
        ),
    ],
)
def test_several_outputs_of_which_the_first_is_trained_pass(choose, criterion, blobs):
    assert classifier(Outputs(choose), criterion=criterion).fit(*blobs).score(*blobs) > 0.95


@pytest.mark.parametrize(
    ("criterion", "link"),
    [
        (lambda output, y: (output - y.log()).square().mean(), r"log\(y\)"),
        (lambda output, y: (output.exp() - y * output).mean(), r"log\(y\)"),
        (lambda output, y: (output - y.log1p()).abs().mean(), r"log\(1 \+ y\)"),
        (own(F.binary_cross_entropy_with_logits), r"logit\(y\)"),
    ],
)
def test_a_loss_that_trains_a_transformed_target(criterion, link, blobs):
    with refused("untrained_output", link):
        NeuralNetRegressor(criterion=criterion).fit(blobs[0], 0.2 + 0.3 * blobs[1])


def test_its_remedies_and_losses_of_the_same_look(blobs):
    X, y = blobs[0], np.exp(blobs[0][:, 0] / 3)
    quick = {"lr": 0.03, "max_epochs": 20, "random_state": 0}
    inner = NeuralNetRegressor(one(), **quick)
    assert (
        TransformedTargetRegressor(inner, func=np.log, inverse_func=np.exp).fit(X, y).score(X, y)
        > 0.9
    )
    for criterion in (
        lambda output, y: (output.log() - y.log()).square().mean(),
        lambda output, y: ((output - y).abs() / y).mean(),
        lambda output, y: (output - y).square().mean() + 0.02 * output.square().mean(),
        lambda output, y: torch.maximum(0.6 * (y - output), 0.4 * (output - y)).mean(),
    ):
        net = NeuralNetRegressor(one(nn.Softplus()), criterion=criterion, **quick)
        assert net.fit(X, y).score(X, y) > 0.85


class RootOfMean(nn.MSELoss):
    def forward(self, output, y):
        return super().forward(output, y).sqrt()


class Doubled(nn.CrossEntropyLoss):
    def forward(self, output, y):
        return 2 * super().forward(output, y)


@pytest.mark.parametrize("weight", [np.ones(300), 1 + np.arange(300) % 3])
def test_weights_that_would_make_another_loss(weight, blobs):
    class Weighted(NeuralNetRegressor):
        def get_loss(self, y_pred, batch):
            errors = (y_pred[:, 0] - batch.y).square()
            return ((errors * batch.weight).sum() / batch.weight.sum()).sqrt()

    X, y = blobs
    with refused("weighted_criterion", "mean absolute error"):
        NeuralNetRegressor(criterion=RootOfMean, max_epochs=1).fit(X, y, weight)
    assert Weighted(lr=0.01, max_epochs=10, random_state=0).fit(X, y, weight).score(X, y) > 0.9
    classifier(stack(nn.Softmax(1)), criterion=Doubled(torch.rand(3))).fit(X, y, weight)


@pytest.mark.xdist_group("transformers")
def test_a_causal_model_does_not_learn_to_copy():
    ids = torch.randint(20, (32, 6))
    quick = {"max_epochs": 1}
    for net in (NeuralNet(gpt(), **quick), NeuralNetClassifier(gpt(), **quick)):
        with refused("shifted_labels", "learn to copy"):
            net.fit(ids, ids)
        net.fit(ids, ids.roll(-1, 1))  # the user has shifted them
    with refused("shifted_labels", "would not match y"):
        NeuralNetClassifier(gpt(), criterion="module", **quick).fit(ids, ids)
    NeuralNet(gpt(), criterion="module", **quick).fit(ids, ids)
    NeuralNet(bert("DistilBertForMaskedLM"), **quick).fit(ids, ids)


@pytest.mark.xdist_group("transformers")
def test_a_bert_regressor_passes_and_keeps_its_config():
    ids = torch.randint(20, (32, 6))
    for n_targets in (1, 2):
        module = bert("DistilBertForSequenceClassification", num_labels=n_targets)
        y = ids[:, :n_targets].float().squeeze(1) / 10
        net = NeuralNetRegressor(module, criterion=nn.L1Loss, max_epochs=1).fit(ids, y)
        assert net.module_.config.problem_type is None
