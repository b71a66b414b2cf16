import copy
import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetGAN, NeuralNetRegressor
from netwrap.callbacks import Augment, Checkpoint, Mixup
from tests.callbacks.support import floats, in_order, plain_loop
from tests.support import Interrupt, Spy, classifier, seen, stack, weights
from tests.torchrun import torchrun


def jitter(X):
    return X + torch.randn_like(X) * np.random.rand()


def rows_seen(net, part="X"):
    return torch.cat([getattr(batch, part) for batch in seen(net)]).cpu().numpy()


@pytest.mark.cpu
@pytest.mark.parametrize("per_row", [False, True])
def test_training_equals_a_loop_on_changed_rows_and_the_rest_sees_them_as_given(blobs, per_row):
    X, y = blobs
    module, augment = stack(), Augment(lambda x: x.flip(-1), per_row=per_row)
    net = in_order(module, augment).fit(X, y, X_val=X, y_val=y)
    plain_loop(module, (X[:, ::-1].copy(), y), 4)
    torch.testing.assert_close(floats(net.module_), floats(module))
    logits = module(torch.tensor(X)).detach()
    torch.testing.assert_close(net.forward(X), logits)
    loss = nn.functional.cross_entropy(logits, torch.tensor(y))
    assert net.history_[-1, "valid_loss"] == pytest.approx(float(loss), rel=1e-4)


@given(n_rows=st.integers(3, 20), size=st.integers(1, 7), per_row=st.booleans())
def test_one_draw_for_each_row_or_for_each_batch(n_rows, size, per_row):
    shift = Augment(lambda x: x + np.random.rand(), per_row=per_row)
    net = NeuralNet(nn.Linear(2, 1), callbacks=[Spy(), shift], batch_size=size, max_epochs=1)
    net.fit(np.ones((n_rows, 2)), np.ones((n_rows, 1)))
    assert len(np.unique(rows_seen(net))) == (n_rows if per_row else -(-n_rows // size))


def test_a_resumed_fit_equals_an_unbroken_one(blobs, tmp_path):
    def new(function, *more):
        callbacks = [Augment(function, per_row=True), Checkpoint(tmp_path, resume=True), *more]
        return classifier(callbacks=callbacks, max_epochs=3)

    stop = type("Stop", (Interrupt,), {"run_stage": "report"})()
    with pytest.raises(KeyboardInterrupt):
        new(jitter, stop).fit(*blobs)
    resumed = new(jitter).fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000001.pt"
    unbroken = classifier(callbacks=[Augment(jitter, per_row=True)], max_epochs=3).fit(*blobs)
    np.testing.assert_array_equal(weights(resumed.module_), weights(unbroken.module_))
    assert new(lambda x: -x).fit(*blobs).callbacks_["Checkpoint"].resumed_from_ is None


def test_an_edit_in_place_spares_the_users_tensors(blobs):
    X, y = map(torch.tensor, blobs)
    before, batches = X.clone(), DataLoader([(X, y)], batch_size=None)
    classifier(callbacks=[Augment(lambda x: x.neg_())], max_epochs=1).fit(batches)
    assert torch.equal(X, before)


def test_a_regressors_targets_come_in_their_own_units(blobs):
    X, y = blobs[0], 100 + 5 * blobs[0][:, 0]
    mirror = Augment(lambda X, y: (-X, -y), targets=True)
    net = NeuralNetRegressor(callbacks=[mirror, Spy()], max_epochs=1, shuffle=False).fit(X, y)
    np.testing.assert_allclose(rows_seen(net, "y") * y.std() + y.mean(), -y, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*constant")
def test_a_gans_real_rows_are_changed(blobs):
    X = blobs[0]
    plain, mirrored = (
        NeuralNetGAN(callbacks=[Augment(f), Spy()], max_epochs=1, random_state=0).fit(X)
        for f in (lambda x: x, lambda x: 2 * x.new_tensor(X.mean(0)) - x)
    )
    assert np.corrcoef(rows_seen(plain, "y")[:, 0], rows_seen(mirrored, "y")[:, 0])[0, 1] < -0.999


class TwoInputs(nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b)


@pytest.mark.parametrize("per_row", [False, True])
def test_dicts_and_tuples_whole_or_by_field(blobs, per_row):
    X, y = blobs
    for data, key, augment in [
        ({"a": X, "b": X}, ("a", "b"), Augment(torch.neg, field="b")),
        ((X, X), (0, 1), Augment(torch.neg, field=1)),
        ({"a": X, "b": X}, ("a", "b"), Augment(lambda x: {**x, "b": -x["b"]})),
    ]:
        callbacks = [augment.set_params(per_row=per_row), Spy()]
        net = classifier(TwoInputs(5, 3), callbacks=callbacks, max_epochs=1, shuffle=False)
        first = seen(net.fit(data, y))[0].X
        np.testing.assert_array_equal(first[key[0]].cpu(), X[:128])
        np.testing.assert_array_equal(first[key[1]].cpu(), -X[:128])


@pytest.mark.parametrize("per_row", [False, True])
def test_a_datasets_several_inputs_stay_arguments(blobs, per_row):
    items = DataLoader([((x, x), label) for x, label in zip(*blobs, strict=True)], 50)
    callbacks = [Augment(lambda pair: (pair[0], -pair[1]), per_row=per_row), Spy()]
    a, b = seen(classifier(TwoInputs(5, 3), callbacks=callbacks, max_epochs=1).fit(items))[0].X
    assert a.shape == (50, 5) and torch.equal(a, -b)


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        found = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        return {"loss": found.square().mean()} if self.training else [{"boxes": x} for x in found]


def test_lists_of_images_and_their_boxes():
    def grow(image, target):
        return image.repeat_interleave(2, 1).repeat_interleave(2, 2), {"boxes": 2 * target["boxes"]}

    def grow_all(*both):
        return tuple(zip(*map(grow, *both), strict=True))

    images = [torch.rand(3, 4, 5 + n) for n in range(3)]
    targets = [{"boxes": torch.ones(n, 4)} for n in range(3)]
    for augment in (Augment(grow, targets=True, per_row=True), Augment(grow_all, targets=True)):
        net = NeuralNet(Detector(3, 4), criterion="module", callbacks=[augment, Spy()])
        (batch,) = seen(net.set_params(max_epochs=1, shuffle=False).fit(images, targets))
        assert [image.shape[-1] for image in batch.X] == [10, 12, 14]
        assert [target["boxes"].sum() for target in batch.y] == [0, 8, 16]


def test_it_runs_before_mixup_wherever_it_is_listed(blobs):
    def relabel(X, y):
        assert y.dtype == torch.int64
        return X, (y + 1) % 3

    net = classifier(callbacks=[Mixup(), Augment(relabel, targets=True)]).fit(*blobs)
    assert net.score(blobs[0], (blobs[1] + 1) % 3) > 0.9


IMAGES = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
MASKS = (IMAGES[:, 0] > 0.5).long()


def sometimes(function, draw=np.random.rand):
    return lambda x: function(x) if draw() < 0.5 else x


def turn(x):
    matrix = x.new_tensor([[0.9, -0.44, 0], [0.44, 0.9, 0]]).expand(len(x), 2, 3)
    return F.grid_sample(x, F.affine_grid(matrix, x.shape, False), align_corners=False)


def segmenter(function, **options):
    callbacks = [Augment(function, **options), Spy()]
    return classifier(nn.Conv2d(3, 2, 1), callbacks=callbacks, max_epochs=1)


@pytest.mark.parametrize(
    ("function", "per_row"),
    [
        (lambda x: x.flip(-1), False),
        (sometimes(lambda x: x.flip(-2)), True),
        (lambda x: x.transpose(-1, -2), False),
        (lambda x: x.roll(int(torch.randint(-1, 2, ())), -1), True),
        (lambda x: 0.8 * x.flip(-1) + 0.1 * torch.randn_like(x), False),
        (lambda x: F.interpolate(x[..., 1:6, 1:6], 8, mode="bilinear"), False),
        (turn, False),
    ],
)
def test_masks_that_stay_behind_are_refused(function, per_row):
    net = segmenter(function, per_row=per_row)
    with pytest.raises(ValueError, match="not their masks.*targets=True.*augment_targets"):
        net.fit(IMAGES, MASKS)
    assert net.set_params(callbacks__Augment__targets=False).fit(IMAGES, MASKS).n_iter_ == 1


def test_masks_that_follow_are_learned():
    net = segmenter(lambda X, y: (X.flip(-1), y.flip(-1)), targets=True)
    assert net.set_params(max_epochs=30, lr=0.3).fit(IMAGES, MASKS).score(IMAGES, MASKS) > 0.9


def test_boxes_and_the_images_of_a_dict_are_checked_too():
    flip = Augment(lambda image: image.flip(-1), per_row=True)
    detector = NeuralNet(Detector(3, 4), criterion="module", callbacks=[flip], max_epochs=1)
    with pytest.raises(ValueError, match="augment_targets"):
        detector.fit(list(IMAGES), [{"boxes": torch.ones(1, 4)} for _ in IMAGES])
    with pytest.raises(ValueError, match="augment_targets"):
        segmenter(lambda X: {"input": X["input"].flip(-1)}).fit({"input": IMAGES}, MASKS)


def erase(x):
    row, column = torch.randint(5, (2,))
    x[..., row : row + 4, column : column + 4] = 0
    return x


def colour_jitter(x):
    brightness, contrast = 0.5 + torch.rand(2)
    mean = x.mean((-1, -2, -3), keepdim=True)
    return (brightness * (mean + contrast * (x - mean))).clamp(0, 1)[:, torch.randperm(3)]


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.filterwarnings("error::netwrap.NetwrapWarning")
@pytest.mark.parametrize(
    "function",
    [
        jitter,
        colour_jitter,
        lambda x: erase(colour_jitter(x)),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.dropout(x, 0.5),
        lambda x: x + x.new_tensor(OWN_GENERATOR.normal(size=x.shape)),
        sometimes(lambda x: 1 - x, OWN_GENERATOR.random),
    ],
)
def test_a_function_that_moves_no_pixel_passes(function):
    assert segmenter(function).fit(IMAGES, MASKS).n_iter_ == 1


def test_the_checks_leave_the_draws_as_they_were():
    checked = segmenter(jitter).set_params(batch_size=4)
    unchecked = copy.deepcopy(checked).set_params(skip_checks="all")
    rows = [rows_seen(net.fit(IMAGES, MASKS)) for net in (checked, unchecked)]
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize("factor", [1 / 255, 1 / 20, 20])
def test_scaling_that_prediction_would_miss_is_refused(blobs, factor):
    net = classifier(callbacks=[Augment(lambda x: (x + 0.1 * torch.randn_like(x)) * factor)])
    with pytest.raises(ValueError, match="Scale X before fit.*augment_scale"):
        net.fit(*blobs)
    assert classifier(callbacks=[Augment(jitter)]).fit(*blobs).score(*blobs) > 0.9


def test_an_extreme_draw_or_an_erased_outlier_is_no_scaling(blobs):
    X, y = blobs[0].copy(), blobs[1]
    gains = itertools.cycle([30, 1, 0.5, 2, 1 / 30])
    classifier(callbacks=[Augment(lambda x: x * next(gains))], max_epochs=1).fit(X, y)
    X[0, 0] = 200
    classifier(callbacks=[Augment(lambda x: x.clamp(-5, 5))], shuffle=False).fit(X, y)


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (Augment(nn.Dropout), "transform instance"),
        (Augment(lambda X, y: (X, y)), "with targets=True"),
        (Augment(jitter, targets=True), "with targets=True"),
        (Augment(lambda X, y: X, targets=True), "a pair"),
        (Augment(lambda X: None), "also after an edit"),
        (Augment(lambda X: torch.cat([X, X])), "128 rows that it got, but returned 256"),
        (Augment(lambda X, y: (X, y[1:]), targets=True), "but returned 127"),
        (Augment(lambda X: X.cpu().numpy()), "returned ndarray"),
        (Augment(lambda x: x[x > 0], per_row=True), "one shape for all rows"),
        (Augment(jitter, field="image"), "leave field unset"),
    ],
)
def test_augment_refuses(blobs, augment, message):
    with pytest.raises((TypeError, ValueError), match=message):
        classifier(callbacks=[augment]).fit(*blobs)


@pytest.mark.slow
def test_workers_draw_differently_and_are_pruned_together():
    done = torchrun(2, "-m", "tests.callbacks.distributed_workers")
    assert done.returncode == 0, done.stderr
    epochs, draws = zip(*re.findall(r"<(\d+) (\S+)>", done.stdout), strict=True)
    assert epochs == ("1", "1") and len(set(draws)) == 2
