"""An unknown parameter's error names the right one, and that one works."""

import re

import pytest
import torch
from torch import nn

import netwrap
from netwrap.callbacks import Callback
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Wide(nn.Linear):
    def __init__(self, in_features, out_features, width=1):
        super().__init__(in_features, out_features)


@pytest.mark.parametrize(
    ("given", "name", "value", "right"),
    [
        ({}, "weight_decay", 0.1, "optimizer__weight_decay"),
        ({}, "betas", (0.8, 0.9), "optimizer__betas"),
        ({"optimizer": torch.optim.RMSprop}, "centered", True, "optimizer__centered"),
        ({}, "label_smoothing", 0.1, "criterion__label_smoothing"),
        ({}, "drop_last", True, "loader__drop_last"),
        ({}, "dropout", 0.1, "module__dropout"),
        ({"module": Wide}, "width", 2, "module__width"),
        ({}, "hidden_layer_sizes", (4,), "module__hidden"),
        ({}, "epochs", 1, "max_epochs"),
    ],
)
def test_the_error_names_who_takes_the_parameter(blobs, given, name, value, right):
    net = netwrap.NeuralNetClassifier(max_epochs=1, **given)
    with pytest.raises(ValueError, match=f"Use '{right}'"):
        netwrap.NeuralNetClassifier(**given, **{name: value}).fit(*blobs)
    assert net.set_params(**{right: value}).fit(*blobs).n_iter_ == 1


@pytest.mark.parametrize("name", ["early_stopping", "patience", "mixup", "weight_averaging"])
def test_the_error_names_the_callback(blobs, name):
    with pytest.raises(ValueError, match="Use callbacks=") as error:
        classifier(**{name: True}).fit(*blobs)
    kind = getattr(netwrap.callbacks, re.search(r"callbacks\.(\w+)\(", str(error.value))[1])
    assert name in (*kind().get_params(), re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower())
    assert classifier(callbacks=[kind()]).fit(*blobs).score(*blobs) > 0.9


def test_skorchs_training_collate_fn_is_not_sent_to_prediction_unawares(blobs):
    with pytest.raises(ValueError, match="also applies in validation and predict.*Augment"):
        classifier(iterator_train__collate_fn=list).fit(*blobs)

    class Negate(Callback):
        def on_batch_begin(self, ctx, batch):
            return netwrap.Batch(-batch.X, batch.y, batch.weight, batch.n_rows)

    net = classifier(callbacks=[Negate()]).fit(*blobs)
    assert net.score(-blobs[0], blobs[1]) > 0.95 > 0.3 > net.score(*blobs)
