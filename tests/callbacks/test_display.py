"""The epoch table and the bar."""

import functools
import pickle
import re
import sys

import pytest
import torch
import tqdm

from netwrap.callbacks import Callback
from tests.support import Interrupt, classifier


class Script(Callback):
    """Records given values, one an epoch."""

    def __init__(self, **columns):
        self.columns = columns

    def on_epoch_end(self, ctx):
        for name, values in self.columns.items():
            if values[ctx.epoch - 1] is not ...:
                ctx.history.record(name, values[ctx.epoch - 1])


def table(text):
    header, *rows = (line.split() for line in text.splitlines())
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def screen(text):
    """The lines that a terminal is left with."""

    def overwrite(old, new):
        return new + old[len(new) :]

    lines = (functools.reduce(overwrite, line.split("\r")) for line in text.split("\n"))
    return [line.rstrip() for line in lines if line.strip()]


def test_a_fit_is_silent_by_default(blobs, capsys):
    classifier().fit(*blobs)
    assert capsys.readouterr() == ("", "")


def test_the_table_stars_each_best_so_far(blobs, capsys):
    script = Script(my_loss=[3.0, 4.0, 2.0, 2.0], other=[1.0, 2e-7, 3e7, 0.0])
    net = classifier(verbose=1, max_epochs=4, scoring="neg_log_loss", callbacks=[script])
    history, out = net.fit(*blobs).history_, capsys.readouterr().out
    shown = table(out)
    assert shown["epoch"] == ["1", "2", "3", "4"]
    assert shown["my_loss"] == ["3.0000*", "4.0000", "2.0000*", "2.0000"]
    assert shown["other"] == ["1.0000", "2.00e-07", "3.00e+07", "0.0000"]
    for name in ("train_loss", "valid_neg_log_loss"):  # both improve in every epoch
        assert shown[name] == [f"{value:.4f}*" for value in history[:, name]]
    ends = {tuple(m.end() for m in re.finditer(r"[^ *]+", line)) for line in out.splitlines()}
    assert len(ends) == 1


def test_partial_fits_share_a_header_and_their_best(blobs, capsys):
    net = classifier(verbose=1, callbacks=[Script(my_loss=[1.0, 2.0, 0.5])])
    for _ in range(3):
        net.partial_fit(*blobs)
    assert table(capsys.readouterr().out)["my_loss"] == ["1.0000*", "2.0000", "0.5000*"]


def test_a_late_column_gets_a_header_and_text_stays_on_its_line(blobs, capsys):
    script = Script(note=[..., "a\nb\x1b[0m", ...], rows=[[1], [2], [3]])
    classifier(verbose=1, max_epochs=3, callbacks=[script]).fit(*blobs)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["epoch", "1", "epoch", "2", "3"]
    assert lines[2].split() == ["epoch", "train_loss", "note", "lr", "dur"]
    assert r"a\nb\x1b[0m" in lines[3]


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 9), (2, 6)])
def test_the_bar_stays_under_the_table(blobs, capsys, monkeypatch, accumulate, steps):
    monkeypatch.setattr(tqdm, "tqdm", functools.partial(tqdm.tqdm, mininterval=0))
    net = classifier(verbose=2, max_epochs=3, accumulate_batches=accumulate).fit(*blobs)
    out = capsys.readouterr().out
    *rows, bar = screen(out)
    assert table("\n".join(rows))["epoch"] == ["1", "2", "3"]
    assert bar.startswith("epoch 3/3: 100%") and f" {steps}/{steps} " in bar
    assert bar.endswith(f"loss={net.history_[-1, 'train_loss']:.4f}]")
    assert re.search(rf" 1/{steps} \[\d+:\d+<\d+:\d+, +[\d.]+(step/s|s/step), loss=\d", out)


def test_the_bar_learns_the_length_of_a_stream(blobs, capsys):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*blobs, strict=True)

    classifier(verbose=2, max_epochs=2).fit(Stream())
    assert " 3/6 " in capsys.readouterr().out


def test_an_interrupt_closes_the_bar(blobs, capsys):
    net = classifier(verbose=2, callbacks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        net.fit(*blobs)
    out = capsys.readouterr().out
    assert out.endswith("\n") and screen(out)[-1].startswith("epoch 2/8")
    assert pickle.loads(pickle.dumps(net)).n_iter_ == 1


def test_the_bar_names_its_extra(blobs, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match=r"\[progress\]"):
        classifier(verbose=2).fit(*blobs)
