"""A model builds, predicts and evaluates without an estimator."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from netwrap._data.schema import Schema
from netwrap._model.model import Model
from netwrap._model.runtime import Runtime
from netwrap._model.validation import Validation
from netwrap._tasks.classification import Classification
from tests.support import classifier


def test_a_model_stands_alone(blobs):
    (X, y), config, task = blobs, classifier(device="cpu")._configure(), Classification("auto")
    task.learn(y, None)
    model = Model.build(config, Runtime.resolve(config), task, Schema((5,), {}), seed=0)
    logits = model.components["module"](torch.tensor(X)).detach()
    np.testing.assert_array_equal(model.predict(X), logits.argmax(1))

    scorers = {"hits": lambda predictor, X, y: np.mean(predictor.predict(X) == y)}
    measured = model.evaluate(Validation(task, model.source(X, y, None), scorers))
    assert measured["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(y)).item())
    assert measured["hits"] == np.mean(logits.argmax(1).numpy() == y)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1.0
