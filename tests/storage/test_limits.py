"""A small file cannot take much memory, and honest nets are not refused for it."""

import io
import time
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import netwrap
from tests.loading.test_load import Own
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class NoLargeTensor(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            assert result.untyped_storage().nbytes() < 2**26
        return result


def altered(net, path, keys, value):
    net.save(path)
    node = content = torch.load(path, "cpu")
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = value
    torch.save(content, path)


def doubled(times):
    nested = [0]
    for _ in range(times):
        nested = [nested, nested]
    return nested


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("estimator", "params", "module__hidden"), (10**9,)),
        (("estimator", "params", "module__hidden"), (10**17, 10**17)),
        (("estimator", "params", "module__hidden"), (20_000, 20_000)),
        (("estimator", "params", "module__hidden"), (1,) * 5000),
        (("estimator", "params", "module__hidden"), (1,) * 70_000),
        (("schema", "row_shape"), (10**4, 10**4)),
        (("task", "out_features"), 10**8),
        (("components", "module", "0.weight"), torch.zeros(1).expand(10**8, 5)),
        (("attributes", "module", "tree"), ("tensor", torch.zeros(1).expand(10**9))),
        (("attributes", "module", "tree"), list(torch.zeros(10**5).expand(3000, -1))),
        (("history",), [{"epoch": doubled(60)}]),
    ],
)
def test_a_small_file_that_declares_much_is_refused(blobs, path, keys, value):
    altered(classifier(max_epochs=1).fit(*blobs), path, keys, value)
    start = time.process_time()
    with pytest.raises(ValueError, match="larger than|repeat far|overflow"), NoLargeTensor():
        netwrap.load(path)
    assert time.process_time() - start < 20


def test_the_size_of_your_own_class_is_checked_too(blobs, path):
    net = classifier(Own, max_epochs=1).fit(*blobs)
    altered(net, path, ("estimator", "params", "module__width"), 10**8)
    with pytest.raises(ValueError, match="far larger"), NoLargeTensor():
        netwrap.load(path, module=Own)
    altered(net, path, ("schema", "row_shape"), (10**8,))
    with pytest.raises(ValueError, match="far larger"), NoLargeTensor():
        net.load(path)


def test_claimed_frozen_weights_do_not_excuse_a_built_in_module(blobs, path):
    net = classifier(max_epochs=1).fit(*blobs)
    net.save(path)
    content = torch.load(path, "cpu") | {"frozen_bytes": 10**12}
    content["estimator"]["params"]["module__hidden"] = (10**8,)
    torch.save(content, path)
    with pytest.raises(ValueError, match="far larger"), NoLargeTensor():
        netwrap.load(path)


def test_an_archive_that_inflates_is_refused():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(2**23))
    with pytest.raises(ValueError, match="would inflate to 8,388,608 bytes"):
        netwrap.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_constructor_may_make_more_than_it_keeps(blobs, path, reads_values):
    def cut_short():
        whole = torch.empty(2**25)  # as a pretrained net, of which one layer is kept
        return nn.Linear(5, 3 + int(whole[0].zero_() if reads_values else 0))

    net = classifier(cut_short, max_epochs=1).fit(*blobs)
    net.save(path)
    loaded = netwrap.load(path, module=cut_short)
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
