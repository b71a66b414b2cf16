import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from sklearn.exceptions import NotFittedError

import netwrap
from netwrap._storage import atomic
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


def test_a_pipe_is_not_replaced_and_takes_the_file_once_opened(blobs, path):
    net = classifier(max_epochs=1).fit(*blobs)
    os.mkfifo(path)
    with pytest.raises(OSError, match=r"no regular file.*open\(path, 'wb'\)"):
        net.save(path)
    assert path.is_fifo()
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with open(path, "wb") as writer:
            net.save(writer)  # it fits into the pipe's buffer
        assert netwrap.load(reader).n_iter_ == 1


def test_a_read_only_file_or_a_folder_is_not_replaced(path):
    path.write_text("precious")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        storage.write({}, path)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        storage.write({}, path.parent)
    assert path.read_text() == "precious" and os.listdir(path.parent) == [path.name]
    path.chmod(0o644)
    storage.write({"step": 3}, path)
    assert storage.read(path)["step"] == 3


@pytest.mark.parametrize(
    "name", ["n" * 240 + ".pt", "n" * 255, "\N{GRINNING FACE}" * 63, "[a]*.pt"]
)
def test_any_name_that_the_disk_takes(tmp_path, name):
    storage.write({"step": 3}, tmp_path / name)
    assert os.listdir(tmp_path) == [name] and storage.read(tmp_path / name)["step"] == 3


KILLED_WHILE_WRITING = """
import os, runpy, signal, sys
from pathlib import Path

with runpy.run_path(sys.argv[1])["temporary_beside"](Path(sys.argv[2])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_kill_left_is_cleared_and_a_write_in_progress_is_not(path):
    for _ in range(2):
        subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, atomic.__file__, path])
        assert len(os.listdir(path.parent)) == 1
    foreign = path.with_name(".net.pt.download.partial")
    foreign.touch()
    with storage.replacing(path) as file:
        storage.write({}, path)
        file.write(b"the slower writer's")
    assert path.read_bytes() == b"the slower writer's"
    assert sorted(os.listdir(path.parent)) == [foreign.name, path.name]


# An interrupt may come between `open` and its `with`.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_while_writing_stays_an_interrupt(path, interrupt):
    def handler(*_):
        raise interrupt

    state = {"weights": [torch.ones(2**15) for _ in range(20)]}
    storage.write(state, path)
    start = time.perf_counter()
    storage.write(state, io.BytesIO())
    duration = time.perf_counter() - start
    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops an interrupt that comes within a finalizer
    try:
        for delay in np.linspace(duration / 20, duration, 20):
            with pytest.raises(interrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                storage.write(state, path)
                time.sleep(10)
            assert len(storage.read(path)["weights"]) == 20
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert os.listdir(path.parent) == [path.name]


def test_a_writer_that_an_interrupt_left_unfinished_does_not_abort(path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.serialization._open_zipfile_writer_buffer, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        storage.write({"weights": torch.ones(3)}, path)
    gc.collect()
    assert os.listdir(path.parent) == []
