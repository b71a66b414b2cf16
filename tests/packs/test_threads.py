"""Packs that take their steps side by side, against scikit-learn's own search."""

import signal
import threading

import numpy as np
import pytest
import torch

from netwrap import TabularClassifier
from netwrap._packs import eligibility, threads
from netwrap._packs.pack import Pack
from netwrap._packs.replay import Replayed
from netwrap.callbacks import EarlyStopping, LRScheduler
from netwrap.model_selection import GridSearchCV
from tests.packs.test_packs import (
    Residual,
    Unused,
    X,
    Y,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)
from tests.packs.test_vmap import assert_one_by_one


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(eligibility, "_FEWEST_BYTES_FOR_A_THREAD", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        if threads.available_threads() == 1:
            pytest.skip("this build of torch has no limit for one thread")
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def epochs(monkeypatch):
    """For each epoch of each pack: its members, its thread, and that one's share of torch's."""
    seen, take_steps = [], Pack.take_steps

    def noting(pack, *args):
        seen.append((len(pack.members), threading.current_thread(), torch.get_num_threads()))
        return take_steps(pack, *args)

    monkeypatch.setattr(Pack, "take_steps", noting)
    return seen


def threads_of_a_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return counts[0]


@pytest.mark.parametrize("n_rates, shares", [(3, [1, 1, 1, 1]), (2, [1, 1, 1]), (1, [4])])
def test_packs_divide_torchs_threads(n_rates, shares, epochs):
    schedule = LRScheduler("OneCycleLR", step_every="step")
    net = classifier(Residual, module__dropout=0.2, callbacks=[schedule], max_epochs=2)
    assert_one_pack(compare(net, {"lr": [0.01, 0.02, 0.05][:n_rates]}))
    assert [share for _, _, share in epochs] == 2 * shares
    is_here = {thread is threading.current_thread() for _, thread, _ in epochs}
    assert is_here == {len(shares) == 1}


def test_members_that_stop_leave_fewer_packs_with_more_threads(epochs):
    net = classifier(Residual, callbacks=[EarlyStopping(patience=1)], module__dropout=0.2)
    compare(net, {"lr": [0.01, 0.1, 0.3], "max_epochs": [9, 3]})
    assert {share for _, _, share in epochs} > {1}


def test_a_table_ensemble_repeats_and_agrees_with_one_thread(epochs):
    def probabilities():
        return TabularClassifier(max_epochs=3, random_state=0).fit(X, Y).predict_proba(X)

    first = probabilities()
    assert {size for size, _, _ in epochs} == {2}
    np.testing.assert_array_equal(probabilities(), first)
    torch.set_num_threads(1)
    np.testing.assert_allclose(probabilities(), first, atol=1e-4)


def test_other_threads_keep_their_limit_and_nothing_is_left_behind(monkeypatch):
    counts, take_steps = set(), Pack.take_steps
    monkeypatch.setattr(
        Pack, "take_steps", lambda *args: counts.add(threads_of_a_new_thread()) or take_steps(*args)
    )
    before = (threading.active_count(), torch.__config__.parallel_info())
    GridSearchCV(classifier(), {"lr": [0.01, 0.02]}, cv=3).fit(X, Y)
    assert counts == {4}
    assert (threading.active_count(), torch.__config__.parallel_info()) == before


def test_an_error_in_a_thread_restarts_the_fits(monkeypatch):
    monkeypatch.setattr("netwrap._packs.scheduling.rehearse", lambda members: None)
    search = compare(classifier(Unused), {"lr": [0.01, 0.02]}, atol=1e-9)
    assert_one_by_one(search, "all trainable parameters")


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals to threads")
def test_ctrl_c_ends_all_threads_within_a_step(monkeypatch):
    stops, take_steps, call, n_steps = [], Pack.take_steps, Replayed.__call__, []
    is_first = threading.Lock()

    def interrupting(step, rows):
        n_steps.append(1)
        if step.replay is not None:
            if is_first.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert stops[0].wait(60)
        return call(step, rows)

    monkeypatch.setattr(Pack, "take_steps", lambda *a: stops.append(a[2].stop) or take_steps(*a))
    monkeypatch.setattr(Replayed, "__call__", interrupting)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(classifier(batch_size=1), {"lr": [0.01, 0.02]}, cv=2).fit(X, Y)
    assert len(n_steps) <= 6  # two packs, each of which replays its third step
    assert (threading.active_count(), torch.get_num_threads()) == (before, 4)


def test_without_a_limit_for_one_thread_there_is_one_pack(monkeypatch, epochs):
    monkeypatch.setattr(threads, "_can_limit_threads", lambda: False)
    assert_one_pack(compare(classifier(max_epochs=1), {"lr": [0.01, 0.02]}))
    assert epochs == [(6, threading.current_thread(), 4)]


def test_a_torch_without_those_functions_is_noticed(monkeypatch):
    monkeypatch.setattr(threads.ctypes, "CDLL", lambda path: object())
    assert not threads._can_limit_threads.__wrapped__()
