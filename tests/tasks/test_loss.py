import numpy as np
import pytest
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_weights_that_the_loss_cannot_apply_are_refused(blobs):
    class OwnLoss(NeuralNet):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y)

    for net, message in [
        (classifier(criterion=lambda output, y: F.cross_entropy(output, y)), "one loss per row"),
        (OwnLoss(), "never reads batch.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.fit(*blobs, np.arange(300))
    with pytest.raises(ValueError, match="Negative"):
        classifier().fit(*blobs, np.arange(300) - 1)


def test_an_own_loss_that_broadcasts_is_refused(blobs):
    class Squared(NeuralNetRegressor):
        def get_loss(self, y_pred, batch):
            return (y_pred - batch.y).square().mean()

    class TwoHeads(nn.Linear):
        def forward(self, X):
            return super().forward(X), X

    X, y = blobs[0], blobs[0][:, 0]
    for net in (
        Squared(),
        NeuralNetRegressor(TwoHeads, criterion=lambda out, y: (y - out[0]) ** 2),
    ):
        with pytest.raises(ValueError, match="would broadcast"):
            net.fit(X, y)
    assert Squared(max_epochs=20).fit(X, y[:, None]).score(X, y) > 0.9


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [(NeuralNet, None), (NeuralNetRegressor, None), (NeuralNetRegressor, lambda a, b: a - b)],
)
def test_a_target_that_would_broadcast_is_refused(kind, criterion, blobs):
    X = blobs[0]
    with pytest.raises(ValueError, match="broadcast"):
        kind(stack(out_features=1), criterion=criterion).fit(X, X[:, :3])


def test_a_criterion_of_ones_own_gets_every_head(blobs):
    class Gaussian(nn.Linear):
        def forward(self, X):
            return super().forward(X).unbind(1)

    def nll(output, y):
        mean, log_variance = output
        return ((mean - y).square() * (-log_variance).exp() + log_variance).mean()

    X, y = blobs[0], blobs[0][:, 0] + 0.2 * np.random.default_rng(0).normal(size=300)
    net = NeuralNetRegressor(
        Gaussian, module__out_features=2, criterion=nll, lr=0.03, random_state=0
    )
    assert net.fit(X, y).score(X, y) > 0.95


@pytest.mark.parametrize("size", [1e-50, 1e-42, 1e38, 1e100])
def test_only_the_ratios_of_weights_count(size, blobs):
    ratios = 1.0 + blobs[1]
    expected = classifier().fit(*blobs, ratios).predict_proba(blobs[0])
    by_class = classifier(class_weight={k: size * (1 + k) for k in range(3)})
    for net in (classifier().fit(*blobs, size * ratios), by_class.fit(*blobs)):
        np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "criterion", [nn.TripletMarginLoss, F.triplet_margin_loss, nn.MarginRankingLoss]
)
def test_a_criterion_of_three_arguments_names_its_remedy(criterion, blobs):
    class Triplets(nn.Linear):
        def forward(self, X):
            embed = super().forward
            return embed(X), embed(X + 0.1), embed(-X)

    class Unpacking(NeuralNet):
        def get_loss(self, y_pred, batch):
            return self.criterion_(*y_pred)

    params = {"criterion": criterion, "module__out_features": 2, "lr": 0.03, "max_epochs": 3}
    with pytest.raises(TypeError, match="Override get_loss"):
        NeuralNet(Triplets, **params).fit(blobs[0])
    losses = Unpacking(Triplets, **params).fit(blobs[0]).history_[:, "train_loss"]
    assert losses[-1] < losses[0]


def own(function):
    return lambda output, y: function(output, y)


def test_a_failing_subclass_of_torchs_loss_is_told_what_it_got(blobs):
    class OneHot(nn.BCEWithLogitsLoss):
        def forward(self, output, y):
            return super().forward(output, F.one_hot(y, 3).float())

    with pytest.raises(RuntimeError, match="derive it from nn.Module"):
        classifier(criterion=OneHot).fit(*blobs)
    assert classifier(criterion=own(OneHot())).fit(*blobs).score(*blobs) > 0.9


def test_a_criterion_does_not_count_the_trials(blobs):
    class Counting(nn.Module):
        calls = 0

        def forward(self, output, y):
            self.calls += 1
            return F.cross_entropy(output, y, reduction="none")

    net = classifier(criterion=Counting, max_epochs=2, batch_size=100).fit(*blobs, 1 + blobs[1])
    assert net.criterion_.calls == 6
