"""torchvision's transforms on a classifier's masks and a detector's boxes."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetClassifier
from netwrap.callbacks import Augment
from tests.support import Spy, seen

pytestmark = pytest.mark.slow
v2 = pytest.importorskip("torchvision.transforms.v2")
Mask = pytest.importorskip("torchvision.tv_tensors").Mask


def augmented_pixels(function, per_row=False):
    """Each pixel shows its class's position plus 1, so that padding is 0."""
    codes = torch.randint(3, (8, 9, 9))
    callbacks = [Augment(function, targets=True, per_row=per_row), Spy()]
    net = NeuralNetClassifier(nn.Conv2d(1, 3, 1), callbacks=callbacks, max_epochs=1)
    batch = seen(net.fit(codes[:, None] + 1.0, codes + 5))[0]
    return batch.X[:, 0].round().long(), batch.y


@pytest.mark.filterwarnings("error:Augment")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("fill", [0, {Mask: 255, "others": 0}])
def test_padding_is_ignored(per_row, fill):
    steps = [v2.RandomCrop(9, padding=3, fill=fill), v2.RandomRotation((20, 70), fill=fill)]
    shown, labels = augmented_pixels(v2.Compose(steps), per_row)
    assert (shown == 0).any() and torch.equal(labels, torch.where(shown > 0, shown - 1, -100))


@pytest.mark.filterwarnings("error:Augment")
@pytest.mark.parametrize("per_row", [False, True])
def test_a_class_that_is_named_as_the_fill_of_masks_is_trained(per_row):
    named = v2.RandomApply([v2.Pad(1, fill={Mask: 6, "others": 2})], p=1)
    shown, labels = augmented_pixels(v2.Compose([named, v2.Pad(1)]), per_row)
    assert (labels[:, 1, 1:-1] == 1).all() and (labels[:, 0] == -100).all()
    assert torch.equal(labels, torch.where(shown > 0, shown - 1, -100))


def test_a_transform_inside_a_function_needs_its_fill(recwarn):
    shown, labels = augmented_pixels(lambda *both: v2.Pad(1, {Mask: -100, "others": 0})(*both))
    assert torch.equal(labels == -100, shown == 0)
    assert not [each for each in recwarn if "Augment" in str(each.message)]
    shown, labels = augmented_pixels(lambda *both: v2.Pad(1)(*both))
    assert (labels[shown == 0] == 0).all()


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        found = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        return (
            {"loss_box": found.square().mean()} if self.training else [{"boxes": x} for x in found]
        )


@pytest.mark.parametrize("as_loader", [False, True])
def test_boxes_follow_their_images(as_loader):
    images = [torch.rand(3, 8, 10 + n) for n in range(4)]
    box = torch.tensor([[1.0, 2, 3, 4]])
    targets = [{"boxes": box.repeat(n, 1), "labels": torch.ones(n).long()} for n in range(4)]
    pairs = list(zip(images, targets, strict=True))
    loader = DataLoader(pairs, 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes()])
    callbacks = [Augment(transform, targets=True, per_row=True), Spy()]
    net = NeuralNet(Detector(3, 4), criterion="module", callbacks=callbacks, shuffle=False)
    batch = seen(net.set_params(max_epochs=1).fit(*[loader] if as_loader else (images, targets)))[0]
    for n, (image, target) in enumerate(zip(batch.X, batch.y, strict=True)):
        assert torch.equal(image.cpu(), images[n].flip(-1))
        assert target["boxes"].tolist() == [[7 + n, 2, 9 + n, 4]] * n
