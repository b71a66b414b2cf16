"""Augment with torchvision's own transforms."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNet, NeuralNetClassifier
from netwrap.callbacks import Augment, Checkpoint
from tests.support import Spy, seen, weights

pytestmark = pytest.mark.slow
v2 = pytest.importorskip("torchvision.transforms.v2")

IMAGES = torch.rand(16, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 0.9 + 0.1
LABELS = torch.arange(16) % 2
SETTINGS = {"max_epochs": 1, "shuffle": False, "random_state": 0}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, image, age=None):
        return self.conv(image).mean((2, 3))


def first_batch(kind, module, augment, X, y, **params):
    return seen(kind(module, callbacks=[augment, Spy()], **SETTINGS, **params).fit(X, y))[0]


@pytest.mark.parametrize("per_row", [False, True])
def test_each_image_or_each_batch_gets_a_draw(per_row):
    flip = Augment(v2.RandomHorizontalFlip(), per_row=per_row)
    X = first_batch(NeuralNetClassifier, Small, flip, IMAGES, LABELS).X.cpu()
    kept, flipped = ((each == X).flatten(1).all(1) for each in (IMAGES, IMAGES.flip(-1)))
    assert (kept ^ flipped).all() and len(flipped.unique()) == 1 + per_row


def test_a_resumed_fit_is_the_same_and_another_transform_starts_afresh(tmp_path):
    def fit(epochs, padding=2, folder=tmp_path):
        transform = v2.Compose([v2.RandomCrop(8, padding), v2.ColorJitter(0.3)])
        callbacks = [Augment(transform, per_row=True), Checkpoint(folder, resume=True)]
        net = NeuralNetClassifier(Small, callbacks=callbacks, max_epochs=epochs, random_state=0)
        return pickle.loads(pickle.dumps(net.fit(IMAGES, LABELS)))

    fit(2)
    resumed, unbroken = fit(4), fit(4, folder=tmp_path / "other")
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000002.pt"
    np.testing.assert_array_equal(weights(resumed.module_), weights(unbroken.module_))
    assert fit(4, padding=1).callbacks_["Checkpoint"].resumed_from_ is None


@pytest.mark.parametrize("per_row", [False, True])
def test_masks_follow_their_images(per_row):
    transform = v2.Compose([v2.RandomHorizontalFlip(0.9), v2.RandomCrop(5)])
    augment, masks = Augment(transform, targets=True, per_row=per_row), (IMAGES[:, 0] > 0.5).long()
    loss = {"criterion": nn.CrossEntropyLoss}
    batch = first_batch(NeuralNet, nn.Conv2d(3, 2, 1), augment, IMAGES, masks, **loss)
    assert type(batch.y) is torch.Tensor and batch.y.shape == (16, 5, 5)
    assert torch.equal(batch.y, (batch.X[:, 0] > 0.5).long())


def test_a_dict_needs_its_field_named():
    X, flip = {"age": torch.rand(16, 1, 1, 2), "image": IMAGES}, v2.RandomHorizontalFlip(1)
    with pytest.raises(ValueError, match="field="):
        first_batch(NeuralNetClassifier, Small, Augment(flip), X, LABELS)
    batch = first_batch(NeuralNetClassifier, Small, Augment(flip, field="image"), X, LABELS)
    assert torch.equal(batch.X["image"].cpu(), IMAGES.flip(-1))
    assert torch.equal(batch.X["age"].cpu(), X["age"])


def test_cutmix_gives_soft_labels():
    augment = Augment(v2.CutMix(num_classes=2), targets=True)
    batch = first_batch(NeuralNetClassifier, Small, augment, IMAGES, LABELS)
    assert batch.y.shape == (16, 2) and 0 < batch.y.min() < 1


def test_images_from_0_to_255_are_refused():
    X, jitter = (255 * IMAGES).byte(), Augment(v2.ColorJitter(0.2))
    with pytest.raises(ValueError, match="floats from 0 to 1"):
        first_batch(NeuralNetClassifier, Small, jitter, X, LABELS)
