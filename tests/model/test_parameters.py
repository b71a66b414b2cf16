"""The table of parameters, against the estimators' signatures and against what fits do."""

import pytest

import netwrap
from netwrap import NeuralNet, NeuralNetRegressor
from netwrap._estimators.base import BaseNet
from netwrap._model.parameters import PARAMETERS, describe_parameter
from netwrap._utils.params import stock_defaults
from netwrap.callbacks import Checkpoint
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PUBLIC = [getattr(netwrap, name) for name in netwrap.__all__]
NETS = [each for each in PUBLIC if isinstance(each, type) and issubclass(each, BaseNet)]


def test_each_parameter_has_a_row_and_each_row_a_parameter():
    named = {name for net in NETS for name in stock_defaults(net)}
    assert {name.partition("__")[0] for name in PARAMETERS} == named | {"loader"}


@pytest.mark.parametrize("net", NETS)
def test_each_default_follows_its_rule(net):
    for name, default in stock_defaults(net).items():
        assert PARAMETERS[name].rule.accepts(default), name


def test_a_prefixed_name_takes_its_own_row_or_else_that_of_its_prefix():
    assert describe_parameter(NeuralNet, "loader__drop_last").packs
    assert not describe_parameter(NeuralNet, "loader__num_workers").packs
    assert describe_parameter(NeuralNet, "optimizer__weight_decay").may_change
    assert not describe_parameter(NeuralNet, "optimizer").may_change


def test_a_forgotten_parameter_cannot_change_in_a_continued_fit(blobs, monkeypatch):
    net = classifier(max_epochs=1).fit(*blobs)
    assert net.set_params(clip_grad_norm=1.0).partial_fit(*blobs).n_iter_ == 2
    monkeypatch.delitem(PARAMETERS, "clip_grad_norm")
    with pytest.raises(ValueError, match="clip_grad_norm changed since the last fit"):
        net.set_params(clip_grad_norm=2.0).partial_fit(*blobs)


@pytest.mark.parametrize(("row", "n_folders"), [("as it is", 1), ("forgotten", 2)])
def test_a_forgotten_parameter_names_the_checkpoint(blobs, tmp_path, monkeypatch, row, n_folders):
    if row == "forgotten":
        monkeypatch.delitem(PARAMETERS, "warm_start")
    for warm_start in (False, True):
        checkpoint = Checkpoint(tmp_path, resume=True)
        classifier(max_epochs=1, warm_start=warm_start, callbacks=[checkpoint]).fit(*blobs)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == n_folders


def test_a_subclass_may_use_a_name_that_only_another_estimator_has(blobs):
    class Weighted(NeuralNetRegressor):
        def __init__(self, module=None, *, loss_weights=(1, 2), **kwargs):
            super().__init__(module, **kwargs)
            self.loss_weights = loss_weights

        def get_loss(self, y_pred, batch):
            return self.loss_weights[1] * super().get_loss(y_pred, batch)

    X = blobs[0]
    plain = NeuralNetRegressor(max_epochs=1, lr=0, random_state=0).fit(X, X[:, 0])
    net = Weighted(max_epochs=1, lr=0, random_state=0).fit(X, X[:, 0])
    assert net.history_[0]["train_loss"] == pytest.approx(2 * plain.history_[0]["train_loss"])
    assert net.set_params(loss_weights=(1, 3)).partial_fit(X, X[:, 0]).n_iter_ == 2
