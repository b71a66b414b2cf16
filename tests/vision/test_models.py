"""torchvision's segmenters and detectors, against plain loops."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetClassifier

pytestmark = pytest.mark.slow
models = pytest.importorskip("torchvision.models")
ops = pytest.importorskip("torchvision.ops")

EXAMPLE = Path(__file__).parents[2] / "examples" / "vision.py"
SETTINGS = {"optimizer": torch.optim.SGD, "lr": 0.01, "max_epochs": 2, "device": "cpu"}
IN_ORDER = {"batch_size": 4, "shuffle": False}
BATCHES = [slice(0, 4), slice(4, 8), slice(8, 10)]


def backbone(channels=8):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, 2, 1))
    layers.out_channels = channels
    return layers


def trained(module, loss_of):
    module = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    for rows in BATCHES * 2:
        optimizer.zero_grad()
        loss_of(module, rows).backward()
        optimizer.step()
    return module.eval()


def assert_same_weights(net, module):
    torch.testing.assert_close(net.module_.state_dict(), module.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_segmenter_skips_unlabelled_pixels():
    torch.manual_seed(0)
    features = models._utils.IntermediateLayerGetter(backbone(), {"0": "low", "2": "high"})
    module, X = models.segmentation.LRASPP(features, 8, 8, 3, 8), torch.rand(10, 3, 16, 16)
    y = X.argmax(1).masked_fill(torch.rand(10, 16, 16) < torch.rand(10, 1, 1), 255)
    net = NeuralNetClassifier(module, ignore_label=255, scoring="jaccard_macro")
    net.set_params(**SETTINGS, **IN_ORDER).fit(X, y.byte(), X_val=X, y_val=y.byte())

    def loss_of(module, rows):
        return F.cross_entropy(module(X[rows])["out"], y[rows], ignore_index=255)

    reference = trained(module, loss_of)
    assert_same_weights(net, reference)
    predicted, known = torch.tensor(net.predict(X)), y != 255
    assert (predicted == reference(X)["out"].argmax(1)).float().mean() > 0.99
    iou = jaccard_score(y[known], predicted[known], average="macro")
    assert net.history_[-1, "valid_jaccard_macro"] == pytest.approx(iou, abs=1e-3)
    loss = loss_of(reference, slice(None)).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(loss, rel=1e-4)


def detector(kind):
    detection, size = models.detection, {"min_size": 32, "max_size": 32}
    anchors = detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone(), 3, anchor_generator=anchors, score_thresh=0, **size)
    if kind == "SSD":
        boxes = detection.anchor_utils.DefaultBoxGenerator([[2]])
        return detection.ssd.SSD(backbone([8]), boxes, (32, 32), 3)
    # It draws up to 256 anchors and 512 proposals. With fewer it takes all, so no seed matters.
    return detection.FasterRCNN(
        backbone(),
        rpn_anchor_generator=anchors,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(32, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        **size,
    )


@pytest.mark.parametrize("from_loader", [False, True])
@pytest.mark.parametrize("kind", ["RetinaNet", "SSD", "FasterRCNN"])
def test_a_detector_trains_on_its_own_losses(kind, from_loader):
    torch.manual_seed(0)
    module, X = detector(kind), [torch.rand(3, 32, 28 + 2 * (i % 3)) for i in range(10)]
    boxes, labels = torch.tensor([[2.0, 2, 12, 12], [10, 10, 26, 26]]), torch.tensor([1, 2])
    y = [{"boxes": boxes[: i % 3], "labels": labels[: i % 3]} for i in range(10)]
    net = NeuralNet(module, criterion="module", **SETTINGS)
    if from_loader:
        pairs = list(zip(X, y, strict=True))
        loader = DataLoader(pairs, 4, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
        net.fit(loader, X_val=loader)
    else:
        net.set_params(**IN_ORDER).fit(X, y, X_val=X, y_val=y)

    # Equal running statistics show that validation left BatchNorm alone.
    reference = trained(module, lambda module, rows: sum(module(X[rows], y[rows]).values()))
    assert_same_weights(net, reference)
    last = net.history_[-1]
    parts = [x for name, x in last.items() if name.startswith("valid_") and name.count("_") > 1]
    assert len(parts) > 1 and last["valid_loss"] == pytest.approx(sum(parts), rel=1e-5)
    found = net.predict(X[:1])[0]
    expected = net.module_(X[:1])[0]
    assert len(found["boxes"]) and len(net.predict(X)) == len(X)
    torch.testing.assert_close({k: torch.tensor(x) for k, x in found.items()}, expected)


def test_the_example_finds_the_squares():
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert script["segmenter"].history_[-1, "valid_jaccard_macro"] > 0.7
    assert script["detector"].history_[-1, "valid_iou"] > 0.6
