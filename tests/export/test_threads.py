"""`export` beside other threads."""

import builtins
import logging
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from tests.export import cases
from tests.export.cases import assert_same
from tests.export.test_files import opened

HOOK = {}


def paused(linear, x):
    """Let another thread run in the middle of the trace."""
    if torch.compiler.is_exporting() and HOOK:
        thread = threading.Thread(target=HOOK.pop("during"))
        thread.start()
        thread.join()
    return linear(x.view(len(x), -1))


def process_state():
    loggers = (logging.root, logging.getLogger("torch"))
    return {
        "streams": (sys.stdout, sys.stderr),
        "logging": logging.root.manager.disable,
        "handlers": [list(each.filters) for logger in loggers for each in logger.handlers],
        "warnings": list(warnings.filters),
        "builtins": dict(vars(builtins)),
        "modules": (nn.Module.__call__, nn.Module.__getattr__),
        "flags": (torch.backends.mkldnn.enabled, torch.compiler.is_compiling()),
        "generators": (torch.get_rng_state().tolist(), random.getstate()),
    }


def test_other_threads_log_print_warn_and_draw_as_ever(tmp_path, caplog, capsys, recwarn):
    net, X = cases.custom(paused)
    seen = {}

    def work():
        logging.getLogger("server").error("from the server")
        print("to stdout")
        print("to stderr", file=sys.stderr)
        warnings.warn("a warning of the server's", stacklevel=1)
        seen.update(has_len="len" in globals(), drawn=random.random())

    HOOK["during"] = work
    net.export(tmp_path / "net.pt2", X[:1])
    assert caplog.messages == ["from the server"]
    assert capsys.readouterr() == ("to stdout\n", "to stderr\n")
    assert "a warning of the server's" in [str(each.message) for each in recwarn]
    assert not seen["has_len"]
    assert random.random() != seen["drawn"]


def test_another_thread_fits_and_predicts_as_ever(tmp_path):
    net, X = cases.custom(paused)
    results = []

    def work():
        other, tokens = cases.classifier(cases.Recurrent, X=cases.TOKENS)
        results.append((net.predict_proba(X), other.predict_proba(tokens)))
        results.append(cases.classifier(max_epochs=60)[0].predict_proba(X))

    work()
    HOOK["during"] = work
    net.export(tmp_path / "net.pt2", X[:1], "predict_proba")
    assert_same(results[2:], results[:2])
    assert_same(opened(tmp_path / "net.pt2")[0](net.encode(X)), net.predict_proba(X))


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_exports_at_once_are_right_and_leave_the_process_as_it_was(suffix, tmp_path):
    nets = [cases.custom(paused, random_state=seed)[0] for seed in range(3)]
    paths = [tmp_path / f"{seed}.{suffix}" for seed in range(3)]
    X = cases.TABLE
    nets[0].export(paths[0], X[:1])  # libraries add their filters on import
    before = process_state()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda net, path: net.export(path, X, "predict_proba"), nets, paths))
    assert process_state() == before
    for net, path in zip(nets, paths, strict=True):
        result = opened(path)[0](net.encode(X))
        assert_same(result, net.predict_proba(X))
    assert not np.allclose(nets[0].predict_proba(X), nets[1].predict_proba(X))
