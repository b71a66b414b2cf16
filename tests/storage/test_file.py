import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from sklearn.exceptions import NotFittedError

import netwrap
from netwrap._storage import file as storage
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@given(
    arrays.arrays(arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), (0, 2))
    | arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0)
    )
)
def test_any_array_comes_back(tmp_path, array):
    storage.write({"nested": [{"array": array}]}, tmp_path / "file")
    found = storage.read(tmp_path / "file")["nested"][0]["array"]
    np.testing.assert_array_equal(found, array, strict=True)


def test_saving_needs_a_fit_and_a_folder(blobs, path):
    with pytest.raises(NotFittedError):
        classifier().save(path)
    with pytest.raises(FileNotFoundError, match="net.pt: the folder"):
        classifier(max_epochs=1).fit(*blobs).save(path.parent / "missing" / "net.pt")


def test_saving_keeps_a_link_and_the_file_s_permissions(blobs, path):
    net, link = classifier(max_epochs=1).fit(*blobs), path.with_name("latest.pt")
    net.save(path)
    path.chmod(0o600)
    link.symlink_to(path)
    net.partial_fit(*blobs).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert classifier().load(path).n_iter_ == 2


def flip_a_weight(path, net):
    content = bytearray(path.read_bytes())
    content[content.index(next(net.module_.parameters()).detach().cpu().numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path, net: path.write_bytes(path.read_bytes()[:-30]), "is truncated"),
        (lambda path, net: path.write_bytes(b""), "is truncated"),
        (flip_a_weight, "is damaged"),
        (lambda path, net: torch.save({"netwrap_format": 4}, path), "newer format 4"),
        (lambda path, net: torch.save({"netwrap_format": 1}, path), "is damaged"),
        (lambda path, net: torch.save(net.module_.state_dict(), path), "not a netwrap file"),
        (lambda path, net: torch.save(net.module_, path), "would run code"),
        (lambda path, net: path.write_bytes(pickle.dumps(net)), "not a netwrap file"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(blobs, path, spoil, message):
    net = classifier(max_epochs=1).fit(*blobs)
    net.save(path)
    spoil(path, net)
    before, attributes = weights(net.partial_fit(*blobs).module_), dict(vars(net))
    with pytest.raises(ValueError, match=message):
        net.load(path)
    assert vars(net).keys() == attributes.keys() and net._model is attributes["_model"]
    assert np.array_equal(weights(net.module_), before)


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_no_flipped_bit_gives_other_content(path, stride):
    storage.write({"weights": torch.arange(8.0), "step": 3}, path)
    content, refused = path.read_bytes(), 0
    for position in range(0, 8 * len(content), stride):
        spoiled = bytearray(content)
        spoiled[position // 8] ^= 1 << position % 8
        path.write_bytes(spoiled)
        try:
            state = storage.read(path)
        except ValueError as error:
            assert "damaged" in str(error) or "truncated" in str(error), position
            refused += 1
        else:  # padding, or a date
            assert state["weights"].equal(torch.arange(8.0)) and state["step"] == 3
    assert refused


class Pipe(io.RawIOBase):
    """Cannot seek, and takes or gives a few bytes at a time."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data[:1000]
        return len(data[:1000])

    def readinto(self, target):
        size = min(len(target), len(self.content), 1000)
        target[:size], self.content = self.content[:size], self.content[size:]
        return size


@pytest.mark.parametrize("frozen", [True, False])
def test_file_objects(blobs, path, frozen):
    net, pipe = classifier(max_epochs=1).fit(*blobs), Pipe()
    net.save(pipe, frozen=frozen)
    with open(path, "wb") as file:
        file.write(b"header")
        net.save(file, frozen=frozen)
    with open(path, "rb") as file:
        file.read(6)
        for loaded in (classifier().load(pipe), netwrap.load(file)):
            assert np.array_equal(weights(loaded.module_), weights(net.module_))
        with pytest.raises(ValueError, match=r"net.pt is truncated.*seek\(0\)"):
            netwrap.load(file)
    with open(path) as text, pytest.raises(TypeError, match="binary mode"):
        netwrap.load(text)


def test_other_archives_are_foreign(path):
    np.savez(other := path.with_suffix(".npz"), a=np.ones(3))
    with pytest.raises(ValueError, match="not a netwrap file"):
        netwrap.load(other)
