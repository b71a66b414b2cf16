"""Fits and loads that overlap in threads leave the generators and the warning filters alone."""

import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.utils import check_array
from torch import nn

import netwrap
from netwrap import TabularRegressor
from netwrap.callbacks import Callback
from tests.support import classifier

TIMEOUT = 60  # seconds, so that a failure does not hang


class Overlap:
    """Lets two threads pass a point as: first in, second in, first out, second out."""

    def __init__(self):
        self.first_is_in = threading.Event()
        self.second_is_in = threading.Event()
        self.first_is_out = threading.Event()

    def point(self):
        if threading.current_thread().name.startswith("first"):
            self.first_is_in.set()
            assert self.second_is_in.wait(TIMEOUT)
        elif threading.current_thread().name.startswith("second"):
            self.second_is_in.set()
            assert self.first_is_out.wait(TIMEOUT)

    def run(self, work):
        with ThreadPoolExecutor(1, "first") as one, ThreadPoolExecutor(1, "second") as other:
            first = one.submit(work)
            assert self.first_is_in.wait(TIMEOUT)
            second = other.submit(work)
            first.add_done_callback(lambda _: self.first_is_out.set())
            return first.result(), second.result()


CURRENT = {}


@pytest.fixture
def overlap():
    CURRENT["overlap"] = Overlap()
    return CURRENT["overlap"]


class Meeting(nn.Linear):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        CURRENT["overlap"].point()


class MeetingArray:
    """Is read under scikit-learn's `catch_warnings`."""

    def __array__(self, dtype=None, copy=None):
        CURRENT["overlap"].point()
        return np.ones((1, 1))


class Checking(Callback):
    def on_epoch_end(self, ctx):
        check_array(MeetingArray())


def generators():
    states = [torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state())]
    if torch.cuda.is_available():
        states.append(torch.cuda.get_rng_state().tolist())
    return [*states, random.getstate()]


def test_overlapping_fits_leave_the_generators(blobs, overlap):
    before = generators()
    overlap.run(lambda: classifier(Meeting).fit(*blobs))
    assert generators() == before


def test_overlapping_loads_leave_the_generators(blobs, overlap, path):
    net = classifier(Meeting).fit(*blobs)
    net.save(path)
    before = generators()
    for loaded in overlap.run(lambda: netwrap.load(path, module=Meeting)):
        np.testing.assert_array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
    assert generators() == before


def test_unseeded_fits_draw_the_seeds_that_they_would_draw_in_turn(blobs, overlap):
    def seed_of_a_fit():
        return classifier(Meeting, random_state=None).fit(*blobs)._fitted().progress.seed

    torch.manual_seed(1)
    in_turn = seed_of_a_fit(), seed_of_a_fit()
    after = generators()
    torch.manual_seed(1)
    assert overlap.run(seed_of_a_fit) == in_turn
    assert generators() == after


def test_overlapping_fits_leave_the_warning_filters(blobs, overlap):
    def fit():
        return classifier(callbacks=[Checking()], max_epochs=2).fit(*blobs)

    fit()  # libraries add their filters on import
    before = list(warnings.filters)
    overlap.run(fit)
    assert warnings.filters == before


def test_overlapping_table_fits_leave_both(blobs, overlap, monkeypatch):
    from sklearn.preprocessing import RobustScaler

    def meeting_fit(self, X, fit=RobustScaler.fit):
        check_array(MeetingArray())
        return fit(self, X)

    def fit():
        return TabularRegressor(n_members=2, random_state=0).fit(blobs[0][:30], blobs[0][:30, 0])

    monkeypatch.setattr(RobustScaler, "fit", meeting_fit)
    fit()
    before = generators(), list(warnings.filters)
    overlap.run(fit)
    assert (generators(), warnings.filters) == before


def test_the_users_own_filters_stay(blobs):
    class Filtering(Callback):
        def on_train_begin(self, ctx):
            warnings.filterwarnings("ignore", "a remark")

    warnings.simplefilter("error", np.exceptions.ComplexWarning)
    classifier(callbacks=[Filtering()]).fit(*blobs)
    assert ("error", None, np.exceptions.ComplexWarning, None, 0) in warnings.filters
    assert any(getattr(each[1], "pattern", None) == "a remark" for each in warnings.filters)
