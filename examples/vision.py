"""Segment and detect squares in made-up images, with torchvision's models and transforms.

    pip install torchvision
    python examples/vision.py

Nothing is downloaded: the models are small, and start from random weights.
"""

import torch
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.ops import box_iou
from torchvision.transforms import v2

from netwrap import NeuralNet, NeuralNetClassifier
from netwrap.callbacks import Augment

# Each image has a red square (class 1) or a green one (class 2), with an unlabelled edge.
torch.manual_seed(0)
images, masks = torch.rand(96, 3, 32, 32) / 2, torch.zeros(96, 32, 32, dtype=torch.uint8)
targets = []
for image, mask in zip(images, masks, strict=True):
    (x, y), label = torch.randint(1, 18, (2,)).tolist(), int(torch.randint(1, 3, ()))
    image[label - 1, y : y + 14, x : x + 14] = 1
    mask[y - 1 : y + 15, x - 1 : x + 15] = 255
    mask[y : y + 14, x : x + 14] = label
    boxes = torch.tensor([[x, y, x + 14, y + 14]], dtype=torch.float32)
    targets.append({"boxes": boxes, "labels": torch.tensor([label])})

transform = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32, padding=2)])
segmenter = NeuralNetClassifier(
    lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3),
    ignore_label=255,
    scoring="jaccard_macro",
    callbacks=[Augment(transform, targets=True, per_row=True)],
    lr=0.003,
    batch_size=8,
    max_epochs=4,
    random_state=0,
    verbose=1,
)
for layer in segmenter.module.modules():
    if isinstance(layer, nn.BatchNorm2d):
        layer.momentum = 0.2  # MobileNet's 0.01 needs hundreds of steps to find the statistics
segmenter.fit(images, masks)

backbone = nn.Sequential(nn.Conv2d(3, 32, 5, 2, 2), nn.ReLU(), nn.Conv2d(32, 32, 5, 2, 2))
backbone.out_channels = 32
anchors = AnchorGenerator(sizes=((4,),), aspect_ratios=((1.0,),))
head = FCOSHead(32, num_anchors=1, num_classes=3, num_convs=1)
module = FCOS(backbone, 3, min_size=32, max_size=32, anchor_generator=anchors, head=head)


def best_box_iou(net, X, y):
    pairs = zip(net.predict(X), y, strict=True)
    ious = [box_iou(torch.tensor(found["boxes"][:1]), true["boxes"]).sum() for found, true in pairs]
    return sum(ious) / len(ious)


detector = NeuralNet(
    module,
    criterion="module",
    scoring={"iou": best_box_iou},
    callbacks=[Augment(v2.RandomHorizontalFlip(), targets=True, per_row=True)],
    lr=0.003,
    batch_size=8,
    max_epochs=10,
    random_state=0,
    verbose=1,
)
detector.fit(images, targets)
print(detector.predict(images[:1])[0]["boxes"][0], "for", targets[0]["boxes"][0])
