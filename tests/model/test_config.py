import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error
from sklearn.model_selection import GridSearchCV

from netwrap import NeuralNetClassifier
from tests.support import Spy, classifier, loader, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_settings_that_do_not_do_what_they_seem_to(blobs):
    X, y = blobs
    for fit, message in [
        (lambda: classifier(shuffle=False, max_batches_per_epoch=1).fit(X, y), "first rows only"),
        (lambda: classifier(scoring=mean_absolute_error).fit(X, y), "make_scorer"),
        (lambda: classifier().fit(loader(X, y, 64), loader(X, y, 64)), "X_val"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_epoch": 3}, "Did you mean 'max_epochs'"),
        ({"modul__hidden": 3}, "Did you mean 'module__hidden'"),
        ({"module__hiden": 3}, "Did you mean 'module__hidden'"),
        ({"optimizer__weightdecay": 3}, "Did you mean 'optimizer__weight_decay'"),
        ({"loader__num_worker": 3}, "Did you mean 'loader__num_workers'"),
        ({"train_split": None}, "Use 'valid_split'"),
        ({"iterator_train__shuffle": True}, "Use 'shuffle'"),
        ({"iterator_train__num_workers": 1}, "Use 'loader__num_workers'"),
        ({"callbacks": [Spy()], "callbacks__Spi__x": 1}, "Did you mean 'Spy'"),
        ({"callbacks": [Spy()], "callbacks__Spy__x": 1}, "callbacks__Spy__x"),
        ({"module": stack()}, "module is an instance"),
        ({"optimizer__lr": 0.1}, "Both lr"),
        ({"optimizer": "adam"}, "must be a class"),
        ({"max_epochs": -1}, "max_epochs must be a positive integer"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"precision": "8"}, "precision must be"),
        ({"valid_split": 5}, "valid_split must be"),
        ({"device": "xla"}, "not available"),
        ({"param_groups": [("*.bais", {})]}, "matches no parameter.*0.bias"),
        ({"param_groups": [("*.bias", {"decay": 0})]}, "sets 'decay'"),
        ({"scoring": "accuracy", "valid_split": None}, "needs validation data"),
        ({"loader__drop_last": True, "batch_size": 999}, "no batch to train on"),
    ],
)
def test_wrong_parameters_are_refused_in_fit(params, message, blobs):
    net = classifier(**params)
    with pytest.raises(ValueError, match=message):
        net.fit(*blobs)
    assert not hasattr(net, "module_") and not hasattr(net, "n_features_in_")


def test_searching_lr_beside_optimizer_lr_is_an_error(blobs):
    with pytest.raises(ValueError, match="Both lr"):
        GridSearchCV(NeuralNetClassifier(optimizer__lr=0.1), {"lr": [0.1, 0.2]}).fit(*blobs)


@pytest.mark.parametrize(("n_rows", "epochs"), [(100, 200), (300, 67), (1500, 20)])
def test_auto_epochs(n_rows, epochs):
    X = np.arange(n_rows)[:, None] % 2
    assert classifier(max_epochs="auto").fit(X, X[:, 0]).n_iter_ == epochs
