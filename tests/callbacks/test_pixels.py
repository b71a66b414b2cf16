"""Augment and Metric with a label per pixel."""

import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassJaccardIndex

from netwrap.callbacks import Augment, Metric
from tests.support import classifier

IMAGES = torch.rand(12, 2, 6, 6, generator=torch.Generator().manual_seed(0))
MASKS = torch.tensor([1, 2, 3, 255])[(4 * IMAGES[:, 0]).long()]


def segmenter(*callbacks, **params):
    return classifier(nn.Conv2d(2, 3, 1), ignore_label=255, callbacks=list(callbacks), **params)


def test_a_metric_per_class_leaves_out_ignored_pixels():
    masks = MASKS.index_fill(0, torch.tensor([0]), 255)  # a batch with nothing to count
    net = segmenter(Metric("iou", MulticlassJaccardIndex(3, average=None)), predict_batch_size=1)
    row, known = net.fit(IMAGES, masks, X_val=IMAGES, y_val=masks).history_[-1], masks != 255
    expected = jaccard_score(masks[known], net.predict(IMAGES)[known.numpy()], average=None)
    assert [row[f"valid_iou_{label}"] for label in (1, 2, 3)] == pytest.approx(expected)


def test_a_function_may_pad_with_the_ignored_label_or_with_a_class(recwarn):
    def pad(value):
        return Augment(lambda X, y: (F.pad(X, (1, 1)), F.pad(y, (1, 1), value=value)), targets=True)

    padded = segmenter(pad(-100)).fit(IMAGES, MASKS)
    assert not [each for each in recwarn if "Augment" in str(each.message)]
    assert padded.history_[-1, "train_loss"] < padded.history_[0, "train_loss"]
    with_class = segmenter(pad(0)).fit(IMAGES, MASKS)
    assert with_class.predict(torch.zeros(1, 2, 1, 1)).item() == with_class.classes_[0]
